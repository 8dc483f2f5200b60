"""Plan sharding, recomputation and buffer reuse for a training step."""
