"""Runs solves in a supervised child process, under a deadline and a memory cap."""
