"""Records the ATen ops that a model runs on fake tensors, and answers its Python's reads."""
