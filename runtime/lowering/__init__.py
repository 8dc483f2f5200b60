"""Lowers a plan to straight-line Python with symbolic sizes."""
