"""The launch of meshplan's own runtime: a script with `apply` and the loop that the plan is for."""

from pathlib import PurePath

from meshplan.adapters.exports.launch import Code, Hosts, Launch, Paste, call, indented, shell_path
from meshplan.adapters.exports.loading import Loading, loading
from meshplan.adapters.exports.planned import HALVES, passes_of, tensors_of
from meshplan.adapters.exports.shape import is_causal_lm
from meshplan.schemas.graph import Capture
from meshplan.schemas.plan import Plan
from meshplan.schemas.runtime import OWN_RUNTIME

FILE_NAME = "train_planned.py"
_OWN_DEVICE = 'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))'
TRIAL_STEPS = 3

_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW(trained, lr=1e-4)",
    "adamw-fused": "torch.optim.AdamW(trained, lr=1e-4, fused=True)",
    "adamw-foreach": "torch.optim.AdamW(trained, lr=1e-4, foreach=True)",
    "adamw-8bit": "bitsandbytes.optim.AdamW8bit(trained, lr=1e-4)",
    "sgd": "torch.optim.SGD(trained, lr=1e-3)",
    "sgd-momentum": "torch.optim.SGD(trained, lr=1e-3, momentum=0.9)",
    "adafactor": "torch.optim.Adafactor(trained)",
}


def launch(plan: Plan, file_name: str | None, plan_file: str) -> Launch:
    """A model from an `hf:` source gets a whole script. Any other is given to its function."""
    file_name, capture = file_name or FILE_NAME, plan.capture or Capture()
    hosts, has_ranks = Hosts.of(plan.request.devices), bool(plan.request.mesh)
    model = loading(plan, capture) or Loading(("torch",), (), ())
    trains = capture.mode == "train"
    is_learnt = bool(capture.updates) and capture.optimizer not in _OPTIMIZERS
    optimizer = None if is_learnt else _OPTIMIZERS.get(capture.optimizer)
    function, parameters = "train" if trains else "run", ["model", "batches"]
    parameters += ["make_optimizer"] * (trains and not optimizer) + ["loss_fn"] * capture.loss_fn
    modules = {*model.modules, "meshplan", *["bitsandbytes"] * ("8bit" in (optimizer or ""))}
    imports = [f"import {module}" for module in sorted(modules)]
    if has_ranks:
        imports = ["import os", "", *imports]
        imports.append("from torch.distributed.device_mesh import init_device_mesh")
    body = [f'"""{_contract(plan, capture)}"""', *_applying(plan, capture, plan_file)]
    body += _training(plan, capture, optimizer) if trains else _inference(plan, capture)
    parts = [
        '"""Runs a model under its meshplan plan."""\n\n' + "\n".join(imports),
        f"def {function}({', '.join(parameters)}):\n" + indented("\n".join(body)),
    ]
    runner = hosts.torchrun if has_ranks else "python"
    notes = [*model.notes, *hosts.notes]
    if "make_optimizer" in parameters:
        notes.append(f"make_optimizer(parameters) makes the optimizer: {capture.optimizer!r}.")
    if model.lines and len(parameters) == 2:
        parts.append(
            'if __name__ == "__main__":\n' + indented(_trial(plan, capture, model, function))
        )
        notes.insert(0, f"It takes {TRIAL_STEPS} steps on random inputs. Put yours in `batches`.")
        pastes = [Paste("Run", "sh", f"{runner} {shell_path(file_name)}")]
    else:
        path = PurePath(file_name)
        is_module = path.stem.isidentifier() and path.suffix == ".py" and len(path.parts) == 1
        found = f"{function} = runpy.run_path({file_name!r})[{function!r}]"
        lines = [f"from {path.stem} import {function}"] if is_module else ["import runpy", found]
        lines += ["", f"{function}({', '.join(parameters)})"]
        pastes = [
            Paste("Put this in train.py, after your model and batches", "python", "\n".join(lines)),
            Paste("Run", "sh", f"{runner} train.py"),
        ]
    text = "\n\n\n".join(parts) + "\n"
    title = "meshplan's own runtime"
    return Launch(OWN_RUNTIME, title, file_name, text, "text/x-python", (*pastes,), (*notes,))


def _rows(plan: Plan) -> int:
    """Of one call over all ranks. A pipeline takes a whole step's."""
    shapes = (tensor.shape for tensor in tensors_of(plan, "input").values() if tensor.shape)
    return next(shapes, (1,))[0] * (passes_of(plan) if plan.pipeline else 1)


def _calls(plan: Plan) -> int:
    """Of the model, in one optimizer step."""
    return 1 if plan.pipeline else passes_of(plan)


def _contract(plan: Plan, capture: Capture) -> str:
    rows, request = _rows(plan), plan.request
    text = f"A batch is a dict or a tuple of tensors, with {rows:,} rows"
    if request.mesh and request.options.inputs == "local":
        text += " over all ranks, of which each passes its own"
    elif request.mesh:
        text += ", the same on every rank"
    return f"{text}."


def _applying(plan: Plan, capture: Capture, plan_file: str) -> list[str]:
    request, target = plan.request, plan.target
    lines, options = [], dict[str, object]()
    if request.mesh:
        if target == "cuda":
            lines.append(_OWN_DEVICE)
        lines.append(f"mesh = init_device_mesh({target!r}, {request.mesh!r})")
        options["mesh"] = Code("mesh")
    elif not capture.quantize:  # A quantized model is loaded onto its device.
        lines.append(f"model.to({target!r})")
    if request.options.tf32:
        lines.append('torch.set_float32_matmul_precision("high")')
    if capture.loss_fn:
        options["loss_fn"] = Code("loss_fn")
    if request.options.fused:
        options["compile"] = True
    return [
        *lines,
        "model.train()" if capture.mode == "train" else "model.eval()",
        f"plan = meshplan.Plan.load({plan_file!r})",
        f"model = {call('meshplan.apply', Code('model'), Code('plan'), **options)}",
    ]


def _forward(plan: Plan, capture: Capture) -> list[str]:
    """Leaves a batch's result in `output`."""
    lines = [
        "if isinstance(batch, (tuple, list)):",
        f"    output = model(*[value.to({plan.target!r}) for value in batch])",
        "else:",
        f"    output = model(**{{name: batch[name].to({plan.target!r}) for name in batch}})",
    ]
    if capture.autocast in HALVES:
        opening = f"with torch.autocast({plan.target!r}, torch.{capture.autocast}):"
        return [opening, *map(indented, lines)]
    return lines


def _training(plan: Plan, capture: Capture, optimizer: str | None) -> list[str]:
    calls, in_flight = _calls(plan), 1 if plan.pipeline else plan.request.options.in_flight
    loop = [*_forward(plan, capture), 'loss = getattr(output, "loss", output)']
    share, step = "loss" if calls == 1 else f"loss / {calls}", ["optimizer.step()"]
    scales = (capture.precision or "").startswith("fp16") or capture.autocast == "float16"
    if in_flight > 1:
        loop += [f"losses.append({share})", f"if len(losses) < {in_flight}:", indented("continue")]
        share = "sum(losses)"
    if scales:  # Small gradients would vanish in float16.
        share, step = f"scaler.scale({share})", ["scaler.step(optimizer)", "scaler.update()"]
    loop.append(f"({share}).backward()" if share.startswith("loss /") else f"{share}.backward()")
    loop += ["losses.clear()"] * (in_flight > 1)
    step.append("optimizer.zero_grad()")
    shown = f'print(f"step {{number{f" // {calls}" * (calls > 1)}}}: loss {{loss.item():.4f}}")'
    step += ['if os.environ["RANK"] == "0":', indented(shown)] if plan.request.mesh else [shown]
    loop += step if calls == 1 else [f"if number % {calls} == 0:", *map(indented, step)]
    return [
        "trained = [parameter for parameter in model.parameters() if parameter.requires_grad]",
        f"optimizer = {optimizer or 'make_optimizer(trained)'}",
        *[f"scaler = torch.amp.GradScaler({plan.target!r})"] * scales,
        *["losses = []"] * (in_flight > 1),
        "for number, batch in enumerate(batches, 1):",
        *map(indented, loop),
        "return model",
    ]


def _inference(plan: Plan, capture: Capture) -> list[str]:
    loop = ["with torch.no_grad():", *map(indented, _forward(plan, capture))]
    loop.append("outputs.append(output)")
    return ["outputs = []", "for batch in batches:", *map(indented, loop), "return outputs"]


def _trial(plan: Plan, capture: Capture, model: Loading, function: str) -> str:
    """Builds the model, and gives it batches of the planned shapes."""
    request, rows, classes = plan.request, _rows(plan), capture.config.get("vocab_size")
    is_local = bool(request.mesh) and request.options.inputs == "local"
    fields = []
    for name, tensor in tensors_of(plan, "input").items():
        shape = (max(1, rows // request.devices.count) if is_local else rows, *tensor.shape[1:])
        if name == "input_ids" and isinstance(classes, int):
            fields.append(f"{name!r}: torch.randint({classes}, {shape!r})")
        elif not (name == "labels" and is_causal_lm(capture)):
            maker = "zeros" if "int" in tensor.dtype else "rand"
            fields.append(f"{name!r}: torch.{maker}({shape!r}, dtype=torch.{tensor.dtype})")
    count = TRIAL_STEPS * _calls(plan)
    # A quantized model is loaded onto the current device.
    loads_on_device = bool(capture.quantize and request.mesh) and plan.target == "cuda"
    lines = [*[_OWN_DEVICE] * loads_on_device, "torch.manual_seed(0)", *model.lines]
    lines.append(f"batches = [{{{', '.join(fields)}}} for _ in range({count})]")
    if is_causal_lm(capture) and capture.mode == "train":
        lines.append("batches = [batch | {'labels': batch['input_ids']} for batch in batches]")
    lines.append(f"{function}(model, batches)")
    return "\n".join(lines + ["torch.distributed.destroy_process_group()"] * bool(request.mesh))
