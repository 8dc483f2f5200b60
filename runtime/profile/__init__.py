"""Measures this machine, for a devices file."""
