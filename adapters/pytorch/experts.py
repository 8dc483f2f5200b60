"""Traces the experts of a transformers model as routed matmuls.

The library sorts the slots of the whole batch once and stays in that order, which no rule can
split. Here every tensor between two ops is in the order of the tokens.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from meshplan.adapters.pytorch.routed import routed_matmul

_GROUPED = {"grouped_mm": "grouped_mm_experts_forward", "auto": "auto_experts_forward"}
"""The library's names for the implementations that are replaced, and for their functions."""


@contextmanager
def routed_experts() -> Iterator[None]:
    library = sys.modules.get("transformers.integrations.moe")
    table: Any = getattr(library, "ALL_EXPERTS_FUNCTIONS", {})
    with ExitStack() as stack:
        for name, function in _GROUPED.items():
            if name in table and table[name] is getattr(library, function, None):
                table[name] = partial(_forward, table[name])
                stack.callback(table.__delitem__, name)  # uncovers the stock one
        yield


def _forward(
    stock: Callable[..., Tensor],
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The arguments have the library's names, since models may pass them by keyword."""
    if getattr(module, "_is_expert_parallel", False):  # some of its slots choose no expert
        return stock(module, hidden_states, top_k_index, top_k_weights)
    experts = top_k_index.reshape(hidden_states.shape[0], -1)
    if getattr(module, "has_gate", True):
        inner = module._apply_gate(_project(module, "gate_up_proj", hidden_states, experts))
    else:
        inner = module.act_fn(_project(module, "up_proj", hidden_states, experts))
    rows = _project(module, "down_proj", inner, experts)
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, experts.flatten())
    weighted = rows.view(*experts.shape, -1) * top_k_weights.reshape(*experts.shape, 1)
    return weighted.sum(dim=1).to(rows.dtype).to(hidden_states.dtype)


def _project(module: Any, name: str, rows: Tensor, experts: Tensor) -> Tensor:
    weights = getattr(module, name)
    matrices = weights if module.is_transposed else weights.mT
    product = routed_matmul(rows.to(weights.dtype), experts, matrices)
    if module.has_bias:
        product.add_(getattr(module, f"{name}_bias")[experts.flatten()])
    return product
