"""Reshards local tensors by collectives on a device mesh, blocking or in the background."""
