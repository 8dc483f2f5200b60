"""Small plans for every runtime, and what their own steps say of their set-up."""

import json
import math
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from meshplan.adapters.pytorch import capture_source
from meshplan.schemas.job import JobRequest
from meshplan.schemas.studies import SetupRequest
from meshplan.simulator.restated import restated
from meshplan.solver import solve
from meshplan.solver.studies.setups import search_setups

SEQ, GLOBAL_BATCH = 64, 32
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 256, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SCALED = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
_SCALED |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8}
_LATENT |= {"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1}
_LATENT |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
MODELS = {
    "llama": {"model_type": "llama", **_SIZES},
    "deep": {"model_type": "llama", **_SIZES, "num_hidden_layers": 4},
    "odd": {"model_type": "llama", **_SIZES, "num_hidden_layers": 5},
    "tied": {"model_type": "llama", **_SIZES, "tie_word_embeddings": True}
    | {"rope_parameters": _SCALED},
    "wide": {"model_type": "llama", **_SIZES, "hidden_size": 128, "intermediate_size": 448}
    | {"vocab_size": 2048, "num_hidden_layers": 4},
    "qwen3": {"model_type": "qwen3", **_SIZES, "head_dim": 32},
    "qwen3-moe": {"model_type": "qwen3_moe", **_SIZES, **_EXPERTS, "num_experts": 4},
    "mixtral": {"model_type": "mixtral", **_SIZES, "num_local_experts": 4},
    "deepseek": {"model_type": "deepseek_v3", **_SIZES, **_EXPERTS, **_LATENT},
    "gpt2": {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 256}
    | {"bos_token_id": 0, "eos_token_id": 0},
}
_FOLDER = tempfile.TemporaryDirectory(prefix="meshplan-exports-")


class Case(NamedTuple):
    runtime: str
    model: str
    devices: str
    recipe: str | None
    degrees: str = ""
    schedule: str | None = None
    flags: tuple[tuple[str, object], ...] = ()

    def __str__(self):
        flags = (str(value) for _, value in self.flags)
        return "-".join(filter(None, (*self[:6], *flags))).replace("/", "-")


LORA, BF16 = (("lora", 4),), (("precision", "bf16"),)
QLORA = (*LORA, ("quantize", "nf4"))
# The first of each runtime runs in every test run.
CASES = {
    "torchtitan": [
        Case("torchtitan", "llama", "h100:2x2", "hsdp/selective"),
        Case("torchtitan", "odd", "h100:8", "fsdp/block", "tp=2,pp=2"),
        Case("torchtitan", "llama", "h100:1", "ddp/none"),
        Case("torchtitan", "tied", "h100:4", "zero2/none", "cp=2", flags=BF16),
        Case("torchtitan", "deep", "h100:4", "fsdp/none", "pp=2,vpp=2", "looped-bfs"),
        Case("torchtitan", "qwen3", "h100:4", "ddp/block", "tp=2"),
        Case("torchtitan", "qwen3-moe", "h100:4", "fsdp/selective", "ep=2"),
        Case("torchtitan", "mixtral", "h100:4", "fsdp/block", "tp=2,ep=4"),
        Case("torchtitan", "deepseek", "h100:4", "fsdp/block", "pp=2,ep=2", "gpipe"),
    ],
    "megatron": [
        Case("megatron", "odd", "h100:4", "zero1/block", "pp=2,vpp=2"),
        Case("megatron", "deep", "h100:2x2", "zero1/half", "tp=2,pp=2"),
        Case("megatron", "tied", "h100:4", "ddp/none", "cp=2", flags=BF16),
        Case("megatron", "odd", "h100:2", "fsdp/half"),
        Case("megatron", "gpt2", "h100:4", "zero2/selective", "tp=2"),
        Case("megatron", "qwen3-moe", "h100:4", "zero1/selective", "tp=2,ep=2,etp=1"),
        Case("megatron", "mixtral", "h100:4", "zero1/none", "tp=2,ep=2"),
        Case("megatron", "deepseek", "h100:4", "zero1/block", "pp=2,ep=2"),
    ],
    "deepspeed": [
        Case("deepspeed", "llama", "h100:2", "zero2/half"),
        Case("deepspeed", "llama", "h100:2x2", "fsdp/block"),
        Case("deepspeed", "llama", "h100:2", "zero1/none", flags=(("precision", "fp32"),)),
        Case("deepspeed", "mixtral", "h100:2", "fsdp/none", flags=BF16),
        Case("deepspeed", "llama", "h100:1", "zero2/block", flags=QLORA),
    ],
    "accelerate": [
        Case("accelerate", "llama", "h100:2x2", "hsdp/block"),
        Case("accelerate", "llama", "h100:2", "ddp/half"),
        Case("accelerate", "llama", "h100:4", "fsdp/half", "cp=2"),
        Case("accelerate", "mixtral", "h100:2", "zero2/none", flags=BF16),
        Case("accelerate", "llama", "h100:2", "fsdp/block", flags=LORA),
        Case("accelerate", "llama", "h100:1", "ddp/block", flags=QLORA),
    ],
}


@cache
def captured(model, flags=(), batch=2):
    path = Path(_FOLDER.name, f"{model}.json")
    path.write_text(json.dumps(MODELS[model]))
    return capture_source(f"hf:{path}", batch=batch, seq=SEQ, **dict(flags))


def search(graph, asked):
    return search_setups(graph, asked, lambda g, request, _: solve(g, request, workers=1))


def asked_for(case, micro_batch=2, global_batch=GLOBAL_BATCH, **options):
    """Every degree that the case leaves out is 1."""
    ones = {name: 1 for name in ("tp", "pp", "vpp", "cp", "ep") if f",{name}=" not in f",{case[4]}"}
    degrees = ",".join([*(f"{name}={n}" for name, n in ones.items()), case.degrees])
    options |= {"runtime": case.runtime, "recipe": case.recipe, "degrees": degrees}
    graph = restated(captured(case.model, case.flags), case.runtime)
    job = JobRequest.of(graph, case.devices, None, None, options)
    fixed = {"micro_batch": micro_batch, "schedule": case.schedule}
    return SetupRequest.around(job, global_batch=global_batch, **fixed)


@cache
def searched(case):
    asked = asked_for(case)
    found = search(asked.graph, asked)
    assert found.plan, found.search.setups[0].error
    return found


def truth(found):
    """The set-up by the search's own account, and by the plan's layouts and steps."""
    best, plan = found.search.best, found.plan
    stages = (
        [plan.pipeline.plans[s.plan] for s in plan.pipeline.stages] if plan.pipeline else [plan]
    )
    own = max(stages, key=lambda stage: len(stage.given))
    name = next(
        n for n in own.given if re.search(r"(o_proj|attn.c_proj)\.(base_layer.)?weight$", n)
    )
    axes = zip(own.request.mesh, own.request.roles, own.values[own.given[name]].layout, strict=True)
    again = [
        {
            block[0]
            for step in stage.steps
            if step.do == "recompute" and "attention" in step.op.rpartition("/")[2]
            if (block := re.search(r"(layers|h)\.\d+", step.op))
        }
        for stage in stages
    ]
    return {
        **best.degrees.model_dump(),
        "devices": plan.request.devices.count,
        "replicas": math.prod(n for n, role, at in axes if role.dense != "tensor" and at == "R"),
        "micro_batch": best.micro_batch,
        "global_batch": found.search.global_batch,
        "seq": SEQ,
        "schedule": best.schedule,
        "blocks": [len(s.blocks) for s in plan.pipeline.stages] if plan.pipeline else None,
        "checkpointed": [len(blocks) for blocks in again],
        "is_selective": best.recipe.endswith("selective"),
        "sharding": best.recipe.partition("/")[0],
        "parameters": plan.capture.parameters,
    }


def environment(**added):
    """For a child that imports this checkout, and is no rank of a test's own."""
    kept = {k: v for k, v in os.environ.items() if k not in ("RANK", "WORLD_SIZE", "MASTER_PORT")}
    return kept | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"} | added
