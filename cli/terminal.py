"""What the commands share: exit statuses, messages and live progress."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from meshplan.report import plain
from meshplan.schemas.errors import InputError, InvalidPlanError, MeshplanError, MissingExtraError

LOG_INTERVAL_S = 2.0
MOST_STARTUP_S = 1.5


class ExitStatus(IntEnum):
    """The exit statuses of the command."""

    OK = 0
    FAILED = 1
    BAD_INPUT = 2
    DOES_NOT_FIT = 3
    NO_PLAN_IN_TIME = 4

    @classmethod
    def of_error(cls, error: MeshplanError) -> "ExitStatus":
        is_users = isinstance(error, InputError | InvalidPlanError | MissingExtraError)
        return cls.BAD_INPUT if is_users else cls.FAILED


EXIT_STATUSES = {"infeasible": ExitStatus.DOES_NOT_FIT, "unknown": ExitStatus.NO_PLAN_IN_TIME}


def command_start() -> float:
    """When the command began, on the monotonic clock. After `exec`, its process is far older."""
    return time.monotonic() - min(time.process_time(), MOST_STARTUP_S)


@contextlib.contextmanager
def noting_interrupts() -> Iterator[threading.Event]:
    """Gives an event that Ctrl-C sets, in place of raising."""
    interrupted = threading.Event()
    usual_handler = signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, usual_handler)


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    """Prints text. It never wraps, so that paths, URLs and commands can be copied."""
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def complain(error: MeshplanError) -> None:
    say(f"Error: {error}", "red", stderr=True)


def check_writable(output: Path, *inputs: Path) -> None:
    """Refuses an output file before the long work that would fill it."""
    if not os.path.isdir(output.parent):
        raise InputError(f"Cannot write {output}: there is no folder {output.parent}. Create it.")
    if os.path.isdir(output):
        raise InputError(f"Cannot write {output}: it is a folder. Give a file's name.")
    if not os.access(output if os.path.exists(output) else output.parent, os.W_OK):
        raise InputError(f"Cannot write {output}: no permission. Choose another place.")
    if os.path.exists(output) and any(os.path.exists(p) and output.samefile(p) for p in inputs):
        raise InputError(f"Writing {output} would overwrite an input. Choose another name.")


@contextlib.contextmanager
def live_status(first: str) -> Iterator[Callable[[str], None]]:
    """A status on standard error: one live line on a terminal, and a sparse log elsewhere."""
    console = Console(stderr=True)
    if console.is_interactive:
        columns = (TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
        with Progress(
            SpinnerColumn(), *columns, console=console, transient=True, redirect_stdout=False
        ) as line:
            task = line.add_task(plain(first).plain)
            yield lambda text: line.update(task, description=text)
        return

    began = logged_at = time.monotonic()
    logged = first

    def log(text: str) -> None:
        nonlocal logged, logged_at
        now = time.monotonic()
        if text != logged and now >= logged_at + LOG_INTERVAL_S:
            logged, logged_at = text, now
            say(f"{now - began:5.0f} s  {text}", stderr=True)

    yield log
