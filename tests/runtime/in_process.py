from meshplan.schemas.plan import Answer
from meshplan.solver import solve


def solve_in_process(graph, request):
    """Stands for `solve_supervised`, whose child takes longer to start than these to solve."""
    return Answer(*solve(graph, request))
