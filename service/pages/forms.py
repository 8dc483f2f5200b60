"""The home page's form. All that is entered is text, so it can be stored and shown again."""

import gzip
import io
import json
import re
import zlib
from collections.abc import AsyncIterator
from typing import Any, Self

from pydantic import BaseModel
from starlette.datastructures import FormData, UploadFile

from meshplan.schemas.devices import Devices
from meshplan.schemas.document import GZIP_MAGIC, decode_json, decode_json_or_yaml
from meshplan.schemas.errors import InputError
from meshplan.schemas.request import DEFAULT_TIME_LIMIT_S, Pins, Request
from meshplan.schemas.runtime import OWN_RUNTIME
from meshplan.schemas.units import format_bytes, parse_bytes
from meshplan.service.jobs.packaged import USUAL_RANK
from meshplan.service.jobs.screening import screen
from meshplan.service.limits import Limits
from meshplan.simulator.cost.presets import capture_defaults, preset_devices

PIECE_BYTES = 2**16
TUNINGS: dict[str, tuple[str, str | None]] = {
    "": ("All weights", None),
    "lora": ("LoRA", None),
    "qlora": ("QLoRA, 4-bit base", "nf4"),
    "lora-int8": ("LoRA, 8-bit base", "int8"),
}
"""Each way to train, with its words and its `quantize`."""
_FILES = {"config_file": "config", "devices_file": "devices_text", "pins": "pins_text"}


class Form(BaseModel, frozen=True):
    """The fields, with what an empty form shows."""

    source: str = "bundled"
    model: str = "llama-3-8b"
    config: str = ""
    name: str = ""
    seq: str = "8k"
    longest: str = ""
    global_batch: str = "64"
    largest: str = ""
    tuning: str = ""
    rank: str = str(USUAL_RANK)
    precision: str = ""
    optimizer: str = ""
    tokens: str = ""
    price: str = ""
    graph_hash: str = ""
    dims: str = ""
    graph_batch: str = ""
    devices: str = "h100:8"
    devices_text: str = ""
    runtime: str = OWN_RUNTIME
    memory: str = ""
    time_limit_s: str = ""
    mesh: str = ""
    degrees: str = ""
    pins_text: str = ""
    options_text: str = ""

    @classmethod
    def of_request(cls, request: Request) -> Self:
        """The form that asks for just this request."""
        options, devices = request.options, request.devices
        own_fields = {"mesh", "pins", "runtime"}
        others = options.model_dump(mode="json", exclude_defaults=True, exclude=own_fields)
        pins = [pin.model_dump(mode="json", exclude_none=True) for pin in options.pins]
        try:
            is_preset = preset_devices(devices.name) == devices
        except InputError:
            is_preset = False
        budget_bytes, limit_s = request.memory_budget_bytes, request.time_limit_s
        budget = format_bytes(budget_bytes)
        budget = budget if parse_bytes(budget) == budget_bytes else f"{budget_bytes}B"
        is_usual_mesh = request.mesh == tuple(each.size for each in devices.levels if each.size > 1)
        return cls(
            source="graph",
            graph_hash=request.graph_hash,
            devices=devices.name if is_preset else "",
            devices_text=""
            if is_preset
            else devices.model_dump_json(exclude_defaults=True, indent=1),
            runtime=options.runtime,
            memory="" if budget_bytes == devices.memory_bytes else budget,
            time_limit_s=""
            if limit_s == DEFAULT_TIME_LIMIT_S
            else repr(limit_s).removesuffix(".0"),
            mesh="" if is_usual_mesh and not options.degrees else "x".join(map(str, request.mesh)),
            pins_text=json.dumps(pins, indent=1) if pins else "",
            options_text=json.dumps(others) if others else "",
        )

    def with_texts(self, texts: dict[str, str]) -> Self:
        """The form with those of these fields that it has. A graph implies its source."""
        given = {name: text for name, text in texts.items() if name in Form.model_fields}
        implied = {"source": "graph"} if given.get("graph_hash") else {}
        return self.model_copy(update=implied | given)

    @property
    def has_more(self) -> bool:
        """Whether any field that is folded away at first is filled in."""
        folded = ("time_limit_s", "mesh", "degrees", "precision", "optimizer", "tokens", "price")
        return any(
            getattr(self, name) for name in (*folded, "devices_text", "pins_text", "options_text")
        )

    def capture_flags(self, devices: Devices) -> dict[str, Any]:
        """Those that are filled in, and those that the devices imply."""
        if self.tuning not in TUNINGS:
            raise InputError(f"There is no way to train called {self.tuning!r}. Choose one listed.")
        flags = {"seq": self.seq, "precision": self.precision, "optimizer": self.optimizer}
        if self.tuning:
            flags |= {
                "lora": self.rank or str(USUAL_RANK),
                "quantize": TUNINGS[self.tuning][1] or "",
            }
        return capture_defaults(devices) | {name: value for name, value in flags.items() if value}

    def search_fields(self) -> dict[str, Any]:
        if self.source == "graph":
            return {"global_batch": self.graph_batch}
        if self.largest and self.longest:
            raise InputError("Only one can grow, the length or the batch. Untick the other.")
        if not (self.global_batch or self.largest or self.longest):
            raise InputError("There is no global batch. Give the rows per optimizer step.")
        rows = {"global_batch": self.global_batch or None}
        size = {"largest": self.largest} if self.largest else rows
        return size | {"tokens": self.tokens or None, "price": self.price or None}

    def pasted_config(self, limits: Limits) -> object:
        if not self.config:
            raise InputError("There is no config. Paste a model's config.json, or choose its file.")
        return _decoded(self.config, "config", limits, may_be_yaml=False)

    def body(self, limits: Limits) -> dict[str, Any]:
        """What every kind of request has, but for the graph."""
        options = _decoded(self.options_text or "{}", "other options", limits)
        if not isinstance(options, dict):
            raise InputError('Write the other options as an object, such as {"offload": false}.')
        options["runtime"] = self.runtime or OWN_RUNTIME
        if self.mesh:
            options["mesh"] = re.split(r"\s*[x×,]\s*", self.mesh.lower())  # noqa: RUF001
        if self.degrees:
            options["degrees"] = self.degrees
        if self.pins_text:
            pins = Pins.parse(_decoded(self.pins_text, "pins", limits))
            options["pins"] = pins.model_dump(mode="json", exclude_defaults=True)["pins"]
        described = self.devices_text and _decoded(self.devices_text, "devices", limits)
        given = {"memory": self.memory or None, "time_limit_s": self.time_limit_s or None}
        return {"devices": described or self.devices, "options": options} | given


def typed(sent: FormData) -> Form:
    """The form as it was typed, without its files."""
    texts = {name: text(sent, name) for name in sent if isinstance(sent[name], str)}
    implied = {"source": "graph"} if file(sent, "graph") else {}
    return Form().with_texts(implied | texts)


async def texts_of_files(sent: FormData, limits: Limits) -> dict[str, str]:
    """The small files, by the fields in whose place they stand."""
    found = {}
    for name, field in _FILES.items():
        if upload := file(sent, name):
            most = limits.max_request_bytes + 1
            data = await upload.read(most)
            try:
                if data.startswith(GZIP_MAGIC):
                    data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(most)
                limits.require(
                    "max_request_bytes", len(data), "It has {} bytes or more", "Send less."
                )
                found[field] = data.decode(json.detect_encoding(data)).strip()
                if not found[field]:
                    raise InputError("It is empty. Save it again, with its content.")
            except (OSError, EOFError, ValueError, zlib.error):
                raise InputError(f"{upload.filename} is no text in UTF-8. Save it so.") from None
            except InputError as error:
                raise InputError(f"{upload.filename}: {error}") from None
    return found


def text(sent: FormData, name: str) -> str:
    given = sent.get(name)
    return given.strip() if isinstance(given, str) else ""


def file(sent: FormData, name: str) -> UploadFile | None:
    given = sent.get(name)
    return given if isinstance(given, UploadFile) and given.filename else None


async def pieces(upload: UploadFile) -> AsyncIterator[bytes]:
    while piece := await upload.read(PIECE_BYTES):
        yield piece


def _decoded(content: str, what: str, limits: Limits, may_be_yaml: bool = True) -> Any:
    data = content.encode(errors="replace")
    try:
        screen(io.BytesIO(data), limits)
        found = decode_json_or_yaml(data) if may_be_yaml else decode_json(data)
        return json.loads(json.dumps(found, default=str))  # YAML has dates, and keys of any type.
    except TypeError:
        raise InputError(f"A key in the {what} is no name. Put it in quotes.") from None
    except InputError as error:
        raise InputError(f"In the {what}: {error}") from None
