"""Benchmarks. Each module has a `main(arguments)` that prints Markdown tables."""
