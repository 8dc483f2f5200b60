"""The search over degrees of parallelism, pipelines and micro-batches."""
