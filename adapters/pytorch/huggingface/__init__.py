"""What is particular to the transformers library: building its models, and tracing them."""
