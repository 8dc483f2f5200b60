"""The search: a list of stages that improve one incumbent.

`solve` runs the lists in `stages`, as `parameters` tunes them. A stage is a function from a
`context` to findings, and only `solve` folds those into the `incumbent`.
"""
