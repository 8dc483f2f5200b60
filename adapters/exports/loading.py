"""The lines that build an `hf:` source's model as it was captured, with its LoRA and packing."""

from pathlib import PurePath
from typing import NamedTuple

from meshplan.adapters.exports.launch import Code, call
from meshplan.adapters.exports.planned import weight_dtype
from meshplan.adapters.exports.shape import architecture_of, is_causal_lm
from meshplan.schemas.graph import Capture
from meshplan.schemas.plan import Plan

_TASKS = {
    "ForConditionalGeneration": "SEQ_2_SEQ_LM",
    "ForSequenceClassification": "SEQ_CLS",
    "ForTokenClassification": "TOKEN_CLS",
    "ForQuestionAnswering": "QUESTION_ANS",
}


class Loading(NamedTuple):
    """`lines` leave the model in `model`."""

    modules: tuple[str, ...]
    lines: tuple[str, ...]
    notes: tuple[str, ...]


def hub_name(capture: Capture) -> str | None:
    """The name or path of a model that was captured from it, and not built by the user's code."""
    scheme, _, name = (capture.source or "").partition(":")
    is_ours = capture.loss_only or (capture.mode == "infer" and not capture.lora)
    if not (scheme == "hf" and is_ours and architecture_of(capture)):
        return None
    return name


def loading(plan: Plan, capture: Capture) -> Loading | None:
    if (name := hub_name(capture)) is None:
        return None
    dtype, architecture = Code(f"torch.{weight_dtype(plan)}"), architecture_of(capture)
    kind = "transformers." + ("AutoModelForCausalLM" if is_causal_lm(capture) else architecture)
    is_bare, notes = name.endswith(".json"), []
    options: dict[str, object] = {"dtype": dtype}
    if capture.quantize and not capture.config.get("quantization_config"):
        options["quantization_config"] = _bits_and_bytes(capture.quantize, dtype)
    if is_bare and capture.quantize:
        name = str(PurePath(name).parent)
        notes.append("Only stored weights can be quantized: give from_pretrained their name.")
    if is_bare and not capture.quantize:
        builder = "from_config" if is_causal_lm(capture) else "_from_config"
        lines = [
            f"config = {call('transformers.AutoConfig.from_pretrained', name)}",
            f"model = {call(f'{kind}.{builder}', Code('config'), **options)}",
        ]
        notes.append("A config.json has no weights, so the model starts from random ones.")
    else:
        lines = [f"model = {call(f'{kind}.from_pretrained', name, **options)}"]
    if capture.lora:
        lines += _adapting(capture, capture.lora, architecture)
    modules = ("peft",) * bool(capture.lora) + ("torch", "transformers")
    return Loading(modules, tuple(lines), tuple(notes))


def _bits_and_bytes(scheme: str, dtype: Code) -> Code:
    if scheme == "int8":
        return call("transformers.BitsAndBytesConfig", load_in_8bit=True)
    return call(
        "transformers.BitsAndBytesConfig",
        load_in_4bit=True,
        bnb_4bit_quant_type=scheme,
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def _adapting(capture: Capture, rank: int, architecture: str) -> list[str]:
    tasks = (task for ending, task in _TASKS.items() if architecture.endswith(ending))
    lora = call(
        "peft.LoraConfig",
        r=rank,
        lora_alpha=2 * rank,
        lora_dropout=0.0,
        target_modules="all-linear",
        task_type="CAUSAL_LM" if is_causal_lm(capture) else next(tasks, None),
    )
    narrow = {"autocast_adapter_dtype": False} if capture.precision == "bf16" else {}
    adapted = call("peft.get_peft_model", Code("model"), Code("lora"), **narrow)
    lines = [f"lora = {lora}", f"model = {adapted}"]
    if capture.precision == "bf16" and capture.quantize:  # On packed layers they start in float32.
        lines += [
            "for parameter in model.parameters():",
            "    if parameter.requires_grad:",
            "        parameter.data = parameter.data.bfloat16()",
        ]
    return lines
