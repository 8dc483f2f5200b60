"""The models, published figures and load that the benchmarks use."""
