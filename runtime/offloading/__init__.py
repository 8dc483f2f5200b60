"""Keeps results and the optimizer's state in the host's memory."""
