"""The joint model of layouts, split points and reuse, as one integer program."""
