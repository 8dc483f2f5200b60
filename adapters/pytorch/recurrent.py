"""Traces recurrent layers cell by cell.

The fused kernels of cuDNN and oneDNN keep a buffer whose size is known only once they run.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def recurrent_layers_as_cells(model: nn.Module) -> Iterator[None]:
    libraries: tuple[Any, ...] = (torch.backends.cudnn, torch.backends.mkldnn)
    were_enabled = [library.enabled for library in libraries]

    def switch_off(*_: Any) -> None:
        for library in libraries:
            library.enabled = False

    def restore(*_: Any) -> None:
        for library, was_enabled in zip(libraries, were_enabled, strict=True):
            library.enabled = was_enabled

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):
                hooks.enter_context(layer.register_forward_pre_hook(switch_off))
                hooks.enter_context(layer.register_forward_hook(restore, always_call=True))
        yield
