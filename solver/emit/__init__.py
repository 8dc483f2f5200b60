"""Writes a schedule as a plan document."""
