"""The REST API: who may call it, how bodies are read, and its routes."""
