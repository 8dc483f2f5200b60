"""The routes, one file per resource. The name of a function is its operation id."""
