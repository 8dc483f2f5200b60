"""Plans written without the solver, so that a test can force what it wants to see run."""

from meshplan.schemas.graph import GIVEN_ROLES
from meshplan.schemas.plan import Deliver, Free, PhaseSteps, Plan, Run, TensorInfo, Value
from meshplan.schemas.summary import Summary
from meshplan.simulator.resolve import resolve_request
from meshplan.simulator.verifier.replay import replay

PIECES = 8


def forced_plan(graph, *, recompute):
    """Reuses every buffer that it may. With `recompute`, backward makes again all that it can."""
    values, latest = [], {}
    makers = {name: op for op in graph.ops for name in op.outputs}
    tensors = graph.tensor_by_name

    def new_value(name, is_view=False):
        values.append(Value(tensor=name, size_bytes=0 if is_view else tensors[name].size_bytes))
        latest[name] = len(values) - 1
        return latest[name]

    def base(name):
        return base(makers[name].inputs[0]) if name in makers and makers[name].view else name

    lasting = {base(tensor.name) for tensor in graph.tensors if tensor.role == "output"}

    def may_repeat(op):
        return not op.impure and lasting.isdisjoint(op.outputs)

    def run(op, do):
        for name in op.inputs:
            if name not in latest:
                run(makers[name], "recompute")
        inputs = tuple(latest[name] for name in op.inputs)
        outputs = tuple(new_value(name, op.view) for name in op.outputs)
        step = Run(do="view" if op.view else do, op=op.name, inputs=inputs, outputs=outputs)
        steps.append(step.model_copy(update={"pieces": PIECES}) if op.variants else step)

    given = {t.name: new_value(t.name) for t in graph.tensors if t.role in GIVEN_ROLES}
    phases = {}
    for phase in graph.phases:
        steps = phases[phase.name] = []
        if recompute and phase.name == "backward":
            for name in [name for name in latest if name in makers and may_repeat(makers[name])]:
                del latest[name]
        for op in (op for op in graph.ops if op.phase == phase.name):
            run(op, "compute")
            results = [n for n in op.outputs if tensors[n].role in ("output", "gradient")]
            steps += [Deliver(do="deliver", value=latest[name]) for name in results]
    phases = _with_frees(graph, phases, set(given.values()))
    return _priced(graph, values, given, phases)


def _with_frees(graph, phases, kept):
    ops = {op.name: op for op in graph.ops}
    owners, last = {}, {}
    for step in (step for steps in phases.values() for step in steps):
        if step.do == "deliver":
            kept.add(owners.get(step.value, step.value))
            continue
        if step.do == "view":
            owners.update(dict.fromkeys(step.outputs, owners.get(step.inputs[0], step.inputs[0])))
        last.update({owners.get(value, value): step for value in step.inputs + step.outputs})

    def with_free(step):
        if step.do == "deliver":
            return [step]
        touched = {owners.get(value, value) for value in step.inputs + step.outputs}
        dying = {value for value in touched - kept if last[value] is step}
        for index in reversed(ops[step.op].overwrites):
            if (donor := owners.get(step.inputs[index], step.inputs[index])) in dying:
                dying.remove(donor)
                step = step.model_copy(update={"overwrites": index})
                break
        return [step, Free(do="free", values=tuple(sorted(dying)))] if dying else [step]

    return {name: [s for step in steps for s in with_free(step)] for name, steps in phases.items()}


def _priced(graph, values, given, phases):
    request = resolve_request(graph.hash, graph.target.replace("cuda", "h100"))
    summary = Summary(
        graph_hash=graph.hash,
        request=request,
        status="feasible",
        memory_budget_bytes=request.memory_budget_bytes,
    )
    plan = Plan(
        summary=summary,
        target=graph.target,
        tensors={
            t.name: TensorInfo(shape=t.shape, dtype=t.dtype, role=t.role) for t in graph.tensors
        },
        values=values,
        given=given,
        phases=[PhaseSteps(name=name, steps=steps) for name, steps in phases.items()],
        memory_bytes=(),
    )
    found = replay(graph, plan)
    figures = {"peak_bytes": found.peak_bytes, "step_time_s": found.step_time_s, "peak": found.peak}
    return plan.model_copy(
        update={"summary": summary.model_copy(update=figures), "memory_bytes": found.memory_bytes}
    )
