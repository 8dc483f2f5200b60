"""The outcome for a problem in a public format, as text. Figures are in the file's own units."""

from meshplan.solver.contests.problems import (
    ProblemSummary,
    PublicProblem,
    RematGraph,
    ShardingProblem,
)


def describe_problem(problem: PublicProblem) -> str:
    if isinstance(problem, ShardingProblem):
        return f"Sharding: {len(problem.node_costs):,} nodes, {len(problem.edges):,} edges"
    if isinstance(problem, RematGraph):
        links = sum(len(node.inputs) for node in problem.nodes)
        return f"Recomputation: {len(problem.nodes):,} nodes, {links:,} links"
    return f"Offsets: {len(problem.buffers):,} buffers"


def describe_answer(problem: PublicProblem, summary: ProblemSummary) -> str:
    cost, budget = summary.step_time_s, summary.memory_budget_bytes
    assert cost is not None
    within = "" if budget is None else f" of {budget:,}"
    rows = [("Cost", f"{cost:,}"), ("Peak", f"{summary.peak_bytes:,}{within}")]
    if summary.problem == "offsets":
        rows = [("Height", f"{cost:,}{within}")]
    if isinstance(problem, RematGraph) and (once := sum(node.cost for node in problem.nodes)):
        rows[0] = ("Cost", f"{cost:,}, {max(cost / once - 1, 0):.3%} more than with no repeats")
    proof = f"{summary.status}: lower bound {summary.lower_bound_s:,}, gap {summary.gap:.2%}"
    rows.append(("Status", f"{proof}, after {summary.solve_time_s:.1f} s"))
    return "\n".join(f"{name:8}{text}" for name, text in rows)


def explain_no_answer(summary: ProblemSummary) -> str:
    """Why there is no answer, and what to change."""
    budget = summary.memory_budget_bytes
    within = "" if budget is None else f" within {budget:,}"
    if summary.status == "infeasible":
        cause, cure = f"No answer exists{within}.", "Raise --memory."
        if summary.problem == "sharding":
            cure = "Forbid fewer strategies" + ("." if budget is None else ", or raise --memory.")
    else:
        cause = f"No answer{within} was found in time, though one may exist."
        cure = "Raise the time limit or --memory."
    if summary.min_memory_bytes is None:
        return f"{cause} {cure}"
    proof = "nothing fits in 1% less" if summary.min_memory_proved else "less may be possible"
    return f"{cause} It fits in {summary.min_memory_bytes} ({proof}). {cure}"
