"""Builds a model and its example inputs from `hf:NAME_OR_CONFIG.json` or `py:MODULE:FACTORY`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshplan.adapters.pytorch.huggingface.finetuning import check_choices
from meshplan.adapters.pytorch.huggingface.models import build_hub_model
from meshplan.adapters.pytorch.settings import CaptureSettings
from meshplan.schemas.document import suggestion
from meshplan.schemas.errors import InputError, MeshplanError


class Example(NamedTuple):
    title: str
    model: nn.Module
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def load(
    source: str,
    batch: int | None,
    seq: int | None,
    settings: CaptureSettings,
    lora: int | None = None,
    quantize: str | None = None,
    with_weights: bool = False,
) -> Example:
    """The model is on the meta device, unless a factory needs real data or is asked for it."""
    check_choices(lora, quantize)
    sizes = {name: size for name, size in (("batch", batch), ("seq", seq)) if size is not None}
    for name, size in sizes.items():
        if size < 1:
            raise InputError(f"--{name} is {size}. Give a size of at least 1.")
    scheme, _, name = source.partition(":")
    if scheme == "hf" and name:
        model, kwargs = build_hub_model(name, batch or 1, seq, settings, lora, quantize)
        shape = " x ".join(map(str, next(iter(kwargs.values())).shape))
        path = Path(name).resolve().parent if Path(name).name == "config.json" else Path(name)
        return Example(f"{path.name.removesuffix('.json')}, {shape}", model, (), kwargs)
    if scheme == "py" and all(name.rpartition(":")):
        if lora or quantize:
            raise InputError(
                "--lora and --quantize are for hf: sources. Have the factory apply peft and "
                "bitsandbytes itself, or give the model as hf:CONFIG.json."
            )
        return _from_factory(name, sizes, with_weights)
    raise InputError(
        f"{source!r} names no model. Write hf:NAME, hf:CONFIG.json or py:MODULE:FACTORY."
    )


def _from_factory(name: str, sizes: dict[str, int], with_weights: bool) -> Example:
    module_name, _, factory_name = name.rpartition(":")
    module = _import(module_name)
    factory = getattr(module, factory_name, None)
    if not callable(factory):
        cure = suggestion(factory_name, dir(module)) or " Define it there."
        raise InputError(f"{module_name} has no function {factory_name!r}.{cure}")
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        asked = {name: size for name, size in sizes.items() if takes_any or name in parameters}
        made = factory(**asked) if with_weights else _without_weights(partial(factory, **asked))
    except MeshplanError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed with {type(error).__name__}: {error}") from error
    match made:
        case (nn.Module() as model, tuple() | list() as args, Mapping() as kwargs):
            return Example(name, model, args, kwargs)
        case (nn.Module() as model, Mapping() as kwargs):
            return Example(name, model, (), kwargs)
        case (nn.Module() as model, tuple() | list() as args):
            return Example(name, model, args, {})
        case (nn.Module() as model, Tensor() as first, *others):
            return Example(name, model, (first, *others), {})
    raise InputError(
        f"{name} must return a model and its example inputs: (model, args), (model, kwargs) or "
        "(model, args, kwargs)."
    )


def _without_weights(factory: Callable[[], Any]) -> Any:
    """Builds on the meta device, unless the factory needs real data, as one that loads does."""
    try:
        with torch.device("meta"):
            return factory()
    except Exception:
        return factory()


def _import(name: str) -> ModuleType:
    """A module on the path or in the working directory, or a file."""
    is_file = name.endswith(".py")
    folder = str(Path(name).resolve().parent if is_file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        spec = importlib.util.spec_from_file_location(Path(name).stem, name) if is_file else None
        if spec is None or spec.loader is None:
            return importlib.import_module(name)
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(spec.name, module)  # dataclasses look their module up
        spec.loader.exec_module(module)
        return module
    except Exception as error:
        raise InputError(
            f"Cannot import {name}: {type(error).__name__}: {error}. Give a module that Python "
            "can import from here, or the path of a .py file."
        ) from error
    finally:
        sys.path.remove(folder)
