"""Four gloo ranks that are started once, and then run functions of the test modules."""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import importlib
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

RANKS = 4
PATIENCE_S = 240
STALLED_S = 110
"""A rank that takes so long prints its stacks."""
CAN_MEASURE = platform.libc_ver()[0] == "glibc" and shutil.which("cc") is not None
_PRELOADED = (
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "meshplan.runtime.api",
    "meshplan.runtime.distributed.api",
    "meshplan.runtime.pipelines.api",
)


class Cluster:
    def __init__(self, folder):
        self._folder, self._starts, self._process = folder, 0, None
        self._environment = {
            "OMP_NUM_THREADS": "1",
            "PYTHONHASHSEED": "7",
            "MESHPLAN_CACHE_DIR": str(folder / "cache"),
            "TORCHINDUCTOR_VEC_ISA_OK": "1",  # spares a trial build for each instruction set
        }
        if sys.platform == "linux":
            self._environment["GLOO_SOCKET_IFNAME"] = "lo"
        if CAN_MEASURE:
            source, library = Path(__file__).with_name("allocations.c"), folder / "allocations.so"
            subprocess.run(
                ["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True
            )
            self._environment["LD_PRELOAD"] = str(library)

    def run(self, function, *arguments, guarded=False):
        """What each rank returns. Arguments and results travel as JSON.

        Dynamo takes seconds on each rank, so the model's Python runs unless it is `guarded`.
        """
        if self._process is None:
            self._start()
        try:
            for line in self._lines:
                print(
                    json.dumps([function.__module__, function.__name__, arguments, guarded]),
                    file=line,
                )
                line.flush()
            replies = [json.loads(line.readline()) for line in self._lines]
            failures = [f"Rank {i}: {r['error']}" for i, r in enumerate(replies) if "error" in r]
            assert not failures, "\n".join(sorted(failures, key=lambda text: "gloo" in text)[:1])
        except BaseException:
            self.stop()  # the ranks may be out of step
            raise
        return [reply["result"] for reply in replies]

    def stop(self):
        if self._process is not None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None
            for line in self._lines:
                with contextlib.suppress(OSError):
                    line.close()

    def _start(self):
        self._starts += 1
        ours, theirs = zip(*(socket.socketpair() for _ in range(RANKS)), strict=True)
        descriptors = [end.fileno() for end in theirs]
        store = self._folder / f"store{self._starts}"
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, store, *map(str, descriptors)],
            cwd=Path(__file__).parents[3],
            env=os.environ | self._environment,
            pass_fds=descriptors,
            start_new_session=True,
        )
        for end in ours:
            end.settimeout(PATIENCE_S)
        self._lines = [end.makefile("rw") for end in ours]
        for end in ours + theirs:
            end.close()


@functools.cache
def mesh_of(*shape):
    return init_device_mesh("cpu", shape)


@functools.cache
def pair():
    """A mesh of this rank and one other."""
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("pairs", "pair"))["pair"]


def held_bytes(collect=True):
    if collect:
        gc.collect()
    return _counter("held_bytes")


def take_peak_bytes():
    return _counter("take_peak_bytes")


def _counter(name):
    if not CAN_MEASURE:
        return 0
    function = getattr(ctypes.CDLL(None), name)
    function.restype = ctypes.c_size_t
    return function()


def _serve(store, rank, line):
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=PATIENCE_S / 2), RANKS, rank
    )
    for request in line:
        module, name, arguments, guarded = json.loads(request)
        faulthandler.dump_traceback_later(STALLED_S)
        try:
            stance = torch.compiler.set_stance("default" if guarded else "force_eager")
            with warnings.catch_warnings(), stance:
                reply = {"result": getattr(importlib.import_module(module), name)(*arguments)}
        except BaseException:
            reply = {"error": traceback.format_exc()}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=line, flush=True)
        if "error" in reply:
            return  # which ends the others' collectives


def _prepare():
    """Does once what each rank would do. Importing takes longer than most tests."""
    gc.disable()
    import transformers

    import meshplan
    from meshplan.runtime.plans import solved
    from tests.runtime.distributed import models, test_training
    from tests.runtime.distributed.ops import test_expert_shards
    from tests.runtime.in_process import solve_in_process

    for name in _PRELOADED:
        importlib.import_module(name)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    # A model's first capture is its slowest. In a CUDA build it starts threads that forbid a fork.
    if not torch.backends.cuda.is_built():
        with warnings.catch_warnings(action="ignore"):
            test_expert_shards.graph()
            for name in ("gpt2", "llama"):
                meshplan.capture(test_training.build(name), (), test_training.batch(0))
            for name in ("tied", "pictures"):
                meshplan.capture(models.build(name), (), models.batch(name))
    solved.solve_supervised = solve_in_process
    gc.freeze()
    gc.enable()


def _main(store, *descriptors):
    _prepare()
    if sys.platform == "linux":  # gloo spins on a lock whose holder a waking thread has displaced
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    ends = [socket.socket(fileno=int(descriptor)) for descriptor in descriptors]
    for rank, end in enumerate(ends):
        if os.fork() == 0:
            for other in ends[rank + 1 :]:
                other.close()
            try:
                _serve(store, rank, end.makefile("rw"))
            finally:
                os._exit(0)
        end.close()
    for _ in ends:
        os.wait()


if __name__ == "__main__":
    _main(*sys.argv[1:])
