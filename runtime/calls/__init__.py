"""The two ways to learn which ops a call makes: Dynamo's guards, or running its Python."""
