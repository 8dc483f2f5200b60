"""Ways to damage a parser's input. Each takes a random generator and a sound sample."""

import contextlib
import copy
import gzip
import json
import random
from collections.abc import Iterator
from typing import Any

import onnx
import yaml
from google.protobuf.message import Message

from meshplan.adapters.onnx.table import READERS

ODD_TEXTS = [
    *"()[]{},;:!_-+.*?\"'\\/|\t\n\r\0 xeRPS019\ud800\ufeff\u0663\u00b2\u0130",
    *("->", "9" * 19, "9" * 5000, "e999", "nan", "inf", "GiB", "S0:0x0", ":0", "a " * 99),
]
ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 0.5, 2**31, 2**56, 2**63, 10**4299, 1e308, 5e-324),
    *(float("nan"), float("inf"), "", "\0", "\ud800", "x" * 2000, [], [[]], [0], [0, 0], {}),
]
ODD_YAML = [
    *("&a ", "*a ", "&a [*a]", "<<: *a\n", "<<: 1\n", "? ", "- ", ": ", "\n  ", "#", "|\n", ">9\n"),
    *(
        "---\n",
        "...\n",
        "%YAML 9.9\n",
        "%TAG ! x\n",
        "~",
        "=",
        "[" * 2000,
        "{a: " * 400,
        "0b_",
        "0x_",
    ),
    *("._", ".inf", ".nan", "1:" * 999 + "1", "1:" * 999 + ".5", "0x" + "f" * 5000, "1_e9"),
    *(
        "2026-13-01",
        "2026-01-01",
        "2026-01-01 00:00:00 +99",
        '"\\ud800"',
        '"\\UFFFFFFFF"',
        "!x ",
        "!%ff ",
    ),
    *(
        f"!!{tag} "
        for tag in [
            "int",
            "float",
            "bool",
            "str",
            "null",
            "binary",
            "timestamp",
            "set",
            "omap",
            "pairs",
            "map",
            "seq",
        ]
    ),
]
ODD_SIZES = [
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    5,
    7,
    16,
    -1,
    -1,
    -2,
    -9,
    10**4,
    2**31,
    2**62,
    2**63 - 1,
    -(2**63),
]
ODD_FLOATS = [0.0, -1.0, 0.5, 1e30, float("nan"), float("inf")]
ODD_WORDS = ["", "x", "y", "...", "ab,bc->", "ai.onnx", "com.microsoft", "mine", "SAME_UPPER", "\0"]


def mutate_text(rng: random.Random, text: str) -> str:
    start = rng.randint(0, len(text))
    end = start + rng.choice([0, 0, 1, 1, 2, 8, len(text)])
    other = rng.randint(0, len(text))
    return (
        text[:start] + rng.choice(["", text[other : other + 6], rng.choice(ODD_TEXTS)]) + text[end:]
    )


def mutate_json(rng: random.Random, content: Any) -> Any:
    """Changes one place, most often to something that stands under the same key elsewhere."""
    root = [copy.deepcopy(content)]
    places, holders = [], [root]
    for holder in holders:
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            holders += [holder[key]] if isinstance(holder[key], list | dict) else []
    holder, key = rng.choice(places)
    donor, donor_key = rng.choice(places)
    cousin = rng.choice([other[name] for other, name in places if name == key])
    match rng.randrange(8):
        case 0 if holder is not root:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, copy.deepcopy(holder[key]))
        case 1 | 2 if isinstance(holder, dict) and isinstance(donor, dict):
            holder[donor_key] = copy.deepcopy(donor[donor_key])
        case 3 if isinstance(holder[key], str):
            holder[key] = mutate_text(rng, holder[key])
        case 4 | 5:
            holder[key] = copy.deepcopy(cousin)
        case _:
            holder[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return root[0]


def _repeated(mutate, rng: random.Random, content: Any) -> Any:
    for _ in range(rng.choice([1, 1, 2, 4])):
        content = mutate(rng, content)
    return content


def _as_file(rng: random.Random, content: str | bytes) -> bytes:
    if isinstance(content, str):
        content = content.encode(rng.choice(["utf-8"] * 20 + ["utf-16"]), "surrogatepass")
    data = bytearray(gzip.compress(content, 1, mtime=0) if rng.random() < 0.1 else content)
    if data and rng.random() < 0.1:
        data[rng.randrange(len(data))] = rng.randrange(256)
    return bytes(data)


def damaged_text(rng: random.Random, sample: str) -> str:
    return _repeated(mutate_text, rng, sample)


def damaged_file(rng: random.Random, sample: str) -> bytes:
    return _as_file(rng, damaged_text(rng, sample))


def damaged_json(rng: random.Random, sample: Any) -> bytes:
    return _as_file(rng, json.dumps(_repeated(mutate_json, rng, sample)))


def damaged_yaml(rng: random.Random, sample: Any) -> bytes:
    """Changes the content, or its syntax. Equal objects in the sample become aliases."""
    if rng.random() < 0.3:
        return _as_file(rng, yaml.safe_dump(_repeated(mutate_json, rng, sample)))
    text = yaml.safe_dump(sample, default_flow_style=rng.choice([False, None, True]))
    return _as_file(rng, _repeated(_mutate_yaml, rng, text.replace("id001", "a")))


def _mutate_yaml(rng: random.Random, text: str) -> str:
    words = text.split(" ")
    if rng.random() < 0.3:
        return mutate_text(rng, text)
    place = rng.randrange(len(words))
    _, line_end, rest = words[place].partition("\n")
    words[place] = rng.choice(ODD_YAML) + rng.choice([words[place], line_end + rest])
    return " ".join(words)


def damaged_onnx(rng: random.Random, sample: onnx.ModelProto) -> bytes:
    return _as_file(rng, _repeated(_mutate_model, rng, copy.deepcopy(sample)).SerializeToString())


def _mutate_model(rng: random.Random, model: onnx.ModelProto) -> onnx.ModelProto:
    """Gives a node another op or one more attribute, or changes any one field."""
    node = rng.choice(model.graph.node or [onnx.NodeProto()])
    match rng.randrange(6):
        case 0:
            node.domain, _, node.op_type = rng.choice(list(READERS)).rpartition(".")
        case 1 if onnx.defs.has(node.op_type):
            known = sorted(onnx.defs.get_schema(node.op_type).attributes) or ["axis"]
            sizes = rng.choices(ODD_SIZES, k=rng.randint(1, 4))
            given = rng.choice([sizes[0], sizes, rng.choice(ODD_FLOATS), rng.choice(ODD_WORDS)])
            node.attribute.append(onnx.helper.make_attribute(rng.choice(known), given))
        case _:
            places = list(_fields(rng.choice([model, node])))
            with contextlib.suppress(IndexError, ValueError):  # A field's type cannot hold it all.
                _mutate_field(rng, *rng.choice(places), places)
    return model


def _fields(message: Message) -> Iterator[tuple[Message, Any]]:
    for field, value in message.ListFields():
        yield message, field
        if field.message_type:
            for part in value if field.is_repeated else [value]:
                yield from _fields(part)


def _mutate_field(rng: random.Random, message: Message, field: Any, places: list[Any]) -> None:
    value = getattr(message, field.name)
    cousin = getattr(rng.choice([other for other, same in places if same == field]), field.name)
    if field.is_repeated:
        place, item = rng.randrange(len(value)), _other(rng, rng.choice(cousin))
        if rng.random() < 0.7:
            del value[place]
        if rng.random() < 0.7:
            value.insert(place, item)
    elif field.message_type or rng.random() < 0.1:
        message.ClearField(field.name)
    else:
        setattr(message, field.name, _other(rng, cousin))


def _other(rng: random.Random, value: Any) -> Any:
    words = [word.encode() for word in ODD_WORDS]
    odd = {int: ODD_SIZES, float: ODD_FLOATS, str: ODD_WORDS, bytes: words}.get(type(value))
    return rng.choice(odd) if odd and rng.random() < 0.7 else copy.deepcopy(value)
