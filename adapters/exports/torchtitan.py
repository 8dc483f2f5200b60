"""The launch of torchtitan: a module with a function that returns its `Trainer.Config`."""

import shlex
from itertools import accumulate, pairwise
from pathlib import PurePath
from typing import NamedTuple

from meshplan.adapters.exports.launch import Code, Launch, Paste, call, indented, listed
from meshplan.adapters.exports.loading import hub_name
from meshplan.adapters.exports.planned import Planned
from meshplan.adapters.exports.shape import Shape, shape_of

VERSION = "0.3.0"
FILE_NAME, FUNCTION = "titan_config.py", "planned"

_SCHEDULES = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved-1f1b": "Interleaved1F1B",
    "looped-bfs": "LoopedBFS",
}
_CHECKPOINTS = {"none": "None", "selective": "SelectiveAC.Config()", "block": "FullAC.Config()"}
# `--module` takes these for torchtitan's own, and the last would hide torchtitan itself.
_TAKEN = ("llama3", "qwen3", "qwen3_5", "deepseek_v3", "flux", "gpt_oss", "torchtitan")
_IMPORTS = """\
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.components.optimizer import default_adamw
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC
from torchtitan.hf_datasets.text_datasets import HuggingFaceTextDataLoader
from torchtitan.trainer import Trainer"""


class _Family(NamedTuple):
    """One of torchtitan's models. `tied` is what a tied embedding is initialised with."""

    module: str
    model: str
    tied: str | None = "_EMBEDDING_SKIP_INIT"


_LLAMA, _QWEN = _Family("llama3", "Llama3Model"), _Family("qwen3", "Qwen3Model")
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen3": _QWEN,
    "qwen3_moe": _QWEN,
    "mixtral": _QWEN,
    "deepseek_v3": _Family("deepseek_v3", "DeepSeekV3Model", None),
}


def launch(planned: Planned, file_name: str | None) -> Launch:
    if planned.seq is None:
        planned.refuse("it trains language models, and this one reads no tokens. Use accelerate.")
    if not planned.optimizer.startswith("adamw") or planned.optimizer == "adamw-8bit":
        planned.refuse(f"it trains with AdamW, not {planned.optimizer!r}. Capture with that.")
    if planned.half == "float16":
        planned.refuse("it has no float16. Capture the model in bfloat16.")
    file_name, shape = file_name or FILE_NAME, _buildable(planned, planned.seq)
    name = hub_name(planned.capture) or "model"
    assets = PurePath(name).parent if name.endswith(".json") else PurePath(name)
    if not assets.is_absolute() and not name.endswith(".json") and not name.startswith("."):
        assets = PurePath("assets/hf", assets.name)
    notes = [
        "It starts from random weights, on C4. hf_assets_path must be a folder with the tokenizer."
    ]
    imports = _IMPORTS
    if shape:
        family = _FAMILIES[shape.model_type]
        imports += f"\nfrom torchtitan.models import common, {family.module}"
        model = _model_spec(family, shape, planned, planned.seq)
    else:
        model = "return None  # Return your ModelSpec here."
        notes.append("torchtitan has no such model, so model_spec() is for you to write.")
    if planned.ep > 1:
        notes.append('It needs DeepEP. moe_comm_backend="standard" does not; it is slower.')
    if planned.half and planned.has_half_gradients:
        notes.append("In bfloat16 it keeps no master weights, and so takes less than predicted.")
    path = PurePath(file_name)
    if path.suffix != ".py" or "." in path.stem or path.stem in _TAKEN:
        notes.append(f"torchtitan cannot import a file of this name. Rename it {FILE_NAME}.")
        path = path.parent / FILE_NAME
    folder = "" if path.parent == PurePath() else f"PYTHONPATH={shlex.quote(str(path.parent))} "
    command = f"{folder}{planned.hosts.torchrun} -m torchtitan.train"
    command += f" {shlex.quote(f'--module={path.stem}')} --config={FUNCTION}"
    config = _config(planned, shape, str(assets))
    text = (
        f'"""A run of torchtitan {VERSION}, as meshplan planned it."""\n\n{imports}\n\n\n'
        f"def model_spec():\n{indented(model)}\n\n\n"
        f"def {FUNCTION}() -> Trainer.Config:\n{indented(f'return {config}')}\n"
    )
    pastes, title = (Paste("Run", "sh", command),), f"torchtitan {VERSION}"
    return Launch(
        "torchtitan", title, file_name, text, "text/x-python", pastes, (*notes, *planned.notes)
    )


def _buildable(planned: Planned, seq: int) -> Shape | None:
    shape = shape_of(planned.capture)
    if shape is None or shape.model_type not in _FAMILIES:
        return None
    family = _FAMILIES[shape.model_type]
    is_odd = (
        shape.window(seq)
        or shape.attention_dropout
        or (shape.tie_word_embeddings and not family.tied)
        or (family is _LLAMA and shape.head_size * shape.heads != shape.hidden_size)
        or (family is _QWEN and shape.rope.rope_type == "llama3")
    )
    return None if is_odd else shape


def _config(planned: Planned, shape: Shape | None, assets: str) -> Code:
    parallelism: dict[str, object] = {
        "data_parallel_replicate_degree": planned.replicas,
        "data_parallel_shard_degree": planned.dp // planned.replicas,
        "tensor_parallel_degree": planned.tp,
        "context_parallel_degree": planned.cp,
        "expert_parallel_degree": planned.ep,
        "pipeline_parallel_degree": planned.pp,
        "enable_sequence_parallel": True,
        "fsdp_reshard_after_forward": "never" if planned.sharding in ("zero2", "ddp") else "always",
    }
    local_batch = planned.micro_batch
    if planned.schedule:
        local_batch *= planned.passes
        parallelism |= {
            "pipeline_parallel_schedule": _SCHEDULES[planned.schedule],
            "pipeline_parallel_microbatch_size": planned.micro_batch,
            "module_fqns_per_model_part": _stages(planned.blocks),
        }
    is_narrow = planned.half and planned.has_half_gradients
    training = call(
        "TrainingConfig",
        local_batch_size=local_batch,
        global_batch_size=planned.global_batch,
        seq_len=planned.seq,
        dtype="bfloat16" if is_narrow else "float32",
        mixed_precision_param=planned.half or "float32",
        enable_cpu_offload=False,
        disable_cuda_graphs=True,
    )
    loss = call("CrossEntropyLoss.Config", global_vocab_size=shape and shape.vocab_size)
    return call(
        "Trainer.Config",
        model_spec=Code("model_spec()"),
        hf_assets_path=assets,
        dataloader=call("HuggingFaceTextDataLoader.Config", dataset="c4"),
        optimizer=call("default_adamw", lr=3e-4),
        loss=call("ChunkedLossWrapper.Config", num_chunks=_chunks(planned), loss_fn=loss),
        training=training,
        parallelism=call("ParallelismConfig", **parallelism),
        activation_checkpoint=Code(_CHECKPOINTS[planned.checkpoint]),
        compile=call("CompileConfig", enable=True),
    )


def _chunks(planned: Planned) -> int:
    """Those of the plan's loss, as far as they divide a rank's part of the sequence."""
    plan = planned.plan
    last = plan.pipeline.plans[plan.pipeline.stages[-1].plan] if plan.pipeline else plan
    pieces = max((getattr(step, "pieces", None) or 1 for step in last.steps), default=1)
    tokens = (planned.seq or 1) // planned.cp // planned.tp
    return next((n for n in range(pieces, tokens + 1) if tokens % n == 0), max(tokens, 1))


def _stages(blocks: tuple[int, ...]) -> Code:
    stages = [
        [f"layers.{layer}" for layer in range(*ends)]
        for ends in pairwise(accumulate(blocks, initial=0))
    ]
    stages[0].insert(0, "tok_embeddings")
    stages[-1] += ["norm", "lm_head"]
    return listed(stages)


def _model_spec(family: _Family, shape: Shape, planned: Planned, seq: int) -> str:
    """torchtitan's smallest model of the family lends its functions, and gets this shape."""
    own, width, classes = family.module, shape.hidden_size, shape.vocab_size
    embedding = (shape.tie_word_embeddings and family.tied) or "_EMBEDDING_INIT"
    head = "_LINEAR_INIT" if family is _QWEN else f"_output_linear_init({width})"
    model = call(
        f"{own}.{family.model}.Config",
        dim=width,
        vocab_size=classes,
        enable_weight_tying=shape.tie_word_embeddings,
        tok_embeddings=call(
            "common.Embedding.Config",
            num_embeddings=classes,
            embedding_dim=width,
            param_init=Code(f"{own}.{embedding}"),
        ),
        norm=call(
            "common.RMSNorm.Config", normalized_shape=width, param_init=Code(f"{own}._NORM_INIT")
        ),
        lm_head=call(
            "common.Linear.Config",
            in_features=width,
            out_features=classes,
            param_init=Code(f"{own}.{head}"),
        ),
        layers=_layers(family, shape, planned, seq),
    )
    lines = [f'spec = {own}.model_registry("debugmodel")', 'spec.flavor = "planned"']
    lines.append(f"spec.model = {model}")
    changes = []
    if shape.model_type == "mixtral":
        lines.append("spec.state_dict_adapter = None  # Mixtral's weights have other names.")
        changes.append("layer.attention.qk_norm = None")
    if family is _QWEN and shape.experts and not shape.norm_topk_prob:
        changes.append("layer.moe.router.route_norm = False")
    if changes:
        lines += ["for layer in spec.model.layers:", *map(indented, changes)]
    lines.append("for _, norm, _, _ in spec.model.traverse(common.RMSNorm.Config):")
    return "\n".join([*lines, indented(f"norm.eps = {shape.epsilon!r}"), "return spec"])


def _layers(family: _Family, shape: Shape, planned: Planned, seq: int) -> Code:
    sizes: dict[str, object] = {
        "n_layers": shape.layers,
        "dim": shape.hidden_size,
        "n_heads": shape.heads,
        "rope": _rope(family, shape, seq),
        "attn_backend": "flex",
    }
    backend = "deepep" if planned.ep > 1 else "standard"
    experts = {"moe_hidden_dim": shape.expert_size, "num_experts": shape.experts}
    if shape.has_latent_attention:
        return call(
            "deepseek_v3._build_dsv3_layers",
            **sizes,
            n_dense_layers=shape.first_k_dense_replace,
            q_lora_rank=shape.q_lora_rank or 0,
            kv_lora_rank=shape.kv_lora_rank,
            qk_nope_head_dim=shape.qk_nope_head_dim,
            qk_rope_head_dim=shape.qk_rope_head_dim,
            v_head_dim=shape.v_head_dim,
            mscale=shape.rope.mscale_all_dim,
            dense_hidden_dim=shape.mlp_size,
            **experts,
            num_shared_experts=shape.n_shared_experts,
            router_top_k=shape.num_experts_per_tok,
            router_score_func="sigmoid",
            router_num_expert_groups=shape.n_group,
            router_num_limited_groups=shape.topk_group,
            router_route_scale=shape.routed_scaling_factor,
            router_route_norm=shape.norm_topk_prob,
            moe_comm_backend=backend,
            non_blocking_capacity_factor=None,
        )
    sizes["n_kv_heads"] = shape.key_heads
    if family is _LLAMA:
        return call("llama3._build_llama3_layers", **sizes, hidden_dim=shape.mlp_size)
    sizes["head_dim"] = shape.head_size
    if not shape.experts:
        return call("qwen3._build_qwen3_layers", **sizes, hidden_dim=shape.mlp_size)
    routing = {"top_k": shape.num_experts_per_tok, "moe_comm_backend": backend}
    return call("qwen3._build_qwen3_moe_layers", **sizes, **experts, **routing)


def _rope(family: _Family, shape: Shape, seq: int) -> Code:
    rope = shape.rope
    scalings: dict[str, dict[str, object]] = {
        "default": {},
        "llama3": {
            "scaling": "llama",
            "scaling_factor": rope.factor,
            "low_freq_factor": rope.low_freq_factor,
            "high_freq_factor": rope.high_freq_factor,
            "original_max_position_embeddings": rope.original_max_position_embeddings,
        },
        "yarn": {
            "scaling": "yarn",
            "rope_factor": rope.factor,
            "beta_fast": rope.beta_fast,
            "beta_slow": rope.beta_slow,
            "original_seq_len": rope.original_max_position_embeddings,
        },
    }
    return call(
        "common.CosSinRoPE.Config" if family is _QWEN else "common.ComplexRoPE.Config",
        dim=shape.qk_rope_head_dim or shape.head_size,
        max_seq_len=max(shape.positions, seq),
        theta=rope.rope_theta,
        **scalings[rope.rope_type],
    )
