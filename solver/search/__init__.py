"""The search: its parameters, the incumbent, and the list of stages."""
