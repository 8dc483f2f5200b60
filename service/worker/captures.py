"""Runs a capture's job in a child of its own, under limits of time and memory held from outside."""

import contextlib
import json
import logging
import os
import subprocess
import tempfile
import time
from typing import IO

import psutil

from meshplan.schemas.errors import InputError
from meshplan.schemas.summary import Progress
from meshplan.schemas.units import format_bytes
from meshplan.service.db.connections import FAILURES
from meshplan.service.db.tables import PackedGraph
from meshplan.service.jobs.captures import Captured
from meshplan.service.jobs.claims import Claim
from meshplan.service.problems import ProblemError
from meshplan.service.worker.capture_child import Outcome
from meshplan.service.worker.runner import MAX_RUNS, Runner, StoppingError
from meshplan.solver.process.spawning import spawn
from meshplan.solver.process.supervisor import CHECK_INTERVAL_S, MOST_DEATHS, describe_exit

REPORT_INTERVAL_S = 0.5
# The child gets no password or token of the service's.
_PASSED_ON = ("PATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "OMP_WAIT_POLICY")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "USER": "meshplan"}

log = logging.getLogger("meshplan.worker")


class _CancelledError(Exception):
    """The job was cancelled, or given to another worker."""


class CaptureRunner(Runner):
    """Captures in `module`, a new process for each job, so that no config meets another."""

    module = "meshplan.service.worker.capture_child"

    def _run(self, claim: Claim) -> None:
        if claim.row.runs > MAX_RUNS:
            cause = f"{MAX_RUNS} workers died on this capture."
            raise ProblemError("capture-failed", f"{cause} Check the service's log and memory.")
        try:
            head, _, content = self._output(claim).partition(b"\n")
        except _CancelledError:
            return log.info("The capture is given up.")
        found = Outcome.model_validate(json.loads(head))
        if found.failure:
            raise ProblemError(found.failure, found.detail)
        self._settings.require("max_ops", found.ops, "The graph has {} ops", "Use fewer layers.")
        graph = PackedGraph(found.hash, content, found.strategies, found.title)
        self._patiently(lambda: self._store.add_graph(claim.ticket.project, graph))
        captured = Captured(graph_hash=found.hash, capture=found.capture, warnings=found.warnings)
        self._patiently(lambda: self._claims.succeed_with_graph(claim, captured))
        log.info("The capture has ended.", extra={"graph_hash": found.hash})

    def _output(self, claim: Claim) -> bytes:
        """What the child wrote. One that dies is started again."""
        for _ in range(MOST_DEATHS):
            with (
                tempfile.TemporaryDirectory(prefix="meshplan-") as folder,
                tempfile.TemporaryFile() as output,
            ):
                if (status := self._run_child(claim, folder, output)) == 0:
                    output.seek(0)
                    return output.read()
            log.warning("The capture's process %s.", describe_exit(status))
        cause = f"The capture's process {describe_exit(status)}, {MOST_DEATHS} times."
        raise ProblemError("capture-failed", f"{cause} Check the service's log and memory.")

    def _run_child(self, claim: Claim, folder: str, output: IO[bytes]) -> int:
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        environment |= _OFFLINE | {"HOME": folder, "TMPDIR": folder}
        child = spawn(self.module, stdout=output.fileno(), environment=environment, folder=folder)
        assert child.stdin is not None
        try:
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(claim.row.request.encode() + b"\n")
                child.stdin.flush()
            return self._watch(claim, child)
        finally:
            child.kill()
            child.wait()
            with contextlib.suppress(BrokenPipeError):
                child.stdin.close()

    def _watch(self, claim: Claim, child: subprocess.Popen[bytes]) -> int:
        limits, usage = self._settings, psutil.Process(child.pid)
        began = reported = time.monotonic()
        while (status := child.poll()) is None:
            if self.stopping.wait(CHECK_INTERVAL_S):
                raise StoppingError
            if (now := time.monotonic()) > began + limits.max_capture_s:
                raise self._too_large(f"{limits.max_capture_s:g} s", "max_capture_s")
            with contextlib.suppress(psutil.NoSuchProcess):
                if usage.memory_info().rss > limits.max_capture_bytes:
                    raise self._too_large(
                        format_bytes(limits.max_capture_bytes), "max_capture_bytes"
                    )
            if now > reported + REPORT_INTERVAL_S:
                reported = now
                with contextlib.suppress(*FAILURES):
                    if not self._claims.report(claim, Progress(elapsed_s=now - began)):
                        raise _CancelledError
        return status

    def _too_large(self, amount: str, limit: str) -> InputError:
        cure = f"Check the config's sizes. {self._settings.advice(limit)}"
        return InputError(f"Capturing this model takes more than {amount}. {cure}")
