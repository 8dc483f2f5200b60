"""Describes a traced program as a graph, with rules, costs, workspace and the optimizer."""
