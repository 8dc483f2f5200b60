"""`python -m benchmarks [NAME...]` runs the named benchmarks, or all, with their defaults."""

import argparse
import importlib
import sys

NAMES = (
    "targets",
    "passes",
    "one_command",
    "largest",
    "accuracy",
    "parallel_runs",
    "this_machine",
    "peers",
    "compiled",
    "chunked_loss",
    "allocator",
    "host_time",
    "architectures",
    "service",
    "faults",
    "fuzz",
    "cuda",
    "cuda_predictions",
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", epilog="For options, run python -m benchmarks.NAME --help."
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    for name in set(names).difference(NAMES):
        parser.error(f"there is no benchmark {name!r}; choose from {', '.join(NAMES)}")
    for name in names:
        print(f"\n# {name}", flush=True)
        sys.argv = [f"benchmarks.{name}"]  # A benchmark's own parser must not see the names.
        importlib.import_module(f"benchmarks.{name}").main()


if __name__ == "__main__":
    main()
