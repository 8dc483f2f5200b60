"""Launches of Hugging Face's Trainer: Accelerate's YAML file, and DeepSpeed's JSON file."""

import json
import math
from typing import Any

import yaml

from meshplan.adapters.exports.launch import Code, Launch, Paste, call, indented, shell_path
from meshplan.adapters.exports.loading import Loading, loading
from meshplan.adapters.exports.planned import HALVES, Planned, tensors_of, weight_dtype
from meshplan.adapters.exports.shape import is_causal_lm

ACCELERATE, DEEPSPEED, TRANSFORMERS = "1.16.0", "0.19.8", "5.27.1"
SCRIPT = "train.py"
# In elements. The runtime's preset counts buffers of this size; DeepSpeed's own are 5 to 10 times.
BUCKET_SIZE = 10**8

_TRAIN = "trainer.train()"
_PRECISIONS: dict[str, str] = {"bfloat16": "bf16", "float16": "fp16"}
_STAGES = {"zero1": 1, "zero2": 2, "fsdp": 3}
_EVERY_N_LAYERS = {"block": 1, "half": 2}
# The fused AdamW has no temporaries, so it takes no more than any other.
_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw-fused": "adamw_torch_fused",
    "adamw-foreach": "adamw_torch",
    "adamw-8bit": "adamw_8bit",
    "adafactor": "adafactor",
    "sgd": "sgd",
}


def accelerate_launch(planned: Planned, file_name: str | None) -> Launch:
    file_name, hosts = file_name or "accelerate.yaml", planned.hosts
    title = f"Accelerate {ACCELERATE} with transformers {TRANSFORMERS}"
    count, is_on_cpu = planned.dp * planned.cp, planned.plan.target == "cpu"
    if planned.cp > 1 and not is_causal_lm(planned.capture):
        planned.refuse("its context parallelism is for causal language models. Plan with cp=1.")
    precision = _PRECISIONS[planned.half] if planned.is_mixed and planned.half else "no"
    config: dict[str, Any] = {
        "compute_environment": "LOCAL_MACHINE",
        # Only this launcher starts several ranks without MPI. On CPUs they then use gloo.
        "distributed_type": "FSDP" if planned.is_sharded else "MULTI_GPU" if count > 1 else "NO",
        "mixed_precision": precision,
        "num_processes": count,
        "num_machines": hosts.number,
        "machine_rank": 0,
        "rdzv_backend": "static",
        "same_network": True,
        "use_cpu": is_on_cpu and count == 1,
    }
    arguments: dict[str, object] = {precision: True} if precision != "no" else {}
    if planned.is_sharded:
        config |= _fsdp_sections(planned)
        # Otherwise FSDP2 keeps each rank's whole gradients until the last pass.
        arguments["accelerator_config"] = {
            "gradient_accumulation_kwargs": {"sync_each_batch": True}
        }
    elif count > 1:
        arguments["ddp_find_unused_parameters"] = False
    command = f"accelerate launch --config_file {shell_path(file_name)}"
    if count == 1 and not is_on_cpu:  # The Trainer would multiply the batch by the GPUs it sees.
        command = f"gpus=${{CUDA_VISIBLE_DEVICES:-0}}; CUDA_VISIBLE_DEVICES=${{gpus%%,*}} {command}"
    if hosts.number > 1:
        command += ' --machine_rank "$NODE_RANK" --main_process_ip "$MASTER_ADDR"'
        command += " --main_process_port 29500"
    text = f"# For {title}.\n" + yaml.safe_dump(config, sort_keys=False)
    script, notes = _script(planned, arguments)
    pastes = (script, Paste("Run", "sh", f"{command} {SCRIPT}"))
    return Launch("accelerate", title, file_name, text, "application/yaml", pastes, notes)


def _fsdp_sections(planned: Planned) -> dict[str, Any]:
    sizes = {
        "dp_replicate": planned.replicas,
        "dp_shard": planned.dp // planned.replicas,
        "tp": planned.tp,
        "cp": planned.cp,
    }
    parallelism: dict[str, object] = {f"{name}_size": size for name, size in sizes.items()}
    if planned.cp > 1:
        parallelism["cp_comm_strategy"] = "allgather"
    return {
        "fsdp_config": {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "fsdp_reshard_after_forward": planned.sharding != "zero2",
            "fsdp_activation_checkpointing": _checkpoints_in_fsdp(planned),
            "fsdp_offload_params": False,
            "fsdp_cpu_ram_efficient_loading": True,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        },
        "parallelism_config": {f"parallelism_config_{k}": v for k, v in parallelism.items()},
    }


def _checkpoints_in_fsdp(planned: Planned) -> bool:
    """The Trainer refuses both ways at once, and only its own can skip blocks."""
    return planned.runtime == "accelerate" and planned.is_sharded and planned.checkpoint == "block"


def deepspeed_launch(planned: Planned, file_name: str | None) -> Launch:
    file_name, stage = file_name or "deepspeed.json", _STAGES[planned.sharding]
    title = f"DeepSpeed {DEEPSPEED} with transformers {TRANSFORMERS}"
    zero: dict[str, object] = {"stage": stage, "overlap_comm": True, "contiguous_gradients": True}
    trained = sum(math.prod(t.shape) for t in tensors_of(planned.plan, "gradient").values())
    zero["reduce_bucket_size"] = min(BUCKET_SIZE, max(1, trained // 2))
    if stage == 3:
        zero |= {
            "sub_group_size": BUCKET_SIZE,
            "stage3_prefetch_bucket_size": BUCKET_SIZE,
            "stage3_max_live_parameters": BUCKET_SIZE,
            "stage3_max_reuse_distance": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    config = {
        "train_batch_size": planned.global_batch,
        "train_micro_batch_size_per_gpu": planned.micro_batch,
        "gradient_accumulation_steps": planned.passes,
        "gradient_clipping": "auto",
        **{name: {"enabled": planned.half == dtype} for dtype, name in _PRECISIONS.items()},
        "zero_optimization": zero,
    }
    arguments: dict[str, object] = {_PRECISIONS[planned.half]: True} if planned.half else {}
    script, notes = _script(planned, arguments | {"deepspeed": file_name})
    pastes = (script, Paste("Run", "sh", f"{planned.hosts.torchrun} {SCRIPT}"))
    text = json.dumps(config, indent=2) + "\n"
    return Launch("deepspeed", title, file_name, text, "application/json", pastes, notes)


def _script(planned: Planned, own: dict[str, object]) -> tuple[Paste, tuple[str, ...]]:
    """The arguments come first, since they decide how a sharded model is loaded."""
    capture, options = planned.capture, planned.plan.request.options
    every_n = None if _checkpoints_in_fsdp(planned) else _EVERY_N_LAYERS.get(planned.checkpoint)
    arguments: dict[str, object] = {
        "output_dir": "output",
        "per_device_train_batch_size": planned.micro_batch,
        "gradient_accumulation_steps": planned.passes,
        "activation_checkpointing": every_n is not None,
    }
    if every_n:
        checkpointing = {"every_n_layers": every_n, "use_reentrant": False}
        arguments["activation_checkpointing_kwargs"] = checkpointing
    notes = []
    if planned.optimizer in _OPTIMIZERS:
        arguments["optim"] = _OPTIMIZERS[planned.optimizer]
    else:
        notes.append(f"Give the Trainer the planned optimizer, {capture.optimizer!r}.")
    switches = {"tf32": options.tf32, "torch_compile": options.fused}
    switches["use_cpu"] = planned.plan.target == "cpu" and planned.runtime == "accelerate"
    arguments |= {name: True for name, is_on in switches.items() if is_on} | own
    model = loading(planned.plan, capture) or Loading(("torch", "transformers"), (), ())
    lines = [f"import {module}" for module in model.modules]
    lines += ["", f"args = {call('transformers.TrainingArguments', **arguments)}", *model.lines]
    parts = {"model": Code("model"), "args": Code("args"), "train_dataset": Code("dataset")}
    lines.append(f"trainer = {call('transformers.Trainer', **parts)}")
    autocasts = planned.runtime == "accelerate" and planned.is_mixed and not planned.is_sharded
    if autocasts and weight_dtype(planned.plan) not in HALVES:
        lines.append("torch.set_autocast_cache_enabled(False)  # It would hold every cast weight.")
    if autocasts and capture.lora and model.lines:
        lines.insert(1, "import peft.helpers")
        lines.append("# Otherwise each adapter keeps a copy of its input.")
        lines += ["with peft.helpers.disable_input_dtype_casting(model):", indented(_TRAIN)]
    else:
        lines.append(_TRAIN)
    yours = "dataset" if model.lines else "model and dataset"
    rows = f", in rows of at most {planned.seq:,} tokens" if planned.seq else ""
    paste = Paste(f"Put this in {SCRIPT}, after your {yours}{rows}", "python", "\n".join(lines))
    return paste, (*model.notes, *notes, *planned.notes)
