"""The search over set-ups: the fastest way to train a global batch on some devices.

A model with blocks is searched by degrees of parallelism, pipelines included (`pipelines/`). Any
other, and a search with options that name a mesh's axes, tries meshes whose axes may serve for
anything (`meshes`).
"""

from collections.abc import Callable

from meshplan.schemas.capture import CAPTURED_ROWS
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.schemas.request import Request
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.studies import SetupAnswer, SetupRequest, SetupSearch
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.resolve import resolve_job_request
from meshplan.solver.studies.largest import LargestBatchStudy
from meshplan.solver.studies.meshes import MeshStudy
from meshplan.solver.studies.pipelines.outline import Outline
from meshplan.solver.studies.pipelines.search import DegreeSearch
from meshplan.solver.studies.pipelines.study import DegreeStudy
from meshplan.solver.studies.rebatch import batch_of
from meshplan.solver.studies.rewriting import Rewriter
from meshplan.solver.studies.study import SolveFunction, run_study

LEAST_BLOCKS = 2


def resolve_search(asked: SetupRequest) -> Request:
    """The request that all solves of a search start from. Each set-up has its own degrees."""
    options = asked.options.model_copy(update={"degrees": None})
    return resolve_job_request(asked.model_copy(update={"options": options}))


def is_plain(asked: SetupRequest, request: Request) -> bool:
    """Whether the rows per pass are the only choice of set-up."""
    has_choices = asked.largest or asked.options.degrees or asked.micro_batch or asked.schedule
    is_alone = request.devices.count == 1
    return is_alone and not has_choices and request.options.runtime == OWN_RUNTIME


def rows_to_capture(asked: SetupRequest, request: Request, given_rows: int | None) -> int:
    """The only batch that the search can use, or else one from which it makes others."""
    is_one_row = is_plain(asked, request) and asked.global_batch == 1
    return 1 if is_one_row else max(CAPTURED_ROWS, given_rows or 0)


def setup_study(
    graph: Graph, asked: SetupRequest, rewriter: Rewriter | None = None
) -> MeshStudy | DegreeStudy | LargestBatchStudy:
    """Raises `InputError` if no set-up can run, or the graph cannot take other batches."""
    request, options, rewriter = resolve_search(asked), asked.options, rewriter or Rewriter(graph)
    if asked.largest:
        return LargestBatchStudy(graph, asked)
    if asked.global_batch is None:
        rows = batch_of(graph) * graph.passes * options.in_flight
        asked = asked.model_copy(update={"global_batch": rows})
    obstacles = {
        "a mesh": options.mesh is not None,
        "pins": bool(options.pins),
        "passes in flight": options.in_flight > 1,
        "local inputs": options.inputs == "local",
        "an arena": options.arena,
        "a graph that repeats its passes": graph.passes > 1,
    }
    obstacle = next((name for name, is_there in obstacles.items() if is_there), None)
    if options.degrees or asked.schedule or asked.micro_batch:
        if obstacle:
            raise InputError(
                f"A search with degrees, a schedule or a micro-batch cannot take {obstacle}. "
                "Leave one of the two out."
            )
    elif obstacle or not _suits_degrees(rewriter.chain, request):
        return MeshStudy(graph, request, asked)
    outline = Outline(rewriter.chain, rewriter.dims, request, asked.step_rows)
    return DegreeStudy(DegreeSearch(outline, request, asked))


def _suits_degrees(chain: Chain, request: Request) -> bool:
    if request.runtime.is_framework:  # A launch names degrees, and each recipe gets its own solve.
        return True
    has_ranks = request.devices.count > 1 and bool(request.runtime.setups.degrees)
    return has_ranks and not request.options.recipe and len(chain.cuts) > LEAST_BLOCKS


def search_setups(
    graph: Graph,
    asked: SetupRequest,
    solve: SolveFunction,
    should_stop: Callable[[], bool] = lambda: False,
    lanes: int = 1,
) -> SetupAnswer:
    """Runs the search in this process, and gives it with the best set-up's graph and plan.

    With several `lanes`, so many threads may call `solve` at once.
    """
    rewriter = Rewriter(graph)
    study = setup_study(graph, asked, rewriter)
    lanes = lanes if isinstance(study, DegreeStudy) else 1
    attempts, plans = run_study(study, rewriter, solve, should_stop, lanes)
    search: SetupSearch = study.result(attempts)
    if isinstance(study, DegreeStudy) and (winner := study.winner(attempts)):
        found = winner.assemble(graph, {name: each.plan for name, each in plans.items()})
        return SetupAnswer(search.with_best(found.plan.summary), *found)
    summary = search.best and search.best.summary
    return SetupAnswer(search, *plans[summary.plan_id]) if summary else SetupAnswer(search)
