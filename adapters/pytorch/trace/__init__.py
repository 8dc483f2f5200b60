"""Makes a program of one step: from the model's own Python, or from Dynamo's graph of it."""
