"""Captures the graphs that come with the service. Run it after a change to what a capture gives.

python examples/package_graphs.py [FILE_NAME ...]
"""

import sys
from pathlib import Path

from meshplan.adapters.models import bundled
from meshplan.adapters.pytorch import capture_source
from meshplan.service.jobs.packaged import PACKAGED, bundled_request

FOLDER = Path(__file__).resolve().parents[1] / "service/demo"

if __name__ == "__main__":
    for each in PACKAGED:
        if each.file in sys.argv[1:] or not sys.argv[1:]:
            graph = capture_source(f"hf:{bundled()[each.model]}", **each.flags)
            graph = bundled_request(each.model, each.flags).labelled(graph)
            graph.save(FOLDER / each.file)
            print(f"{each.file}: {graph.title}, {len(graph.ops):,} ops")
