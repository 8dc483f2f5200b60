"""Writes reference.md from the help and the descriptions in the code. `make schemas` runs it."""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer.main
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

import meshplan
from meshplan.adapters.models import hub_names
from meshplan.cli.app import app
from meshplan.schemas.publish import DOCUMENTS
from meshplan.schemas.request import Pins
from meshplan.service.app import create_app
from meshplan.service.settings import Settings
from meshplan.simulator.cost.presets import ALIASES, presets

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """\
# Reference

`make schemas` writes this page from the code, so change the text there.

[Commands](#commands) · [Python](#python) · [Routes](#routes) · [Settings](#settings) ·
[Device presets](#device-presets) · [Documents](#documents)"""

Schema = dict[str, Any]


def reference() -> str:
    """The text of the page."""
    sections = (
        commands(),
        python_api(),
        routes(),
        settings(),
        device_presets(),
        bundled_models(),
        documents(),
    )
    blocks = [INTRODUCTION, *(block for section in sections for block in section if block)]
    return "\n\n".join(blocks) + "\n"


def commands() -> Iterator[str]:
    yield "## Commands"
    yield from command_and_children(typer.main.get_command(app), "meshplan")


def command_and_children(command: Any, name: str) -> Iterator[str]:
    context = command.context_class(command, info_name=name)
    usage = " ".join([name, *command.collect_usage_pieces(context)])
    usage = usage.replace("{", "").replace("}", "")
    yield from (f"### {name}", f"`{usage}`", inspect.cleandoc(command.help or ""))
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    rows = [(f"`{flags}`", text.replace("\\[", "[")) for flags, text in records]
    yield table(("argument", "meaning"), rows)
    for word, child in getattr(command, "commands", {}).items():
        yield from command_and_children(child, f"{name} {word}")


def python_api() -> Iterator[str]:
    yield "## Python"
    for name in sorted(meshplan.__all__, key=lambda name: (not name.islower(), name)):
        item = getattr(meshplan, name)
        if item not in DOCUMENTS.values():
            yield from (f"### meshplan.{name}", docstring(name, item))
    yield "### Methods of the client"
    for name, method in vars(meshplan.Client).items():
        if not name.startswith("_"):
            yield docstring(f"Client.{name}", method)


def docstring(name: str, item: Any) -> str:
    """The signature, without its annotations, and then the docstring as it was written."""
    if not (inspect.isclass(item) and issubclass(item, Exception)):
        parameters = inspect.signature(item).parameters.values()
        bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
        name += str(inspect.Signature(bare))
    return "\n\n".join(filter(None, [f"```text\n{name}", inspect.getdoc(item)])) + "\n```"


def routes() -> Iterator[str]:
    yield "## Routes"
    yield "[The service](service.md) says how they work together."
    rows = [
        (f"`{method.upper()} {path}`", f"`{route['operationId']}`", route_meaning(route))
        for path, methods in create_app(None).openapi()["paths"].items()
        for method, route in methods.items()
    ]
    yield table(("route", "operation id", "meaning"), rows)


def route_meaning(route: Schema) -> str:
    queries = [
        f"`?{query['name']}=` {query.get('description', '')} {limits(query['schema'])}"
        + (f" Default: {query['schema']['default']}." if query["schema"].get("default") else "")
        for query in route.get("parameters", ())
        if query["in"] == "query"
    ]
    return "<br>".join([route.get("description", ""), *queries])


def settings() -> Iterator[str]:
    yield "## Settings"
    yield (
        "Each is an environment variable of the service, whose name begins with `MESHPLAN_`. "
        "A flag of the same name wins. Write sizes as plain numbers of bytes."
    )
    schema = Settings.model_json_schema()
    yield fields(schema, {name.upper(): field for name, field in schema["properties"].items()})


def device_presets() -> Iterator[str]:
    yield "## Device presets"
    yield (
        "These are achievable rates, and attention's is a share of the matmul's. "
        + " ".join(f"`{alias}` is `{name}`." for alias, name in ALIASES.items())
    )
    header = (
        *("preset", "memory, GiB", "reserve, GiB", "16-bit matmul, TFLOP/s", "attention"),
        *("memory, TB/s", "per host", "within a host, GB/s", "between hosts, GB/s"),
        "rates",
    )
    rows = []
    for name, preset in presets().items():
        device, rates = preset.device, preset.device.flops_per_s
        row = (
            f"`{name}`",
            f"{device.memory_bytes / 2**30:.3g}",
            f"{device.reserve_bytes / 2**30:.3g}",
            f"{max(rates.get(half, 0) for half in ('bfloat16', 'float16')) / 1e12:.4g}",
            f"{device.attention_efficiency:.0%}",
            f"{device.memory_bandwidth_bytes_per_s / 1e12:.2g}",
            str(preset.devices_per_host or "any"),
            f"{preset.within_host.bandwidth_bytes_per_s / 1e9:g}",
            f"{preset.between_hosts.bandwidth_bytes_per_s / 1e9:g}",
            "estimated" if device.is_estimate else "fitted",
        )
        if name not in ALIASES:
            rows.append(row)
    yield table(header, rows)


def bundled_models() -> Iterator[str]:
    yield "## Bundled models"
    yield "`hf:` takes either name without the hub. These files hold shapes, and no weights."
    rows = [(f"`{short}`", f"`{name}`") for short, name in hub_names().items()]
    yield table(("short name", "on the hub"), rows)


def documents() -> Iterator[str]:
    yield "## Documents"
    files = ", ".join(f"[{name}](schemas/{name}.schema.json)" for name in DOCUMENTS)
    yield f"[The formats](formats.md) says how the fields work together. JSON Schemas: {files}."
    models: list[type[BaseModel]] = [*DOCUMENTS.values(), Pins]
    records = models_json_schema([(model, "validation") for model in models])[1]["$defs"]
    # Each document is followed by the records that it holds, unless an earlier one held them.
    pending, shown = [model.__name__ for model in models], {"JsonValue"}
    while pending:
        if (name := pending.pop(0)) not in shown:
            shown.add(name)
            record = records[name]
            yield f"### {name}"
            yield record.get("description", "")
            yield fields(record, record["properties"])
            pending[:0] = re.findall(r"#/\$defs/(\w+)", json.dumps(record))


def fields(record: Schema, properties: dict[str, Schema]) -> str:
    rows = [
        (
            f"`{name}`",
            type_of(field),
            "required" if name in record.get("required", ()) else default_of(field),
            f"{field.get('description', '')} {limits(field)}",
        )
        for name, field in properties.items()
    ]
    return table(("name", "type", "default", "meaning"), rows)


def type_of(field: Schema) -> str:
    match field:
        case {"$ref": "#/$defs/JsonValue"}:
            return "any JSON"
        case {"$ref": target}:
            name = target.rpartition("/")[2]
            return f"[{name}](#{name.lower()})"
        case {"const": value}:
            return f"`{json.dumps(value)}`"
        case {"enum": values}:
            return ", ".join(f"`{value}`" for value in values)
        case {"anyOf": members} | {"oneOf": members}:
            return " or ".join(type_of(each) for each in members if each.get("type") != "null")
        case {"prefixItems": members}:
            return f"({', '.join(map(type_of, members))})"
        case {"items": item}:
            return f"list of {type_of(item)}"
        case {"additionalProperties": dict() as value}:
            return f"map to {type_of(value)}"
    return field.get("type", "any JSON")


def default_of(field: Schema) -> str:
    """Empty where the default is nothing, or a record whose own table gives its defaults."""
    default = field.get("default")
    return "" if default in (None, "", [], {}) or "$ref" in field else f"`{json.dumps(default)}`"


def limits(field: Schema) -> str:
    """Only the limits that a user could meet."""
    field = field.get("anyOf", [field])[0]
    most, count = field.get("maximum"), field.get("maxItems")
    if most is not None and most <= 2**20:
        return f"At most {most:,.0f}."
    return f"At most {count:,} of them." if count else ""


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) + " |"
        for row in (header, *rows)
    ]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]]) if lines[1:] else ""


if __name__ == "__main__":
    PAGE.write_text(reference())
