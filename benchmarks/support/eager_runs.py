"""Eager steps of `benchmarks.cuda_predictions` on one H200, and meshplan's price for each."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.support.published_runs import planned
from meshplan.schemas.graph import Graph
from meshplan.schemas.plan import Plan


class EagerRun(NamedTuple):
    """`case` names the model and its batch in `benchmarks.cuda_predictions`."""

    case: str
    title: str
    step_time_s: float

    def graph(self, cache: Path) -> Graph:
        path = cache / f"eager-{self.case}.json.gz"
        if not path.exists():
            _capture(self.case).save(path)
        return Graph.load(path)

    def plan(self, graph: Graph, devices: str = "h200") -> Plan:
        """Every op once and in order, as eager runs them."""
        return planned(graph, devices, recipe="ddp/none")


# With PyTorch 2.11. Llama used bfloat16 and SGD, and the others autocast and AdamW.
EAGER_RUNS = (
    EagerRun("gpt2", "GPT-2, 16 x 1024", 0.113),
    EagerRun("bert", "BERT, 32 x 512", 0.060),
    EagerRun("vit", "ViT, 128 images", 0.066),
    EagerRun("resnet50", "ResNet-50, 256 images", 0.109),
    EagerRun("llama-3-8b", "Llama-3-8B, 1 x 6144", 0.623),
)


def _capture(name: str) -> Graph:
    import torch

    import meshplan
    from benchmarks.cuda_predictions import CASES

    case = CASES[name]
    with torch.device("meta"):
        model = case.build().train()
    return meshplan.capture(
        model,
        kwargs=case.batch(),
        optimizer=case.optimizer,
        precision="bf16-mixed" if case.autocast else None,
        target="cuda",
        exact=True,
    )
