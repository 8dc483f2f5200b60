"""Finds a PyTorch call in the table of ops."""

import torch

from meshplan.adapters.ops.table import ELEMENTWISE, TABLE, Entry
from meshplan.adapters.pytorch.program import Call


def entry_for(call: Call) -> Entry | None:
    is_tagged = call.op is not None and torch.Tag.pointwise in call.op.tags
    return TABLE.get(call.kind, ELEMENTWISE if is_tagged else None)
