"""The first stage: shrinks a network without losing its best labelling."""
