"""The search over degrees as a study: its trials, its list of set-ups, and the winner's plan."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.schemas.studies import Setup, SetupSearch
from meshplan.schemas.summary import Summary
from meshplan.simulator.pipeline.chain import Chain
from meshplan.simulator.pipeline.stages import stage_graph
from meshplan.solver.studies.pipelines import assembly
from meshplan.solver.studies.pipelines.assembly import Cuts
from meshplan.solver.studies.pipelines.candidates import Candidate
from meshplan.solver.studies.pipelines.search import Course, DegreeSearch
from meshplan.solver.studies.pipelines.solves import Demand
from meshplan.solver.studies.rebatch import rebatch
from meshplan.solver.studies.study import GraphAndPlan, Study, StudyAttempt, Trial
from meshplan.solver.studies.verdicts import concluded

MOST_LISTED = 100


class Winner(NamedTuple):
    """All that makes the best pipeline's plan, but for the graph and the stages' plans."""

    summary: Summary
    rows: int
    cuts: Cuts
    written_for: tuple[int, ...]
    plan_ids: tuple[str | None, ...]
    requests: tuple[Request, ...]
    """What each plan is to be for. One that was found for the bound was solved for another."""

    def assemble(self, graph: Graph, plans: Mapping[str | None, Plan]) -> GraphAndPlan:
        chain, written = Chain(rebatch(graph, self.rows)), dict[str | None, Plan]()
        for at, (name, request) in enumerate(zip(self.plan_ids, self.requests, strict=True)):
            if name not in written and plans[name].request != request:
                start, size = self.written_for[at], self.cuts[at + 1] - self.cuts[at]
                stage = stage_graph(chain, start, start + size)
                written[name] = assembly.rewritten_for(request, stage, plans[name])
        stages = [written.get(name) or plans[name] for name in self.plan_ids]
        plan = assembly.pipeline_plan(chain, self.summary, self.cuts, self.written_for, stages)
        return GraphAndPlan(chain.graph, plan)


class DegreeStudy(Study[SetupSearch]):
    """Each set-up takes several solves, of which any number may run at once."""

    remembers_unknown = True

    def __init__(self, search: DegreeSearch) -> None:
        self._search = search

    def due(self, attempts: Sequence[StudyAttempt]) -> list[Trial]:
        course = self._search.course(attempts)
        new = (demand for demand in course.waiting if demand.key not in course.solves.attempts)
        return list(map(self._search.trial, new))

    def result(self, attempts: Sequence[StudyAttempt]) -> SetupSearch:
        search, course = self._search, self._search.course(attempts)
        jobs: dict[Candidate, str | None] = {}
        for demand in course.waiting:
            if attempt := course.solves.attempts.get(demand.key):
                jobs[demand.candidate] = attempt.job_id
        bounds = {each: search.estimates.bound_s(each) for each in search.candidates}
        estimates = dict.fromkeys(search.candidates) | search.rough_estimates(course)
        estimates |= dict.fromkeys(filter(course.rules_out, search.candidates))

        def rank(each: Candidate) -> tuple[bool, bool, float]:
            is_untouched = each not in course.results and each not in jobs
            return is_untouched, estimates[each] is None, estimates[each] or 0.0

        ranked = sorted(search.candidates, key=rank)
        count = len(course.results.keys() | jobs.keys()) + MOST_LISTED
        setups = [self._setup(course, c, bounds[c], estimates[c], jobs) for c in ranked[:count]]
        others = [bounds[each] for each in ranked[count:] if estimates[each] is not None]
        others += [result.untried_bound_s for result in course.results.values()]
        found = concluded(search.asked.step_rows, setups, attempts, min(others, default=math.inf))
        return found.model_copy(update={"unlisted": len(ranked[count:])})

    def plans_to_keep(self, attempts: Sequence[StudyAttempt]) -> list[str | None]:
        """The stages' plans, which are small and may serve again, and the best whole plan."""
        solved = [(a.trial.units, a.summary) for a in attempts if a.summary and a.summary.plan_id]
        whole = sorted((s.step_time_s, s.plan_id) for units, s in solved if not units)
        return [s.plan_id for units, s in solved if units] + [plan_id for _, plan_id in whole[:1]]

    def winner(self, attempts: Sequence[StudyAttempt]) -> Winner | None:
        """The best set-up, if that is a pipeline."""
        results, outline = self._search.course(attempts).results, self._search.outline
        best = self.result(attempts).best
        for candidate, result in results.items():
            if best and result.summary and result.stages and result.summary == best.summary:
                likes = (outline.first_alike(*ends)[0] for ends in pairwise(result.cuts))
                return Winner(
                    result.summary,
                    candidate.shape.rows,
                    tuple(outline.units[cut] for cut in result.cuts),
                    tuple(outline.units[like] for like in likes),
                    tuple(stage.plan_id for stage in result.stages),
                    tuple(stage.request for stage in result.stages),
                )
        return None

    def _setup(
        self,
        course: Course,
        candidate: Candidate,
        bound_s: float,
        estimate_s: float | None,
        jobs: Mapping[Candidate, str | None],
    ) -> Setup:
        shape, result = candidate.shape, course.results.get(candidate)
        whole = course.solves.attempts.get(Demand(candidate).key)
        setup = Setup(
            mesh=(candidate.pp,) * (candidate.pp > 1) + candidate.degrees.mesh(shape.devices),
            batch=shape.rows,
            accumulate=shape.micro_batches,
            degrees=candidate.degrees,
            schedule=candidate.schedule,
            micro_batch=shape.micro_batch,
            recipe=shape.recipe,
            bound_s=bound_s,
            estimate_s=estimate_s,
            state="too_large" if estimate_s is None else "waiting",
            job_id=jobs.get(candidate, whole and whole.job_id),
        )
        changes: dict[str, object] = {}
        if course.rules_out(candidate):
            changes["verdict"] = "does not fit, since a smaller micro-batch does not"
        if result:
            changes = {"summary": result.summary, "error": result.error and str(result.error)}
            changes["state"] = "solved" if result.summary else "failed"
        return setup.model_copy(
            update=changes | ({"state": "solving"} if candidate in jobs else {})
        )
