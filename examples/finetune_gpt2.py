"""Fine-tunes GPT-2 on a text file inside a memory budget.

python examples/finetune_gpt2.py                   # a small random GPT-2; needs no download
python examples/finetune_gpt2.py --pretrained gpt2 --memory 3GiB --text book.txt
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import meshplan
from meshplan.runtime.measure import peak_bytes

MIB = 2**20

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--pretrained", help="A GPT-2 checkpoint on the hub or on disk.")
parser.add_argument("--text", type=Path, default=Path(__file__))
parser.add_argument("--memory", help="Default: 200MiB on the CPU, and all of a GPU.")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--seq", type=int, default=256)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()

torch.manual_seed(0)
if options.pretrained:
    model = GPT2LMHeadModel.from_pretrained(options.pretrained)
    tokens = AutoTokenizer.from_pretrained(options.pretrained).encode(options.text.read_text())
else:
    config = GPT2Config.from_json_file(Path(__file__).parent / "models/gpt2-tiny.json")
    model, tokens = GPT2LMHeadModel(config), list(options.text.read_bytes())
model.to(options.device).train()
model.config.use_cache = False
windows = torch.tensor(tokens, device=options.device).unfold(0, options.seq, 1)


def next_batch() -> dict[str, torch.Tensor]:
    rows = windows[torch.randint(len(windows), (options.batch,))]
    return {"input_ids": rows, "labels": rows}


# The one line that meshplan adds.
memory = options.memory or ("200MiB" if options.device == "cpu" else None)
model = meshplan.optimize(model, kwargs=next_batch(), memory=memory, time_limit=10)

optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5 if options.pretrained else 1e-3)


def train_step() -> float:
    loss = model(**next_batch()).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


for step in range(options.steps):
    print(f"step {step}: loss {train_step():.3f}")

state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
measured = peak_bytes(train_step, [*model.parameters(), *state])
summary = model.plan.summary
print(
    f"budget {summary.memory_budget_bytes / MIB:.1f} MiB, "
    f"predicted peak {summary.peak_bytes / MIB:.1f} MiB, measured {measured / MIB:.1f} MiB; "
    f"{len(model.plan.choices.recomputed)} ops recomputed"
)
