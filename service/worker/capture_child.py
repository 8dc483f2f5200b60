"""The process of one capture, and the only part of the service that loads PyTorch.

It starts in an empty folder, reads a checked request from the first line of standard input, and
ends when that closes. It writes an `Outcome` on one line, and then the gzipped graph.
"""

import json
import os
import shutil
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

from meshplan.schemas.capture import CaptureRequest
from meshplan.schemas.document import Record
from meshplan.schemas.errors import InputError, MissingExtraError
from meshplan.schemas.graph import Capture
from meshplan.service.problems import ErrorKind

CONFIG_FILE = "config.json"
# These libraries fetch and run code by a name that a configuration gives.
_NEVER_IMPORTED = ("kernels", "timm")
_REACHES_OUT = frozenset(
    {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"}
    | {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.fork"}
)
_SYSTEM_FOLDERS = ("/dev", "/proc", "/sys", "/usr")


class Outcome(Record):
    """How a capture ended: with the columns of its graph's row, or with a failure."""

    hash: str = ""
    strategies: int = 0
    title: str = ""
    ops: int = 0
    capture: Capture | None = None
    warnings: tuple[str, ...] = ()
    failure: ErrorKind | None = None
    detail: str = ""


def confine() -> None:
    """Refuses the network, other programs, and files outside Python's and the working folder.

    A request has been checked already. This holds for any key that the check does not know.
    """
    sys.modules.update(dict.fromkeys(_NEVER_IMPORTED))  # type: ignore[arg-type]
    folders = (os.getcwd(), sys.prefix, sys.base_prefix, *filter(None, sys.path), *_SYSTEM_FOLDERS)
    allowed = tuple(os.path.realpath(folder) + os.sep for folder in folders)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _REACHES_OUT:
            raise PermissionError("A capture on a service fetches nothing and runs no program")
        if event == "open" and not isinstance(arguments[0], int):
            path = os.path.realpath(os.fsdecode(arguments[0]))
            if not ((path + os.sep).startswith(allowed) or path.endswith((".py", ".pyc"))):
                raise PermissionError("A capture on a service reads no file but its config")

    sys.addaudithook(audit)


def capture(asked: CaptureRequest) -> tuple[Outcome, bytes]:
    from meshplan.adapters.pytorch import capture_source
    from meshplan.service.jobs.intake import pack

    Path(CONFIG_FILE).write_text(json.dumps(asked.config))
    flags = asked.model_dump(exclude={"format", "config", "name", "hub_name"}, exclude_none=True)
    with warnings.catch_warnings(record=True) as caught:
        graph = capture_source(f"hf:{CONFIG_FILE}", **flags)
    graph = asked.labelled(graph)
    packed = pack(graph)
    said = (str(each.message) for each in caught if each.category is UserWarning)
    outcome = Outcome(
        hash=packed.hash,
        strategies=packed.strategies,
        title=packed.title,
        capture=graph.capture,
        ops=len(graph.ops),
        warnings=tuple(dict.fromkeys(said)),
    )
    return outcome, packed.content


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(os.environ["HOME"], ignore_errors=True)  # The parent's scratch folder.
    os._exit(1)


def main() -> None:
    # Whatever a library prints goes to standard error, and cannot break the outcome.
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    line = sys.stdin.readline()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    confine()
    content = b""
    try:
        outcome, content = capture(CaptureRequest.model_validate_json(line))
    except InputError as error:
        outcome = Outcome(failure="bad-input", detail=str(error))
    except MissingExtraError as error:
        outcome = Outcome(failure="missing-extra", detail=f"On the service's workers: {error}")
    except Exception as error:
        cause = f"The model cannot be captured ({type(error).__name__}: {error})."
        outcome = Outcome(failure="bad-input", detail=f"{cause} Check its config.")
    with channel:
        channel.write(json.dumps(outcome.model_dump(mode="json")).encode() + b"\n" + content)
    os._exit(0)  # Unloading PyTorch would take a second.


if __name__ == "__main__":
    main()
