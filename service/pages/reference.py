"""The API's own page, written from its OpenAPI document, and the one script of all the pages."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request, Response

from meshplan.service.pages.views import page

_BY_HASH = {"graph": "HASH", "devices": "h100:8"}
EXAMPLES: dict[str, dict[str, Any]] = {
    "JobRequest": _BY_HASH | {"memory": "40GiB"},
    "SetupRequest": _BY_HASH | {"global_batch": 64},
    "FrontierRequest": _BY_HASH,
    "CaptureRequest": {"config": {"model_type": "gpt2"}, "batch": 8, "seq": "1k"},
}

router = APIRouter(include_in_schema=False)


@router.get("/docs")
def reference_page(request: Request) -> Response:
    document = request.app.openapi()
    routes: dict[str, list[dict[str, Any]]] = {}
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            body = _schema_of(route.get("requestBody", {}))
            replies = (reply for status, reply in route["responses"].items() if status[0] == "2")
            shown = {"path": path, "method": method.upper(), "body": body}
            shown["reply"] = next(filter(None, map(_schema_of, replies)), "")
            shown["example"] = json.dumps(EXAMPLES[body], indent=1) if body in EXAMPLES else ""
            routes.setdefault(route["tags"][0], []).append(route | shown)
    schemas = document["components"]["schemas"]
    return page(request, "reference.html", routes=routes, schemas=schemas, type_of=_type_of)


@router.get("/static/site.js")
def get_script() -> Response:
    headers = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
    return Response(_script(), headers=headers, media_type="text/javascript")


@cache
def _script() -> bytes:
    return files(__package__).joinpath("templates", "site.js").read_bytes()


def _schema_of(part: dict[str, Any]) -> str:
    schema = part.get("content", {}).get("application/json", {}).get("schema", {})
    return str(schema.get("$ref", "")).rpartition("/")[2]


def _type_of(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return str(schema["$ref"]).rpartition("/")[2]
    if members := schema.get("anyOf") or schema.get("oneOf"):
        return " or ".join(dict.fromkeys(map(_type_of, members)))
    if "enum" in schema or "const" in schema:
        return " or ".join(map(json.dumps, schema.get("enum") or [schema["const"]]))
    if "items" in schema:
        return f"list of {_type_of(schema['items'])}"
    return str(schema.get("type", "any"))
