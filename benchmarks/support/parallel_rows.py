"""The rows of `published/parallel-runs.csv`, as arguments of `meshplan search`."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

from meshplan.schemas.degrees import Degrees
from meshplan.schemas.pipeline import SCHEDULES

CHECKPOINTS = {"full": "block", "on": "block", "selective": "selective"}
# As the data's notes ask: these models ran fused activations and attention.
GPT_FIELDS = {"activation_function": "gelu", "attn_pdrop": 0}


class Row(NamedTuple):
    """One run. `line` is its line in the file, and `step_s` is None if it gives only TFLOP/s."""

    line: int
    source: str
    model: str
    config: dict[str, Any]
    devices: str
    precision: str
    seq: int
    global_batch: int
    micro_batch: int
    degrees: Degrees
    schedule: str | None
    recipe: str
    step_s: float | None

    @property
    def runtime(self) -> str:
        """NeMo Automodel is built, as torchtitan is, on FSDP2 and PyTorch's pipelines."""
        is_native = "torchtitan" in self.source or "Automodel" in self.source
        return "torchtitan" if is_native else "megatron"

    @property
    def family(self) -> str:
        return self.model.partition("-")[0]

    @property
    def set_up(self) -> dict[str, Any]:
        """The arguments that name the published set-up."""
        return {
            "degrees": str(self.degrees),
            "micro_batch": self.micro_batch,
            "schedule": self.schedule,
            "recipe": self.recipe,
        }

    def source_in(self, folder: Path) -> str:
        path = folder / f"{self.model}-{self.config.get('num_hidden_layers', 'all')}.json"
        path.write_text(json.dumps(self.config))
        return f"hf:{path}"

    def __str__(self) -> str:
        degrees = ",".join(f"{name}={n}" for name, n in self.degrees if n and n > 1)
        return f"{self.line:2} {self.model} on {self.devices}, {degrees}, {self.recipe}"


def parallel_rows(data: Path) -> list[Row]:
    models = json.loads((data / "published/parallel-models.json").read_text())
    with (data / "published/parallel-runs.csv").open(newline="") as file:
        cells = enumerate(csv.DictReader(file), start=2)
        return [_row(line, row, models[row["model"]]) for line, row in cells]


def _row(line: int, cells: dict[str, str], model: dict[str, Any]) -> Row:
    def number(name: str) -> int:
        return int(cells[name] or 1)

    config = {name: value for name, value in model.items() if not name.startswith("_")}
    is_gpt = config["model_type"] == "gpt2"
    config |= GPT_FIELDS if is_gpt else {}
    config["n_layer" if is_gpt else "num_hidden_layers"] = number("layers")
    tokens = number("global_batch") * number("seq") / number("gpus")
    rate = cells["tokens_per_s_per_gpu"]
    sharding = {"": "zero1", "none": "ddp"}.get(cells["sharding"], cells["sharding"])
    return Row(
        line,
        cells["source"],
        cells["model"],
        config,
        f"{cells['device']}:{cells['gpus']}",
        cells["precision"],
        number("seq"),
        number("global_batch"),
        number("micro_batch"),
        Degrees(
            **{name: number(name) for name in ("tp", "pp", "cp", "ep")},
            vpp=number("virtual_stages"),
            etp=1 if "expert TP 1" in cells["notes"] else None,
        ),
        cells["schedule"] if cells["schedule"] in SCHEDULES else None,
        f"{sharding}/{CHECKPOINTS.get(cells['recompute'].partition(':')[0], 'none')}",
        float(cells["step_s"]) if cells["step_s"] else tokens / float(rate) if rate else None,
    )
