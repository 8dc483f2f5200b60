#!/usr/bin/env python
"""`healthcheck api` or `healthcheck worker`. Either fails if the database does not answer."""

import os
import sys
import time
from http.client import HTTPConnection

MISSED_BEATS = 30


def api_is_ready() -> bool:
    connection = HTTPConnection("127.0.0.1", int(os.environ.get("MESHPLAN_PORT") or 8000), 4)
    connection.request("GET", "/readyz")
    return connection.getresponse().status == 200


def worker_beats() -> bool:
    silence_s = time.time() - os.path.getmtime(os.environ["MESHPLAN_HEARTBEAT_FILE"])
    return silence_s < MISSED_BEATS * float(os.environ.get("MESHPLAN_HEARTBEAT_S") or 1)


if __name__ == "__main__":
    try:
        sys.exit(not {"api": api_is_ready, "worker": worker_beats}[sys.argv[1]]())
    except OSError as error:
        sys.exit(str(error))
