"""Reads a set-up back from a launch, with the meaning that its framework gives each setting.

`plainly` parses the text alone. Run as a script in a framework's own environment, this file has
that framework's parser read the launches in a folder, and prints what it found as JSON.
"""

import ast
import itertools
import json
import os
import shlex
import sys
from pathlib import Path
from unittest.mock import patch

SCHEDULES = {"GPipe": "gpipe", "1F1B": "1f1b", "Interleaved1F1B": "interleaved-1f1b"}
SCHEDULES["LoopedBFS"] = "looped-bfs"


def keywords(code, function):
    """The literal keywords of the one call of a function; any other is its source text."""
    calls = (node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call))
    (found,) = [call for call in calls if ast.unparse(call.func).endswith(function)]

    def value(node):
        try:
            return ast.literal_eval(node)
        except ValueError:
            return ast.unparse(node)

    return {each.arg: value(each.value) for each in found.keywords}


def plainly(runtime, text, pastes, layers):
    import yaml

    command = shlex.split(pastes[-1])
    if runtime == "torchtitan":
        parts = [keywords(text, name) for name in ("ParallelismConfig", "TrainingConfig")]
        checkpoint = keywords(text, "Trainer.Config")["activation_checkpoint"]
        return _titan(*parts, str(checkpoint), layers) | {"devices": _ranks(command)}
    if runtime == "megatron":
        flags = {}
        for name, *words in map(shlex.split, text.splitlines()):
            word = words[0] if words else True
            flags[name[2:].replace("-", "_")] = int(word) if str(word).isdigit() else word
        layout = flags.get("pipeline_model_parallel_layout")
        stages = flags.get("num_virtual_stages_per_pipeline_rank", 1)
        stages *= flags["pipeline_model_parallel_size"]
        blocks = (
            [s.count("t") for s in layout.split("|")] if layout else [layers // stages] * stages
        )
        return _megatron(flags, blocks, _ranks(command))
    arguments = keywords(pastes[0], "TrainingArguments")
    if runtime == "deepspeed":
        return _deepspeed(json.loads(text), arguments, _ranks(command), layers)
    return _accelerate(yaml.safe_load(text), arguments, layers)


def _ranks(command):
    nodes, each = (int(command[command.index(f) + 1]) for f in ("--nnodes", "--nproc-per-node"))
    return nodes * each


def _titan(parallelism, training, checkpoint, layers):
    names = {"tp": "tensor", "cp": "context", "ep": "expert", "pp": "pipeline"}
    found = {ours: parallelism[f"{name}_parallel_degree"] for ours, name in names.items()}
    replicas, shards = (
        parallelism[f"data_parallel_{way}_degree"] for way in ("replicate", "shard")
    )
    parts = parallelism.get("module_fqns_per_model_part")
    blocks = parts and [sum(name.startswith("layers.") for name in part) for part in parts]
    if parts:
        inner = [f"layers.{layer}" for layer in range(layers)]
        assert [name for p in parts for name in p] == ["tok_embeddings", *inner, "norm", "lm_head"]
        assert training["local_batch_size"] * replicas * shards == training["global_batch_size"]
    sharding = {"never": "zero2", "always": "fsdp"}[parallelism["fsdp_reshard_after_forward"]]
    is_whole = shards * found["cp"] == 1 and sharding == "zero2"
    return found | {
        "vpp": len(parts or [0]) // found["pp"],
        "etp": 1 if found["ep"] > 1 else found["tp"],
        "ranks": replicas * shards * found["tp"] * found["cp"] * found["pp"],
        "replicas": replicas,
        "micro_batch": parallelism["pipeline_parallel_microbatch_size"]
        if parts
        else training["local_batch_size"],
        "global_batch": training["global_batch_size"],
        "seq": training["seq_len"],
        "schedule": parts and SCHEDULES[parallelism["pipeline_parallel_schedule"]],
        "blocks": blocks,
        "checkpointed": [count * ("FullAC" in checkpoint) for count in blocks or [layers]],
        "is_selective": "SelectiveAC" in checkpoint,
        "sharding": "ddp" if is_whole else "hsdp" if replicas > 1 else sharding,
    }


def _megatron(flags, blocks, devices):
    names = {"tp": "tensor_model", "pp": "pipeline_model", "cp": "context", "ep": "expert_model"}
    names["etp"] = "expert_tensor"
    found = {ours: flags[f"{name}_parallel_size"] for ours, name in names.items()}
    granularity, vpp = flags.get("recompute_granularity"), len(blocks) // found["pp"]
    most = 0 if granularity != "full" else max(blocks)
    most = flags["recompute_num_layers"] if flags.get("recompute_method") == "block" else most
    sharding = "zero1" if flags.get("use_distributed_optimizer") else "ddp"
    if flags.get("use_megatron_fsdp"):
        strategy = flags["data_parallel_sharding_strategy"]
        sharding = {"optim_grads": "zero2", "optim_grads_params": "fsdp"}[strategy]
    assert sum(blocks) == flags["num_layers"]
    assert bool(flags.get("sequence_parallel")) == (found["tp"] > 1)
    return found | {
        "vpp": vpp,
        "devices": devices,
        "micro_batch": flags["micro_batch_size"],
        "global_batch": flags["global_batch_size"],
        "seq": flags["seq_length"],
        "schedule": None if found["pp"] == 1 else "interleaved-1f1b" if vpp > 1 else "1f1b",
        "blocks": blocks if found["pp"] > 1 else None,
        "checkpointed": [min(count, most) for count in blocks],
        "is_selective": granularity == "selective",
        "sharding": sharding,
    }


def _trainer(arguments, data_ranks, layers, is_wrapped=False):
    every = (arguments.get("activation_checkpointing_kwargs") or {}).get("every_n_layers", 1)
    assert not (is_wrapped and arguments["activation_checkpointing"])
    is_on = is_wrapped or arguments["activation_checkpointing"]
    rows = arguments["per_device_train_batch_size"]
    return {
        "micro_batch": rows,
        "global_batch": rows * arguments["gradient_accumulation_steps"] * data_ranks,
        "checkpointed": [len(range(0, layers, every)) * is_on],
    }


def _deepspeed(config, arguments, devices, layers):
    found, stage = _trainer(arguments, devices, layers), config["zero_optimization"]["stage"]
    assert config["train_micro_batch_size_per_gpu"] == found["micro_batch"]
    assert config["train_batch_size"] == found["global_batch"]
    assert config["gradient_accumulation_steps"] == arguments["gradient_accumulation_steps"]
    assert config["bf16"]["enabled"] == arguments.get("bf16", False)
    sharding = {1: "zero1", 2: "zero2", 3: "fsdp"}[stage]
    replicas = 1 if stage == 3 else devices
    return found | {"devices": devices, "sharding": sharding, "replicas": replicas}


def _accelerate(config, arguments, layers):
    devices, fsdp = config["num_processes"], config.get("fsdp_config") or {}
    sizes = {"dp_replicate": devices, "dp_shard": 1, "tp": 1, "cp": 1}
    sharding = "ddp"
    if config["distributed_type"] == "FSDP":
        sizes = {n: config["parallelism_config"][f"parallelism_config_{n}_size"] for n in sizes}
        sharding = "fsdp" if fsdp["fsdp_reshard_after_forward"] else "zero2"
        sharding = "hsdp" if sizes["dp_replicate"] > 1 else sharding
        assert arguments["accelerator_config"]["gradient_accumulation_kwargs"]["sync_each_batch"]
    data_ranks = sizes["dp_replicate"] * sizes["dp_shard"]
    is_wrapped = fsdp.get("fsdp_activation_checkpointing", False)
    return _trainer(arguments, data_ranks, layers, is_wrapped) | {
        **{name: sizes[name] for name in ("tp", "cp")},
        "devices": devices,
        "ranks": data_ranks * sizes["tp"] * sizes["cp"],
        "replicas": sizes["dp_replicate"],
        "sharding": sharding,
    }


def _by_torchtitan(path, pastes, layers):
    """Also builds the model, and lays its ranks out."""
    from dataclasses import asdict

    import torch
    from torch.distributed.pipelining.schedules import get_schedule_class
    from torchtitan.config import ConfigManager
    from torchtitan.distributed import ParallelDims

    command = shlex.split(pastes[-1])
    sys.path.insert(0, str(path.parent))
    config = ConfigManager().parse_args(command[command.index("torchtitan.train") + 1 :])
    get_schedule_class(config.parallelism.pipeline_parallel_schedule)
    ParallelDims.from_config(config.parallelism, _ranks(command))
    config.model_spec.model.update_from_config(config=config)
    with torch.device("meta"):
        model = _without_deepep(config.model_spec.model).build()
    parts = asdict(config.parallelism), asdict(config.training)
    found = _titan(*parts, type(config.activation_checkpoint).__qualname__, len(model.layers))
    return found | {"parameters": sum(parameter.numel() for parameter in model.parameters())}


def _without_deepep(model):
    """Its kernels need a GPU, and it has no parameters."""
    from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher

    for experts in (layer.moe.routed_experts for layer in model.layers if layer.moe):
        old = experts.token_dispatcher
        sizes = {"num_experts": old.num_experts, "top_k": old.top_k}
        experts.token_dispatcher = AllToAllTokenDispatcher.Config(**sizes)
    return model


def _by_megatron(path, pastes, layers):
    import typing

    import typing_extensions

    vars(typing).setdefault("override", typing_extensions.override)  # It is for Python 3.12.
    from megatron.core import parallel_state
    from megatron.core.transformer.transformer_block import get_num_layers_to_build
    from megatron.training import arguments
    from megatron.training.argument_utils import core_transformer_config_from_args

    command = shlex.split(pastes[-1])
    os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
    os.environ.update(word.split("=") for word in command[: command.index("xargs")])
    os.environ["WORLD_SIZE"] = str(_ranks(command))
    arguments.get_device_arch_version = lambda: 9  # It would ask a GPU.
    # Its fused rotary kernel is Transformer Engine's, which needs a GPU too.
    added = [*command[command.index("pretrain_gpt.py") + 1 :], "--no-rope-fusion"]
    sys.argv[1:] = [*shlex.split(path.read_text()), *added]
    with patch("torch.cuda.get_device_capability", lambda: (9, 0)):
        args = arguments.validate_args(arguments.parse_args())
    config = core_transformer_config_from_args(args)
    chunks = range(config.virtual_pipeline_model_parallel_size or 0) or [None]
    ranks = range(config.pipeline_model_parallel_size)
    blocks, depth = [], config.virtual_pipeline_model_parallel_size
    parallel_state.set_virtual_pipeline_model_parallel_world_size(depth)
    for chunk, rank in itertools.product(chunks, ranks):
        parallel_state.set_pipeline_model_parallel_rank(rank)
        blocks.append(get_num_layers_to_build(config, chunk, rank))
    return _megatron(vars(args), blocks, args.world_size)


def _training_arguments(code):
    """As transformers takes them. Their effects on a process that is no rank are left out."""
    import transformers

    arguments = keywords(code, "TrainingArguments")
    return transformers.TrainingArguments(**arguments | {"deepspeed": None, "use_cpu": True})


def _by_deepspeed(path, pastes, layers):
    from types import SimpleNamespace

    os.environ["DS_ACCELERATOR"] = "cpu"
    from deepspeed import comm
    from deepspeed.runtime.config import DeepSpeedConfig
    from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

    devices, given = _ranks(shlex.split(pastes[-1])), _training_arguments(pastes[0])
    matched = HfTrainerDeepSpeedConfig(str(path))
    matched.trainer_config_process(SimpleNamespace(**vars(given), world_size=devices))
    assert not matched.mismatches, matched.mismatches
    with patch.multiple(comm, get_rank=lambda: 0, get_world_size=lambda: devices):
        config = DeepSpeedConfig(matched.config)
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    read = {name: getattr(config, name) for name in names}
    read["zero_optimization"] = {"stage": int(config.zero_optimization_stage)}
    read["bf16"] = {"enabled": config.bfloat16_config.enabled}
    return _deepspeed(read, keywords(pastes[0], "TrainingArguments"), config.world_size, layers)


def _by_accelerate(path, pastes, layers):
    """Through the launcher's checks and the environment that it gives a rank, to the plugins."""
    from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
    from accelerate.commands import launch
    from accelerate.utils import launch as launching

    line = pastes[-1].replace('"$NODE_RANK"', "0").replace('"$MASTER_ADDR"', "127.0.0.1")
    parser, flags = launch.launch_command_parser(), line.partition("accelerate launch")[2]
    args, given, _ = launch._validate_launch_command(parser.parse_args(shlex.split(flags)))
    known = {action.dest for action in parser._actions}
    assert known >= {*given.fsdp_config, *given.parallelism_config}, "it ignores unknown keys"
    config = {"num_processes": args.num_processes, "distributed_type": given.distributed_type.value}
    if args.use_fsdp:
        with patch.object(launching, "is_port_in_use", lambda port: False):
            variables = launching.prepare_multi_gpu_env(args)
        with patch.dict(os.environ, variables):
            plugin, sizes = FullyShardedDataParallelPlugin(), ParallelismConfig()
        assert plugin.fsdp_version == 2
        config["fsdp_config"] = {f"fsdp_{name}": value for name, value in vars(plugin).items()}
        config["parallelism_config"] = {
            f"parallelism_config_{k}": v for k, v in vars(sizes).items()
        }
    _training_arguments(pastes[0])
    return _accelerate(config, keywords(pastes[0], "TrainingArguments"), layers)


def main(runtime, folder):
    os.chdir(folder)
    found = {}
    for name, (file, pastes, layers) in json.loads(Path("launches.json").read_text()).items():
        try:
            found[name] = globals()[f"_by_{runtime}"](Path(file).resolve(), pastes, layers)
        except (Exception, SystemExit):
            import traceback

            found[name] = traceback.format_exc()
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
