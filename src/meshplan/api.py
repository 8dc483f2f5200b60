"""`plan`, `search` and `verify`."""

import os
from typing import Any, Literal

from meshplan import simulator
from meshplan.adapters.captures import CAPTURE_FLAGS, source_of
from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError, NoPlanError
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import JobRequest
from meshplan.schemas.plan import Plan, explain_no_plan
from meshplan.schemas.studies import DEFAULT_MAX_SOLVES, SetupAnswer
from meshplan.searching import Question, answer, graph_of_plan, graph_to_plan, is_search, refusal_of
from meshplan.simulator import Replay
from meshplan.simulator.resolve import resolve_job_request

_SEARCH_FIELDS = ("global_batch", "micro_batch", "schedule", "largest")


def plan(
    graph: Graph | str | os.PathLike[str],
    devices: str | Devices,
    memory: str | int | float | None = None,
    *,
    time_limit: str | float | None = None,
    server: str | None = None,
    **options: Any,
) -> Plan:
    """Finds the fastest way to run a graph within a memory budget.

    Args:
        graph: The step to plan, from `capture` or `Graph.load`. Or a model: an `hf:` or `py:`
            source, or the path of a `config.json`. It is captured once, by default with one row
            per data-parallel rank, and then read from a cache.
        devices: A preset such as `"8xH100"` or `"h100:4x8"` (4 hosts of 8), or a `Devices`.
        memory: The budget per device, as `"40GiB"` or in bytes; by default all of its memory.
        time_limit: How long to solve, in seconds or as in `"2m"`; by default 60 s.
        server: The URL of a service to solve on, in place of a child process.
        **options: The fields of `Options`, such as `mesh=(2, 4)` or `recipe="fsdp/block"`.
            `pins` may also be the path of a file. A model also takes the flags of
            `meshplan capture`, such as `seq="8k"` or `lora=16`. With `global_batch`, `micro_batch`,
            `schedule`, `largest` or a pipeline's `degrees`, this is the plan that `search` finds.

    Returns:
        The best plan found, verified. Its `summary` has the predicted time, peak and bound.
        If the solve was cut short, `summary.interrupted` is set and there is a warning.

    Raises:
        NoPlanError: If nothing fits, or nothing was found in time.
        InputError: If an argument is wrong, or the pins cannot hold.
        MissingExtraError: If there is no `server`, and the `solver` extra is not installed.
        SolverError: If the solver kept dying, or passed its memory cap, before it had a plan.
        ServiceError: If the service cannot be reached, or its job fails or is cancelled.
    """
    model, capture = _model(graph, options, "plan")
    fields = {name: options.pop(name, None) for name in _SEARCH_FIELDS}
    if is_search(options, fields):
        question = Question(model, devices, memory, time_limit, options, fields, capture, server)
        return _required_plan(answer(question), question)
    graph = graph_to_plan(model, capture, devices, options)
    asked = JobRequest.of(graph, devices, memory, time_limit, options)
    if server is not None:
        from meshplan.client import Client

        with Client(server) as client:
            return client.solve(asked).require_plan()

    from meshplan.solver.process.supervisor import solve_supervised

    return solve_supervised(graph, resolve_job_request(asked)).require_plan()


def search(
    graph: Graph | str | os.PathLike[str],
    devices: str | Devices,
    memory: str | int | float | None = None,
    *,
    global_batch: int | None = None,
    micro_batch: int | None = None,
    schedule: str | None = None,
    largest: Literal["batch", "seq"] | None = None,
    tokens: str | int | float | None = None,
    price: str | float | None = None,
    time_limit: str | float | None = None,
    max_solves: int = DEFAULT_MAX_SOLVES,
    server: str | None = None,
    cache: bool = True,
    **options: Any,
) -> SetupAnswer:
    """Finds the degrees of parallelism, the pipeline and the micro-batch that train fastest.

    Args:
        graph: The step, captured at any batch above 1. Or a model, as for `plan`.
        devices: As for `plan`.
        memory: As for `plan`.
        global_batch: The rows per optimizer step. By default, those of a graph, and for a model
            one per device.
        micro_batch: Fixes the rows per data-parallel rank and pass.
        schedule: Tries only pipelines of this schedule: `gpipe`, `1f1b`, `interleaved-1f1b` or
            `looped-bfs`.
        largest: Seeks the largest `"batch"` that fits in one pass, or a model's longest `"seq"`.
            `global_batch`, or `seq`, is then the most to try; for `seq`, by default the model's.
        tokens: The tokens to train on, such as `"15T"`, for the days in `search.run`.
        price: The price of one device for one hour, for the cost in `search.run`.
        time_limit: For each solve. By default, a search by degrees gives each 2 to 25 s,
            and ends after about 90 s of solves; one over meshes gives each 60.
        max_solves: The most set-ups to solve. Above the default, no total time ends the search.
        server: The URL of a service, whose workers then share the solves.
        cache: False captures and searches again, although a model's answer was kept.
        **options: As for `plan`, but for `accumulate` and `objective`. `degrees`, such as
            `"tp=8,pp=4"`, fixes those that it names. With `mesh`, only that mesh is tried.

    Returns:
        The best set-up's `plan`, and the `graph` at its batch; both are None if none has a plan.
        `search` lists the set-ups, each with the reason why it lost, and the gap over them all.

    Raises:
        InputError: If an argument is wrong, no set-up can run, or the graph cannot be rewritten
            for other batches.
        MissingExtraError: If there is no `server`, and the `solver` extra is not installed.
        ServiceError: If the service cannot be reached, or refuses a call.
    """
    model, capture = _model(graph, options, "search")
    fields = {"global_batch": global_batch, "micro_batch": micro_batch, "schedule": schedule}
    added = {"largest": largest, "tokens": tokens, "price": price, "max_solves": max_solves}
    limits = (memory, time_limit)
    return answer(
        Question(model, devices, *limits, options, fields | added, capture, server, cache)
    )


def verify(graph: Graph, plan: Plan) -> Replay:
    """Checks that a plan is legal, fits its budget and states its true figures.

    It replays the steps with code that the solver does not share, and needs no extra. For a
    pipeline, it replays each stage and then the schedule, with its bubbles and transfers.

    Args:
        graph: The graph that the plan was made for, as captured or as its runtime would run it.
        plan: The plan, from any source.

    Returns:
        The step time and the memory that the replay found.

    Raises:
        InvalidPlanError: At the first rule that the plan breaks, which its `code` names.
    """
    return simulator.verify(graph_of_plan(graph, {}, plan), plan)


def _model(
    given: object, options: dict[str, Any], function: str
) -> tuple[Graph | str, dict[str, Any]]:
    """A graph, or a source with the flags of its capture, which are taken out of the options."""
    capture = {name: options.pop(name) for name in CAPTURE_FLAGS if name in options}
    if isinstance(given, str | os.PathLike) and (source := source_of(given)):
        return source, capture
    if not isinstance(given, Graph):
        raise InputError(
            f"{function}() takes a Graph, not a {type(given).__name__}. Make one with "
            "meshplan.capture(model, args) or meshplan.Graph.load(path), or name a model: hf:NAME."
        )
    for name in (name for name, value in capture.items() if value is not None):
        raise InputError(f"{name} is for an hf: or py: source, and this is a graph. Leave it out.")
    return given, {}


def _required_plan(found: SetupAnswer, question: Question) -> Plan:
    if found.plan:
        return found.plan
    summary = refusal_of(found.search, question)
    raise NoPlanError(explain_no_plan(summary), summary)
