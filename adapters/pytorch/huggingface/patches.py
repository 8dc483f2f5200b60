"""What tracing changes in the transformers library for a while: masks, caches and experts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from meshplan.adapters.pytorch import internals
from meshplan.adapters.pytorch.routed import combine, dispatch, routed_matmul


@contextmanager
def unpacked_positions(known: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
    """Lets attention stay causal where the positions are known to hold one sequence per row.

    On fake tensors the library assumes packed sequences, and builds a mask that eager does not.
    """
    masking = sys.modules.get("transformers.masking_utils")
    find = getattr(masking, "find_packed_sequence_indices", None)
    if find is None:
        yield
        return

    def find_unless_unpacked(position_ids: Tensor) -> Tensor | None:
        positions = known(position_ids)
        with internals.real_tensors():
            if positions is not None and find(positions) is None:
                return None
        indices: Tensor | None = find(position_ids)
        return indices

    with internals.replaced(masking, "find_packed_sequence_indices", find_unless_unpacked):
        yield


@contextmanager
def causal_under_dynamo(assume_unpacked: Callable[[Tensor], None] | None) -> Iterator[None]:
    """As `unpacked_positions`. Before PyTorch 2.14 the library also takes Dynamo for an export."""
    masking = sys.modules.get("transformers.masking_utils")
    changes = {"is_torchdynamo_exporting": _never, "find_packed_sequence_indices": assume_unpacked}
    with ExitStack() as stack:
        for name, function in changes.items():
            if function is not None and hasattr(masking, name):
                stack.enter_context(internals.replaced(masking, name, function))
        yield


def _never() -> bool:
    return False


@contextmanager
def without_cache(model: nn.Module) -> Iterator[None]:
    """Stops the model from collecting keys and values that nobody will read."""
    configs = [getattr(module, "config", None) for module in model.modules()]
    caching = [config for config in configs if getattr(config, "use_cache", None) is True]
    try:
        for config in caching:
            setattr(config, "use_cache", False)  # noqa: B010
        yield
    finally:
        for config in caching:
            setattr(config, "use_cache", True)  # noqa: B010


_GROUPED = {"grouped_mm": "grouped_mm_experts_forward", "auto": "auto_experts_forward"}
"""The library's names for the implementations that are replaced, and for their functions."""


@contextmanager
def routed_experts(is_exact: bool) -> Iterator[None]:
    """Traces experts as routed matmuls, with every tensor between two ops in the tokens' order.

    The library sorts the whole batch by expert once, which no rule can split. Unless eager's bits
    must be kept, the matmuls lie between a dispatch and a combine, as expert parallelism needs.
    """
    library = sys.modules.get("transformers.integrations.moe")
    table: Any = getattr(library, "ALL_EXPERTS_FUNCTIONS", {})
    with ExitStack() as stack:
        for name, function in _GROUPED.items():
            if name in table and table[name] is getattr(library, function, None):
                table[name] = partial(_forward, table[name], is_exact)
                stack.callback(table.__delitem__, name)  # uncovers the stock one
        yield


def _forward(
    stock: Callable[..., Tensor],
    is_exact: bool,
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The arguments have the library's names, since models may pass them by keyword."""
    if getattr(module, "_is_expert_parallel", False):  # some of its slots choose no expert
        return stock(module, hidden_states, top_k_index, top_k_weights)
    experts = top_k_index.reshape(hidden_states.shape[0], -1)
    if not is_exact:
        return _dispatched(module, hidden_states, experts, top_k_weights).to(hidden_states.dtype)
    rows: Tensor = _down(module, _up(module, hidden_states, experts), experts)
    weighted = rows.view(*experts.shape, -1) * top_k_weights.reshape(*experts.shape, 1)
    return weighted.sum(dim=1).to(rows.dtype).to(hidden_states.dtype)


def _dispatched(module: Any, tokens: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
    """The scores travel with the rows, so backward needs nothing that came back from an expert."""
    count, dtype = module.down_proj.shape[0], module.down_proj.dtype
    chosen = dispatch(experts.reshape(-1, 1), experts, count)
    inner = _up(module, dispatch(tokens.to(dtype), experts, count), chosen)
    scores = dispatch(scores.reshape(-1, 1).to(dtype), experts, count)
    is_linear = not (module.has_bias or getattr(module, "has_post_expert_norm", False))
    if is_linear and inner.shape[1] < tokens.shape[1]:
        return combine(_down(module, inner * scores, chosen), experts, count)
    return combine(_down(module, inner, chosen) * scores, experts, count)


def _up(module: Any, rows: Tensor, experts: Tensor) -> Any:
    if getattr(module, "has_gate", True):
        return module._apply_gate(_project(module, "gate_up_proj", rows, experts))
    return module.act_fn(_project(module, "up_proj", rows, experts))


def _down(module: Any, inner: Tensor, experts: Tensor) -> Any:
    rows = _project(module, "down_proj", inner, experts)
    if getattr(module, "has_post_expert_norm", False):
        return module._apply_post_expert_norm(rows, experts.flatten())
    return rows


def _project(module: Any, name: str, rows: Tensor, experts: Tensor) -> Tensor:
    weights = getattr(module, name)
    matrices = weights if module.is_transposed else weights.mT
    product = routed_matmul(rows.to(weights.dtype), experts, matrices)
    if module.has_bias:
        product.add_(getattr(module, f"{name}_bias")[experts.flatten()])
    return product
