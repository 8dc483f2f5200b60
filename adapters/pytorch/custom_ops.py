"""Registers our own kernels as PyTorch ops, so that each is one op of a traced step."""

from typing import Any

import torch


def define_op(kind: str, arguments: str, kernel: Any, fake: Any, results: int = 1) -> None:
    name = kind.replace(".", "::")
    torch.library.define(name, f"({arguments}) -> ({', '.join(['Tensor'] * results)})")
    torch.library.impl(name, "default", kernel)
    torch.library.register_fake(name, fake)
