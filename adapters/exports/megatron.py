"""The launch of Megatron-LM: a file of flags for its `pretrain_gpt.py`, one on each line."""

import shlex

from meshplan.adapters.exports.launch import Launch, Paste, shell_path
from meshplan.adapters.exports.planned import Planned
from meshplan.adapters.exports.shape import Rope, Shape, shape_of

VERSION = "0.19.2"
Flags = dict[str, int | float | str | tuple[str, ...] | None]
"""By name. True is a switch that is on; False and None leave a flag out."""

_FSDP_STRATEGIES = {"zero2": "optim_grads", "fsdp": "optim_grads_params"}
_TRIAL = "--mock-data --tokenizer-type NullTokenizer --lr 3e-4 --train-iters 20 --eval-iters 0"


def launch(planned: Planned, file_name: str | None) -> Launch:
    file_name, shape = file_name or "megatron.args", shape_of(planned.capture)
    if planned.seq is None:
        planned.refuse("it trains language models, and this one reads no tokens. Use accelerate.")
    if not planned.optimizer.startswith("adamw") or planned.optimizer == "adamw-8bit":
        planned.refuse(f"it is priced with AdamW, not {planned.optimizer!r}. Capture with that.")
    if shape and shape.rope.rope_type == "yarn" and not shape.has_latent_attention:
        shape = None
    flags = _degrees(planned) | _state(planned) | _recomputation(planned, shape)
    flags["seq-length"] = planned.seq
    notes = [
        "The command is a trial on mock data, from a checkout of Megatron-LM with Transformer "
        "Engine. Put your data, tokenizer and schedule in place of its last flags."
    ]
    if shape:
        flags |= _model(shape, planned.seq) | _experts(shape, planned)
    else:
        notes.append("Add the model's shape, from --num-layers on: meshplan cannot translate it.")
    if planned.ep > 1:
        notes.append(
            "It needs DeepEP. --moe-token-dispatcher-type alltoall does not; it is slower."
        )
    if planned.checkpoint == "selective" and not (shape and shape.experts):
        notes.append(
            "Its dense layers have no flag to repeat their activation or fused norms, so this "
            "takes more memory than predicted: up to that of the recipe's /none."
        )
    # One queue keeps tensor-parallel traffic in order, and FSDP refuses that.
    queues = "" if planned.sharding in _FSDP_STRATEGIES else "CUDA_DEVICE_MAX_CONNECTIONS=1 "
    command = f"{queues}xargs -a {shell_path(file_name)} {planned.hosts.torchrun} pretrain_gpt.py"
    return Launch(
        "megatron",
        f"Megatron-LM with megatron-core {VERSION}",
        file_name,
        "".join(_line(name, value) for name, value in flags.items()),
        "text/plain",
        (Paste("Run", "sh", f"{command} {_TRIAL} --eval-interval 1000"),),
        (*notes, *planned.notes),
    )


def _line(name: str, value: object) -> str:
    if value is None or value is False:
        return ""
    words = () if value is True else value if isinstance(value, tuple) else (str(value),)
    return shlex.join([f"--{name}", *words]) + "\n"


def _degrees(planned: Planned) -> Flags:
    flags: Flags = {
        "tensor-model-parallel-size": planned.tp,
        "pipeline-model-parallel-size": planned.pp,
        "context-parallel-size": planned.cp,
        "expert-model-parallel-size": planned.ep,
        "expert-tensor-parallel-size": planned.etp,
    }
    if len(set(planned.blocks)) > 1:  # A layout implies the stages per rank, and refuses the flag.
        flags["pipeline-model-parallel-layout"] = f"E{'|'.join('t' * n for n in planned.blocks)}L"
    else:
        flags["num-virtual-stages-per-pipeline-rank"] = planned.vpp
    if planned.vpp > 1:
        if planned.passes < planned.pp:
            planned.refuse("it needs a micro-batch for each rank of a pipeline. Search again.")
        rounds = planned.passes // planned.pp
        flags["microbatch-group-size-per-virtual-pipeline-stage"] = planned.passes // rounds
    return flags | {
        "sequence-parallel": planned.tp > 1,
        "tp-comm-overlap": planned.tp > 1 and planned.plan.request.options.overlap,
        "micro-batch-size": planned.micro_batch,
        "global-batch-size": planned.global_batch,
    }


def _state(planned: Planned) -> Flags:
    overlaps, strategy = (
        planned.plan.request.options.overlap,
        _FSDP_STRATEGIES.get(planned.sharding),
    )
    is_narrow = planned.half == "bfloat16" and planned.has_half_gradients
    return {
        "bf16": planned.half == "bfloat16",
        "fp16": planned.half == "float16",
        "grad-reduce-in-bf16": is_narrow,
        "use-distributed-optimizer": planned.sharding != "ddp",
        "use-megatron-fsdp": strategy is not None,
        "data-parallel-sharding-strategy": strategy,
        "ckpt-format": strategy and "fsdp_dtensor",
        "overlap-grad-reduce": overlaps,
        "overlap-param-gather": overlaps and planned.sharding != "ddp",
        "cross-entropy-loss-fusion": True,
    }


def _recomputation(planned: Planned, shape: Shape | None) -> Flags:
    if planned.checkpoint == "none":
        return {}
    if planned.checkpoint == "selective":
        modules = ("layernorm", "moe_act") if shape and shape.experts else ("layernorm",)
        return {"recompute-granularity": "selective", "recompute-modules": modules}
    method, layers = "uniform", 1
    if planned.checkpoint == "half":
        blocks = set(planned.blocks) or ({shape.layers} if shape else _blocks(planned))
        if len(blocks) != 1:
            planned.refuse("half needs stages of one known length. Plan with /block or /none.")
        method, layers = "block", -(-blocks.pop() // 2)
    return {
        "recompute-granularity": "full",
        "recompute-method": method,
        "recompute-num-layers": layers,
    }


def _blocks(planned: Planned) -> set[int]:
    layers = planned.capture.config.get("num_hidden_layers")
    return {layers} if isinstance(layers, int) else set()


def _model(shape: Shape, seq: int) -> Flags:
    flags: Flags = {
        "num-layers": shape.layers,
        "hidden-size": shape.hidden_size,
        "ffn-hidden-size": shape.mlp_size,
        "num-attention-heads": shape.heads,
        "vocab-size": shape.vocab_size,
        "max-position-embeddings": max(shape.positions, seq),
        "norm-epsilon": shape.epsilon,
        "attention-dropout": shape.attention_dropout,
        "hidden-dropout": shape.resid_pdrop,
        "untie-embeddings-and-output-weights": not shape.tie_word_embeddings,
    }
    if shape.model_type == "gpt2":
        return flags
    window = shape.window(seq)
    flags |= {
        "normalization": "RMSNorm",
        "swiglu": True,
        "disable-bias-linear": True,
        "add-qkv-bias": shape.model_type == "qwen2",
        "qk-layernorm": shape.has_qk_norm or shape.has_latent_attention,
        "window-size": window and f"{window - 1},0",
        "position-embedding-type": "rope",
        "rotary-base": round(shape.rope.rope_theta),
    }
    if shape.has_latent_attention:
        return flags | _latent_attention(shape, shape.rope)
    is_scaled = shape.rope.rope_type == "llama3"
    return flags | {
        "group-query-attention": True,
        "num-query-groups": shape.key_heads,
        "kv-channels": shape.head_size,
        "use-rope-scaling": is_scaled,
        "rope-scaling-factor": is_scaled and shape.rope.factor,
    }


def _latent_attention(shape: Shape, rope: Rope) -> Flags:
    return {
        "multi-latent-attention": True,
        "q-lora-rank": shape.q_lora_rank,
        "kv-lora-rank": shape.kv_lora_rank,
        "qk-head-dim": shape.qk_nope_head_dim,
        "qk-pos-emb-head-dim": shape.qk_rope_head_dim,
        "v-head-dim": shape.v_head_dim,
        "rope-type": "yarn" if rope.rope_type == "yarn" else "rope",
        "rotary-scaling-factor": rope.factor,
        "mscale": rope.mscale,
        "mscale-all-dim": rope.mscale_all_dim,
    }


def _experts(shape: Shape, planned: Planned) -> Flags:
    if not shape.experts:
        return {}
    flags: Flags = {
        "num-experts": shape.experts,
        "moe-ffn-hidden-size": shape.expert_size,
        "moe-router-topk": shape.num_experts_per_tok,
        "moe-router-pre-softmax": not shape.norm_topk_prob or shape.num_experts_per_tok == 1,
        "moe-router-dtype": "fp32",
        "moe-grouped-gemm": True,
        "moe-token-dispatcher-type": "flex" if planned.ep > 1 else "alltoall",
        "moe-flex-dispatcher-backend": planned.ep > 1 and "deepep",
    }
    if not shape.has_latent_attention:
        return flags
    dense = min(shape.first_k_dense_replace, shape.layers)
    return flags | {
        "moe-layer-freq": f"([0]*{dense}+[1]*{shape.layers - dense})",
        "moe-shared-expert-intermediate-size": shape.n_shared_experts * shape.expert_size or None,
        "moe-router-score-function": "sigmoid",
        "moe-router-enable-expert-bias": True,
        "moe-router-num-groups": shape.n_group,
        "moe-router-group-topk": shape.topk_group,
        "moe-router-topk-scaling-factor": shape.routed_scaling_factor,
    }
