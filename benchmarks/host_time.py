"""What a planned step costs the host, beside eager's: on unseen lengths, and on tiny tensors.

Both run on one thread, in turns. A step is forward and backward, with the guards and `zero_grad`.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import meshplan

MOST_ON_LENGTHS, MOST_ON_TINY_TENSORS = 1.3, 0.8
WORDS, LONGEST, LENGTHS = 256, 96, 40


class Counted(nn.Module):
    """Reads a value in Python, so that its Python runs in every step."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.tokens = model, 0

    def forward(self, input_ids: Tensor, labels: Tensor) -> Any:
        self.tokens += int((labels >= 0).sum())
        return self.model(input_ids=input_ids, labels=labels)


def llama(layers: int, width: int) -> nn.Module:
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).train()


def batch(rows: int, length: int) -> dict[str, Tensor]:
    ids = torch.randint(WORDS, (rows, length))
    return {"input_ids": ids, "labels": ids.clone()}


def step_time_s(model: nn.Module, inputs: dict[str, Tensor], parameters: list[Any]) -> float:
    start = time.perf_counter()
    model(**inputs).loss.backward()
    for parameter in parameters:
        parameter.grad = None
    return time.perf_counter() - start


def times_s(
    model: nn.Module, example: dict[str, Tensor], batches: list[dict[str, Tensor]]
) -> tuple[list[float], list[float]]:
    """Of eager and of the plan. The plan's first step is among them."""
    planned, parameters = (
        meshplan.optimize(model, kwargs=example, time_limit=5),
        [*model.parameters()],
    )
    step_time_s(model, example, parameters)
    pairs = [
        [step_time_s(own, inputs, parameters) for own in (model, planned)] for inputs in batches
    ]
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def row(
    name: str,
    times: tuple[list[float], list[float]],
    of: Callable[[list[float]], float],
    most: float | None,
) -> bool:
    eager_s, planned_s = map(of, times)
    ratio = planned_s / eager_s
    verdict = "" if most is None else f"at most {most}: {'met' if ratio <= most else 'MISSED'}"
    print(
        f"{name:52} {eager_s * 1e3:9.1f} {planned_s * 1e3:10.1f} {ratio:6.2f}  {verdict}",
        flush=True,
    )
    return most is None or ratio <= most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print(f"{'':52} {'eager ms':>9} {'planned ms':>10} {'ratio':>6}")
    lengths = (torch.randperm(LONGEST - 2)[:LENGTHS] + 2).tolist()
    unseen = [batch(2 + length % 3, length) for length in lengths]
    tiny = [batch(2, 4)] * rounds
    met = [
        row(
            "40 unseen lengths, 2 layers, in all",
            times_s(llama(2, 64), batch(4, LONGEST), unseen),
            sum,
            MOST_ON_LENGTHS,
        ),
        row(
            "tiny tensors, 12 layers, median",
            times_s(llama(12, 16), tiny[0], tiny),
            statistics.median,
            MOST_ON_TINY_TENSORS,
        ),
        row(
            "the same, with its Python run in every step",
            times_s(Counted(llama(12, 16)), tiny[0], tiny[:20]),
            statistics.median,
            None,
        ),
    ]
    if not all(met):
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
