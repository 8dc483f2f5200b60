"""Runs a captured program call by call on real tensors."""

from meshplan.adapters.pytorch import kernels
from meshplan.adapters.pytorch.settings import CaptureSettings, Cpu
from meshplan.adapters.pytorch.step import capture_step, example_call
from meshplan.runtime.lowering.local_call import KernelCall


def real_calls(model, args=(), kwargs=None):
    """Yields each distinct call once, with its op and its real inputs and outputs."""
    invocation, target = example_call(model, args, kwargs, None)
    settings = CaptureSettings(target, optimizer="none", cpu=Cpu.in_use())
    step, given = capture_step(model, invocation, settings)
    program, ops = step.program, {op.name: op for op in step.graph.ops}
    tensors = {value: tensor.detach() for value, tensor in given.items()}
    seen = set()
    for call in program.calls:
        if call.kernel is kernels.incoming_gradient:
            tensors[call.outputs[0]] = call.outputs[0].blank().fill_(0.5)
            continue
        inputs = [tensors[value] for value in call.inputs]
        outputs = KernelCall(call, call.arguments)(inputs)
        tensors.update(zip(call.outputs, outputs, strict=True))
        forms = [(v.shape, v.stride, v.dtype) for v in call.inputs + call.outputs]
        key = (call.kind, str(ops[call.name].attributes), *forms)
        if key not in seen:
            seen.add(key)
            yield call, ops[call.name], inputs, outputs
