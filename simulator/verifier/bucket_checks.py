"""The verifier's rules for buckets."""

from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan, Start, Wait
from meshplan.simulator.verifier.machine import Machine
from meshplan.simulator.verifier.violations import Violation, require


def check_buckets(graph: Graph, plan: Plan, machine: Machine) -> None:
    """Checks each bucket after the replay, and refunds the latency that it shares."""
    if not plan.buckets:
        return
    steps = plan.steps
    started = {step.target: at for at, step in enumerate(steps) if type(step) is Start}
    waited = {step.target: at for at, step in enumerate(steps) if type(step) is Wait}
    members = [target for bucket in plan.buckets for target in bucket.targets]
    require(len(set(members)) == len(members), Violation.in_two_buckets)
    require(started.keys() >= set(members), Violation.bucket_member)
    for bucket in plan.buckets:
        # With adjacent starts no member can depend on another: none has arrived yet.
        for places in (started, waited):
            found = [places[target] for target in bucket.targets]
            is_adjacent = found == list(range(found[0], found[0] + len(found)))
            require(is_adjacent, Violation.bucket_order)
        transfers = [machine.finished[target] for target in bucket.targets]
        names = [plan.values[target].tensor for target in bucket.targets]
        kinds = {tuple((hop.kind, hop.axis) for hop in transfer.hops) for transfer in transfers}
        require(len(kinds) == 1, Violation.bucket_collectives, names[0])
        dtypes = {graph.tensor_by_name[name].dtype for name in names}
        require(len(dtypes) == 1, Violation.bucket_dtypes, names[0])
        is_allowed = machine.prices.may_share_bucket(transfers[0].hops)
        require(is_allowed, Violation.bucket_forbidden, names[0])
        marks = {machine.pinned.buckets.get(machine.pinned.base(name)) for name in names}
        require(len(marks) == 1 and False not in marks, Violation.pinned_bucket, names[0])
        for target in bucket.targets[1:]:
            machine.share_latency(target)
