"""Writes the documents' JSON Schemas: `python -m meshplan.schemas.publish FOLDER`."""

import json
import sys
from pathlib import Path

from meshplan.schemas.capture import CaptureJob, CaptureRequest
from meshplan.schemas.devices import Devices
from meshplan.schemas.document import Document
from meshplan.schemas.graph import Graph
from meshplan.schemas.job import Job, JobRequest
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.schemas.studies import (
    Frontier,
    FrontierRequest,
    LongestRequest,
    LongestSearch,
    SetupRequest,
    SetupSearch,
)
from meshplan.schemas.summary import Summary

DOCUMENTS: dict[str, type[Document]] = {
    "graph": Graph,
    "devices": Devices,
    "request": Request,
    "plan": Plan,
    "summary": Summary,
    "job-request": JobRequest,
    "job": Job,
    "capture-request": CaptureRequest,
    "capture-job": CaptureJob,
    "frontier-request": FrontierRequest,
    "frontier": Frontier,
    "setup-request": SetupRequest,
    "setup-search": SetupSearch,
    "longest-request": LongestRequest,
    "longest-search": LongestSearch,
}


def json_schemas() -> dict[str, str]:
    """The text of each schema, by file name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        f"{name}.schema.json": json.dumps(dialect | document.model_json_schema(), indent=1) + "\n"
        for name, document in DOCUMENTS.items()
    }


if __name__ == "__main__":
    for file_name, text in json_schemas().items():
        Path(sys.argv[1], file_name).write_text(text)
