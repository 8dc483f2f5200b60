"""Which of a framework's recipes can run a graph, and what it then holds beside the tensors."""

import math

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph, once_per_graph
from meshplan.schemas.request import Request
from meshplan.schemas.runtime import ModelTraits
from meshplan.simulator.cost.dense import attention_of
from meshplan.simulator.cost.parallel.experts import MATRICES

# One solve has one reserve for all its recipes. It leaves out a recipe that would raise the
# others' by this share of the budget; a search, or naming the recipe, gives it a solve of its own.
TOLERATED_SHARE = 0.02
# Under autocast, the further bytes that a block keeps for each element of a residual sum: a float32
# norm, and a cast for each matmul that reads it. A checkpoint keeps a float32 input for two sums.
AUTOCAST_BYTES = {"none": 5, "selective": 5, "half": 3, "block": 1}
_FLOATS = ("float32", "bfloat16", "float16", "float64")


@once_per_graph
def traits_of(graph: Graph) -> ModelTraits:
    """All but `is_tied`, which takes the graph's cuts to tell."""
    forward = (op for op in graph.ops if op.phase == "forward" and attention_of(op))
    shapes = [graph.shapes(op.inputs[:2]) for op in forward]
    shapes = [pair for pair in shapes if [len(shape) for shape in pair] == [4, 4]]
    return ModelTraits(
        length=math.gcd(*(query[2] for query, _ in shapes)),
        key_heads=math.gcd(*(keys[1] for _, keys in shapes)),
        is_quantized=any(t.role == "parameter" and t.dtype not in _FLOATS for t in graph.tensors),
        is_on_cpu=graph.target == "cpu",
    )


def objection(request: Request, recipe: str, traits: ModelTraits, pp: int = 1) -> str | None:
    """Why the request's runtime cannot run its degrees under this recipe, if it cannot."""
    degrees = (request.options.degrees or Degrees()).model_copy(update={"pp": pp})
    devices, replicas = request.devices.count, request.replicas(recipe)
    return request.runtime.objection(recipe, degrees, devices, replicas, traits)


def is_worth_a_try(request: Request, recipe: str, has_experts: bool) -> bool:
    """Unless it is named. Megatron's flags cannot repeat a dense layer's activation or norms."""
    is_in_vain = request.runtime.selective == "activations" and not has_experts
    return len(request.recipes) == 1 or not (is_in_vain and recipe.endswith("/selective"))


def usable_recipes(graph: Graph, request: Request) -> dict[str, int]:
    """The recipes among which one solve chooses, each with the bytes that its framework adds.

    Raises:
        InputError: If the framework can run none.
    """
    traits = traits_of(graph)
    recipes = (r for r in request.recipes if is_worth_a_try(request, r, _has_experts(graph)))
    causes = {recipe: objection(request, recipe, traits) for recipe in recipes}
    added = {r: _added_bytes(graph, request, r) for r, cause in causes.items() if cause is None}
    if causes and not added:
        cause = next(iter(causes.values()))
        raise InputError(f"The runtime {request.options.runtime} cannot run this: {cause}")
    # A sharding stays or goes as a whole, by what it adds under its leanest checkpointing.
    least: dict[str, float] = {}
    for recipe, size_bytes in added.items():
        sharding = recipe.partition("/")[0]
        least[sharding] = min(least.get(sharding, math.inf), size_bytes)
    limit_bytes = min(least.values(), default=0) + TOLERATED_SHARE * request.memory_budget_bytes
    return {r: size for r, size in added.items() if least[r.partition("/")[0]] <= limit_bytes}


def framework_bytes(graph: Graph, request: Request) -> int:
    if not request.runtime.is_framework:
        return 0
    return max(usable_recipes(graph, request).values(), default=0)


def _added_bytes(graph: Graph, request: Request, recipe: str) -> int:
    buffers, count = request.runtime.buffers, request.devices.count
    sharding, _, policy = recipe.partition("/")
    gradients = [tensor for tensor in graph.tensors if tensor.role == "gradient"]
    whole_bytes = sum(tensor.size_bytes for tensor in gradients)
    size_bytes = buffers.bucket_bytes
    if request.runtime.replicates(recipe):  # Its buckets then hold gradients alone.
        size_bytes = min(size_bytes, 2 * whole_bytes)
        size_bytes += buffers.step_bytes_per_weight * sum(t.elements for t in gradients) // count
    if buffers.copies_gradients and sharding == "ddp" and count > 1:
        size_bytes += whole_bytes
    if buffers.keeps_gradients and request.options.passes * graph.passes == 1:
        is_whole = sharding in ("ddp", "zero1")
        size_bytes += _replica_gradient_bytes(graph, request) if is_whole else whole_bytes // count
    if buffers.autocasts and (count == 1 or request.runtime.replicates(recipe)):
        sums = _residual_sums(graph)
        size_bytes += AUTOCAST_BYTES[policy] * sum(sums) // count
        size_bytes += 2 * AUTOCAST_BYTES["none"] * max(sums, default=0) // count  # A recompute.
    return size_bytes


def _replica_gradient_bytes(graph: Graph, request: Request) -> int:
    """A rank's share of the gradients, as tensor and expert ranks leave it."""
    degrees = (request.options.degrees or Degrees()).within_stage()
    tp, of_experts = degrees.tp or 1, (degrees.ep or 1) * (degrees.etp or 1)
    return sum(
        t.size_bytes // (of_experts if _has_experts(graph) and len(t.shape) >= 3 else tp)
        for t in graph.tensors
        if t.role == "gradient"
    )


@once_per_graph
def _has_experts(graph: Graph) -> bool:
    return any(op.kind in MATRICES for op in graph.ops)


@once_per_graph
def _residual_sums(graph: Graph) -> list[int]:
    """The elements of each sum in half precision that autocast would leave in float32."""
    tensors = graph.tensor_by_name
    weights = [tensor for tensor in graph.tensors if tensor.role == "parameter"]
    if any(tensor.dtype != "float32" for tensor in weights):
        return []
    sums = (op for op in graph.ops if (op.kind, op.phase, len(op.inputs)) == ("add", "forward", 2))
    results = (tensors[op.outputs[0]] for op in sums if len(set(graph.shapes(op.inputs))) == 1)
    return [t.elements for t in results if len(t.shape) == 3 and t.dtype != "float32"]
