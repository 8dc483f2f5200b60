"""How a step is captured."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self, get_args

import torch
from torch import nn

from meshplan.adapters.pytorch.invocation import LossFunction
from meshplan.schemas.document import suggestion
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Capture, OptimizerName, Precision, Tensor, Update

_CHOICES: dict[str, tuple[str | None, ...]] = {
    "optimizer": get_args(OptimizerName),
    "precision": (*get_args(Precision), None),
    "mode": ("train", "infer"),
    "target": ("cuda", "cpu"),
}
_PURE_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_MIXED_DTYPES = {"bf16-mixed": torch.bfloat16, "fp16-mixed": torch.float16}
_RESTING_DTYPES = _PURE_DTYPES | dict.fromkeys(_MIXED_DTYPES, torch.float32)
_COMPUTING_DTYPES = _PURE_DTYPES | _MIXED_DTYPES
_RECORDED = ("mode", "precision", "loss_only", "routes_experts", "exact", "fused")
_DESCRIBED_OPTIMIZERS = ("adamw", "sgd", "none")
_LONGEST_NAME = 64


@dataclass(frozen=True)
class Cpu:
    """What the workspace of CPU kernels depends on. The defaults keep a hash the same anywhere."""

    threads: int = 2
    vector_floats: int = 16

    @classmethod
    def in_use(cls) -> Self:
        is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
        return cls(torch.get_num_threads(), 8 if is_avx2 else cls.vector_floats)


class LearntOptimizer:
    """An optimizer's updates by parameter: learnt when first needed, or read from a record."""

    def __init__(
        self,
        name: str,
        learn: Callable[[Sequence[Tensor], "CaptureSettings"], Sequence[Update]] | None,
        updates: Sequence[Update] = (),
    ) -> None:
        self.name, self._learn = name[:_LONGEST_NAME], learn
        self.updates = tuple(updates)
        """The latest, with like parameters together."""
        self._learnt_for: set[Hashable] = set()

    def by_parameter(
        self, trained: Sequence[Tensor], settings: "CaptureSettings"
    ) -> dict[str, Update]:
        cases = {(settings.target, t.name, t.shape, t.dtype) for t in trained}
        if self._learn and not cases <= self._learnt_for:
            alike: dict[Update, list[str]] = {}
            for update in self._learn(trained, settings):
                form = update.model_copy(update={"parameters": ()})
                alike.setdefault(form, []).extend(update.parameters)
            self.updates = tuple(
                form.model_copy(update={"parameters": tuple(names)})
                for form, names in alike.items()
            )
            self._learnt_for = {*cases}
        found = {name: update for update in self.updates for name in update.parameters}
        if missing := next((t.name for t in trained if t.name not in found), None):
            raise InputError(
                f"The plan does not know what {self.name} keeps for {missing!r}, which was not "
                "trained when it was captured. Capture the model as it trains now, or use "
                "meshplan.optimize."
            )
        return found


@dataclass(frozen=True)
class CaptureSettings:
    target: Literal["cuda", "cpu"]
    mode: Literal["train", "infer"] = "train"
    optimizer: str | LearntOptimizer = "adamw"
    precision: str | None = None
    loss_fn: LossFunction | None = None
    rules: Mapping[Any, Any] = field(default_factory=dict)
    loss_only: bool = False
    """Drop every output but the loss."""
    routes_experts: bool = True
    """False traces the transformers library's own sort, as some stored plans have it."""
    exact: bool = False
    """Use only what keeps eager's bits."""
    fused: bool = False
    """Move elementwise ops into their readers, so that their results are not stored."""
    cpu: Cpu = field(default_factory=Cpu)

    @property
    def resting_dtype(self) -> torch.dtype | None:
        return _RESTING_DTYPES.get(self.precision or "")

    @property
    def computing_dtype(self) -> torch.dtype | None:
        return _COMPUTING_DTYPES.get(self.precision or "")

    @property
    def is_mixed(self) -> bool:
        return self.precision in _MIXED_DTYPES

    def keeps_dtype(self, parameter: torch.Tensor) -> bool:
        """Under mixed precision, only what is trained needs a copy in float32."""
        is_narrow = parameter.dtype.itemsize < torch.float32.itemsize
        return self.is_mixed and is_narrow and not parameter.requires_grad

    @classmethod
    def recorded(
        cls,
        record: Capture,
        target: Literal["cuda", "cpu"],
        loss_fn: LossFunction | None,
        rules: Mapping[Any, Any],
    ) -> Self:
        shared: dict[str, Any] = {name: getattr(record, name) for name in _RECORDED}
        shared["loss_only"] &= loss_fn is None
        is_described = record.optimizer in _DESCRIBED_OPTIMIZERS and not record.updates
        learnt = LearntOptimizer(record.optimizer, None, record.updates)
        shared["optimizer"] = record.optimizer if is_described else learnt
        cpu = Cpu(record.threads, record.vector_floats)
        return cls(target, loss_fn=loss_fn, rules=rules, cpu=cpu, **shared)

    def record(self, device: torch.device) -> Capture:
        """How a step was captured on this device, under the autocast that is in force."""
        is_autocast = torch.is_autocast_enabled(device.type)
        autocast = str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")
        optimizer = self.optimizer
        return Capture(
            optimizer=optimizer if isinstance(optimizer, str) else optimizer.name,
            updates=() if isinstance(optimizer, str) else optimizer.updates,
            **{name: getattr(self, name) for name in _RECORDED},
            **asdict(self.cpu),
            autocast=autocast if is_autocast else None,
            loss_fn=self.loss_fn is not None,
            portable=device.type != self.target,
        )

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            given = getattr(self, name)
            if given not in choices and not isinstance(given, LearntOptimizer):
                known = [choice for choice in choices if choice]
                raise InputError(
                    f"Unknown {name} {given!r}.{suggestion(str(given), known)} "
                    f"Choose from {', '.join(known)}."
                )
        if self.loss_fn is not None and not callable(self.loss_fn):
            raise InputError("loss_fn must be a function from the model's output to a scalar.")


def device_of(model: nn.Module, *inputs: torch.Tensor) -> torch.device:
    """The device on which the model computes."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is a {type(model).__name__}. Wrap it in a torch.nn.Module.")
    devices = {tensor.device for tensor in model.parameters()} or {t.device for t in inputs}
    if len(devices) > 1:
        names = " and ".join(sorted(map(str, devices)))
        raise InputError(f"The model is spread over {names}. Move it to one device.")
    return devices.pop() if devices else torch.device("cpu")


def default_target(device: torch.device) -> Literal["cuda", "cpu"]:
    if device.type not in ("cpu", "cuda", "meta"):
        raise InputError(f"The model is on {device}. Move it to the CPU or to a CUDA device.")
    return "cpu" if device.type == "cpu" else "cuda"
