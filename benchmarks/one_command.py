"""How long the one command takes, from its start to its end: first with an empty cache, then again.

    python -m benchmarks.one_command [qlora qlora-128k cluster]

It exits with 1 if a case misses its target, or its plan fails `meshplan verify` on a new capture.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from meshplan.schemas.studies import SetupSearch

COMMAND = (sys.executable, "-m", "meshplan.cli")
QLORA = "--devices 'RTX 4090' --lora 16 --quantize nf4 --largest seq"
HEADER = (
    "| `meshplan search` | longest | step, s | first, s | again, s | target, s |\n"
    "|---|---|---|---|---|---|"
)


class Case(NamedTuple):
    arguments: str
    targets_s: tuple[float, float] | None = None


CASES = {
    "qlora": Case(f"hf:llama-3-8b {QLORA}", (30, 3)),
    "qlora-128k": Case(f"hf:llama-3.1-8b {QLORA}"),
    "cluster": Case("hf:llama-3-8b --devices 8xH100 --seq 8k --global-batch 64"),
}


def timed(cache: Path, *arguments: str) -> tuple[float, bytes]:
    began, env = time.monotonic(), os.environ | {"MESHPLAN_CACHE_DIR": str(cache)}
    done = subprocess.run([*COMMAND, *arguments], env=env, capture_output=True)
    if done.returncode:
        sys.exit(f"meshplan {shlex.join(arguments)} failed:\n{done.stderr.decode()}")
    return time.monotonic() - began, done.stdout


def is_met(case: Case) -> bool:
    """Prints the case's row."""
    model, *flags = shlex.split(case.arguments)
    with tempfile.TemporaryDirectory() as folder:
        cache, plan = Path(folder, "cache"), f"{folder}/plan.json"
        first_s, again_s = (timed(cache, "search", model, *flags)[0] for _ in range(2))
        _, output = timed(cache, "search", model, *flags, "--json", "-o", plan)
        timed(Path(folder, "empty"), "verify", model, plan)
    search = SetupSearch.from_bytes(output)
    assert search.best
    longest = f"{search.largest.size:,} ({search.largest.limit})" if search.largest else ""
    target = " and ".join(map(str, case.targets_s or ()))
    figures = f"{search.best.step_time_s:.2f} | {first_s:.1f} | {again_s:.1f}"
    print(f"| `{case.arguments}` | {longest} | {figures} | {target} |", flush=True)
    return not case.targets_s or (first_s <= case.targets_s[0] and again_s <= case.targets_s[1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("only", nargs="*", metavar="NAME", help="default: all")
    names = parser.parse_args().only or CASES
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    print(HEADER)
    if missed := [name for name in names if not is_met(CASES[name])]:
        sys.exit(f"Over the target: {', '.join(missed)}.")


if __name__ == "__main__":
    main()
