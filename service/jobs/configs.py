"""Checks a Hugging Face configuration that a user sent, with neither PyTorch nor transformers.

What names code is taken out, since the library's own model is built in its place. What only
another file could describe, or is too large to trace, is refused.
"""

import json
import re
from typing import Any, NamedTuple

from meshplan.schemas.capture import CaptureRequest
from meshplan.schemas.document import decode_json
from meshplan.schemas.errors import InputError
from meshplan.schemas.request import ANY_GRAPH
from meshplan.schemas.studies import LongestRequest, SetupRequest
from meshplan.service.jobs.intake import read_setup_turn
from meshplan.service.limits import Limits
from meshplan.simulator.cost.presets import capture_defaults
from meshplan.solver.studies.setups import resolve_search

_NAMES_CODE = frozenset({"auto_map", "custom_pipelines", "trust_remote_code", "use_kernels"})
_NAMES_KERNEL = frozenset({"attn_implementation", "experts_implementation"})
_OWN_KERNELS = ("eager", "sdpa", "grouped_mm", "batched_mm")
# Their keys are a user's words, and no settings.
_LABELS = frozenset({"id2label", "label2id"})
_LAYERS = re.compile(r"(^|_)(n|num)_(\w+_)?layers?$|^(en|de)coder_layers$|(^|_)depths?$")
# Far beyond any published model. The library builds a Python object for each head, expert or label.
_MOST = (
    (re.compile(r"(^|_)(heads?|experts)$"), 2**16),
    (re.compile(r"^num_labels$"), 2**18),
    (re.compile(r"(^|_)(sizes?|dims?|channels)$|^(d_model|d_ff|n_embd|n_inner)$"), 2**26),
)
_LONGEST_KEY, _LONGEST_SEQ = 80, 2**24
_DESCRIBE_IT = "Describe it in backbone_config, or capture the model with `meshplan capture`."


class LongestTurn(NamedTuple):
    """One call of a search for the longest sequence. The capture's `seq` is the most to try."""

    capture: CaptureRequest
    is_models_limit: bool
    rows: int | None
    """The capture's batch, if the caller gave one."""
    asked: SetupRequest
    jobs: tuple[str, ...]


def read_capture(body: bytes, limits: Limits) -> CaptureRequest:
    limits.require("max_request_bytes", len(body), "The request takes {} bytes", "Send less.")
    content = decode_json(body)
    if isinstance(content, dict) and "model_type" in content:
        raise InputError('This is a bare config.json. Send it as {"config": ..., "seq": 4096}.')
    return checked(CaptureRequest.parse(content), limits)


def read_longest_turn(body: bytes, limits: Limits) -> LongestTurn:
    limits.require("max_request_bytes", len(body), "The request takes {} bytes", "Send less.")
    return longest_turn_of(LongestRequest.parse(decode_json(body)), limits)


def longest_turn_of(asked: LongestRequest, limits: Limits) -> LongestTurn:
    for name in sorted(asked.search.keys() & {"graph", "largest", "jobs"}):
        raise InputError(f"In a search for the longest sequence, leave search.{name} out.")
    most = asked.capture.seq or stated_length(asked.capture.config)
    if most is None:
        raise InputError(
            "The config has no max_position_embeddings. Give the longest length to try, as seq."
        )
    capture = checked(asked.capture.model_copy(update={"seq": most}), limits)
    search = json.dumps(asked.search | {"graph": ANY_GRAPH, "jobs": asked.jobs}).encode()
    turn = read_setup_turn(search, limits)
    given, devices = asked.capture.model_fields_set, resolve_search(turn.asked).devices
    unset = {name: value for name, value in capture_defaults(devices).items() if name not in given}
    capture, rows = capture.model_copy(update=unset), capture.batch if "batch" in given else None
    return LongestTurn(capture, asked.capture.seq is None, rows, turn.asked, turn.jobs)


def stated_length(config: dict[str, Any]) -> int | None:
    """The most tokens in a row, if the configuration names a limit."""
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    limit = text.get("max_position_embeddings", text.get("n_positions"))
    return min(limit, _LONGEST_SEQ) if type(limit) is int and limit > 0 else None


def checked(asked: CaptureRequest, limits: Limits) -> CaptureRequest:
    """The request with a name, and with a configuration that is safe to build."""
    kind = asked.config.get("model_type")
    if not isinstance(kind, str):
        raise InputError(
            'The config has no model_type, such as "llama". Send the whole config.json.'
        )
    if (asked.seq or 1) > _LONGEST_SEQ:
        raise InputError(
            f"The length, seq, is over the limit of {_LONGEST_SEQ:,}. Check the number."
        )
    try:
        size_bytes = len(asked.model_dump_json())
    except ValueError:
        raise InputError("A string has half of a surrogate pair. Remove it.") from None
    limits.require("max_request_bytes", size_bytes, "The request takes {} bytes", "Send less.")
    stated = (
        (asked.hub_name or str(asked.config.get("_name_or_path") or ""))
        .rstrip("/")
        .rpartition("/")[2]
    )
    # A comma ends the model's name in a graph's title.
    name = "".join(c for c in asked.name or stated or kind if c.isprintable() and c != ",")
    config = _safe("", asked.config, limits)
    return asked.model_copy(update={"name": name[:80], "config": config})


def _safe(key: str, value: Any, limits: Limits) -> Any:
    match value:
        case dict() if key not in _LABELS:
            kept = (item for item in value.items() if not _names_code(*item))
            return {name: _safe(name, each, limits) for name, each in kept}
        case list():
            return [_safe(key, each, limits) for each in value]
        case str() if key == "backbone" or (key == "model_type" and value.startswith("timm")):
            raise InputError(
                f"The config names another model as its {key} ({value!r}), and the service "
                f"fetches nothing. {_DESCRIBE_IT}"
            )
        case int() | float():
            _check_size(key[-_LONGEST_KEY:], value, limits)
    return value


def _names_code(key: str, value: object) -> bool:
    """A key with an underscore first would set the library's private state."""
    is_foreign_kernel = key in _NAMES_KERNEL and value not in _OWN_KERNELS
    return key.startswith("_") or key in _NAMES_CODE or is_foreign_kernel


def _check_size(key: str, value: float, limits: Limits) -> None:
    if _LAYERS.search(key):
        limits.require("max_layers", int(value), "The config has {} layers", "Check the number.")
    for names, most in _MOST:
        if value > most and names.search(key):
            raise InputError(f"The config's {key} is over the limit of {most:,}. Check the number.")
