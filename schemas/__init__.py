"""The documents, units, errors and the hash. Imports nothing else of meshplan."""
