"""Stands in for the capture's process, and acts out the model_type of its config."""

import json
import os
import sys
import time

request = json.loads(sys.stdin.readline())
match request["config"]["model_type"]:
    case "swell":
        held = b"x" * 2**27
        time.sleep(600)
    case "hang":
        time.sleep(600)
    case "die":
        os._exit(9)
    case "tell":
        print(json.dumps({"failure": "bad-input", "detail": f"{dict(os.environ)} {os.listdir()}"}))
    case _:
        print(
            json.dumps({"hash": "1" * 64, "strategies": 1, "ops": request["batch"]}), end="\ngraph"
        )
