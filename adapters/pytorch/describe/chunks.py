"""The variants of a chunked loss: what `chunked_loss.py` takes at each number of chunks."""

from typing import Any

from meshplan.adapters.ops.costs import chunked_loss_flops
from meshplan.adapters.pytorch.chunked_loss import Scaling
from meshplan.adapters.pytorch.describe.workspace import is_turned, panel_bytes
from meshplan.adapters.pytorch.program import OpCall
from meshplan.adapters.pytorch.settings import CaptureSettings

PIECES = tuple(2**power for power in range(9))
"""The same at every batch, so that a plan's choice serves a smaller one."""
_ROW_BYTES = 96
"""The labels, masks and factors of a row, also where the vocabulary is split."""
_SCALAR_BYTES = 256
_SMALL_KERNELS = 12


def chunk_variants(call: OpCall, settings: CaptureSettings) -> list[dict[str, Any]]:
    hidden, weight, bias = (call.get(name) for name in ("hidden", "weight", "bias"))
    (rows, width), classes = hidden.shape, weight.shape[1]
    of_hidden, of_weight, of_bias = wanted = call.get("wanted")
    wide, own = call.get("dtype").itemsize, hidden.dtype.itemsize
    is_narrow, scaling = own != wide, Scaling.of(call.get("steps"))
    is_capped = scaling.inner is not None
    row_bytes = classes * (wide + is_narrow * own + is_capped * wide)

    # The kernels that read and write all scores: the softmax, and then their gradient's.
    passes = 1 + (3 if is_capped else scaling.outer != 1) + (bias is not None)
    passes += any(wanted) * (2 + 1.5 * is_capped + 0.5 * of_bias)
    casts, products = is_narrow * (1 + any(wanted)), 1 + of_hidden + of_weight
    logit_bytes = 2 * wide * passes + (wide + own) * casts + own * products
    results = call.outputs[2:]
    moved_bytes = rows * classes * logit_bytes + hidden.size_bytes + products * weight.size_bytes
    moved_bytes += sum(value.size_bytes for value in results)
    rereads = [1] * (1 + of_hidden)
    if of_weight:  # its sum is read and written, and a narrow product passes through memory
        rereads += [len(call.inputs) + 2 + of_hidden] * (2 + is_narrow)

    # A rank's chunk has up to one row more than its share.
    fixed_bytes = row_bytes + _SCALAR_BYTES + (bias is not None) * 2 * wide * classes
    if is_narrow:
        fixed_bytes += 2 * wide * (width if call.get("by_class") or not of_weight else classes)

    def variant(pieces: int) -> dict[str, Any]:
        size = -(-rows // pieces)
        blocks = is_narrow * 2 * (of_weight * -(-2 * width // size) + of_hidden)
        is_packed = is_narrow and settings.target == "cpu"
        matmuls = [(size, width, classes, (is_turned(hidden), is_turned(weight)))]
        matmuls += [(size, classes, width, (False, weight.stride[0] != 1))] * of_hidden
        matmuls += [(classes, size, width, (True, True))] * of_weight
        packed_bytes = max(panel_bytes(*each, own, settings.cpu) for each in matmuls)
        return {
            "pieces": pieces,
            "kernels": _SMALL_KERNELS + int(passes) + casts + products + blocks,
            "flops": chunked_loss_flops(call),
            "moved_bytes": int(moved_bytes),
            "rereads": rereads,
            "workspace_bytes": (rows - 1) * row_bytes // pieces,
            "fixed_workspace_bytes": fixed_bytes + size * _ROW_BYTES + is_packed * packed_bytes,
            "exchanged_bytes": rows * wide,
        }

    return list(map(variant, PIECES))
