"""Graphs in. Each framework has its own subpackage, so that importing this one needs none."""
