"""The workspace of a convolution on the CPU.

oneDNN copies each operand into a format with channels in blocks of one vector, computes, and
copies the result back. Where it has no such kernel it unfolds an image per thread, and for small
convolutions PyTorch unfolds the whole batch. Where the choice depends on the CPU, the most counts.
"""

import math

import torch

from meshplan.adapters.pytorch.program import OpCall, SsaValue
from meshplan.adapters.pytorch.settings import Cpu

_PLAIN_CHANNELS = (2, 3)
"""An image with this many channels is read as it is."""
_SMALL_INPUT = 20480
_FLOAT_BYTES = 4
_GEMM_COPIES_OF_WEIGHT = 4
_MOST_DEPTHWISE_TAPS = 9
_WIDEST_DIRECT_GRADIENT = 14
"""The gradient of a wider kernel, as of an image's patches, is taken by unfolding."""
_SCRATCH_BYTES_PER_THREAD = 14 * 1024
_STRIDED_SCRATCH_BYTES_PER_THREAD = 48 * 1024


def cpu_convolution_bytes(call: OpCall, cpu: Cpu) -> int:
    convolution = _Convolution(call, cpu)
    peaks = []
    if convolution.suits_onednn():
        peaks.append(convolution.blocked_peak())
        if convolution.is_unusual():
            peaks.append(convolution.gemm_peak())
    if not peaks or convolution.is_half:  # oneDNN takes halves only on some CPUs
        peaks.append(convolution.unfolded_peak())
    results = sum(value.size_bytes for value in call.outputs)
    return convolution.copied_bytes() + max(max(peaks) - results, 0)


class _Convolution:
    def __init__(self, call: OpCall, cpu: Cpu) -> None:
        self.call, self.cpu = call, cpu
        self.is_forward = call.kind == "convolution"
        self.source: SsaValue = call.get("input")
        self.weight: SsaValue = call.get("weight")
        self.result: SsaValue = call.outputs[0] if self.is_forward else call.get("grad_output")
        self.groups: int = call.get("groups")
        self.is_transposed: bool = call.get("transposed")
        self.is_strided = any(step > 1 for step in call.get("stride"))
        self.is_dilated = any(step > 1 for step in call.get("dilation"))
        self.is_half = self.source.dtype.itemsize < _FLOAT_BYTES
        self.is_volume = self.weight.rank == 5
        self.taps = math.prod(self.weight.shape[2:])
        self.is_channels_last = any(
            value.is_channels_last and not value.is_contiguous
            for value in (self.source, self.weight)
        )

    def copied_bytes(self) -> int:
        """The operands that are not in the memory format in which the kernel works."""
        if self.is_channels_last and self.is_volume:  # Some kernels work in either, some in one.
            return sum(value.size_bytes for value in self.call.inputs + self.call.outputs)
        return sum(
            value.size_bytes
            for value in self.call.inputs
            if value.rank > 2
            and not (value.is_channels_last if self.is_channels_last else value.is_contiguous)
        )

    def suits_onednn(self) -> bool:
        batch = self.source.shape[0]
        is_matmul = self.taps == 1 and not (self.is_strided or self.is_dilated) and batch < 16
        is_wide = self.weight.rank > 3 and min(self.weight.shape[-2:]) > 3
        elements = math.prod(self.source.shape[:4])  # PyTorch leaves a volume's last side out.
        is_large = self.groups > 1 or is_wide or batch > 1 or elements > _SMALL_INPUT
        is_float = self.source.dtype == torch.float32
        return self.is_half or (is_float and is_large and not (is_matmul and self.cpu.threads == 1))

    def is_unusual(self) -> bool:
        """Whether oneDNN may have no direct kernel for it."""
        if not self.is_forward and self.weight.shape[-1] > _WIDEST_DIRECT_GRADIENT:
            return True
        is_wide_by_group = self.groups > 1 and self.taps > _MOST_DEPTHWISE_TAPS
        return (
            self.is_dilated or self.is_transposed or is_wide_by_group or self._has_ragged_groups()
        )

    def unfolded_peak(self) -> int:
        is_plain = not (self.is_strided or self.is_dilated or self.is_transposed)
        is_matmul = is_plain and self.taps == 1 and not any(self.call.get("padding"))
        results = sum(value.size_bytes for value in self.call.outputs)
        columns = self.source.shape[0] * self._columns() * self.source.dtype.itemsize
        columns *= self.groups if self.is_volume else 1  # That kernel unfolds all groups at once.
        peak = results + (0 if is_matmul else columns) + self._bias_bytes()
        if self.groups > 1:  # Groups are computed one by one, and then joined.
            peak += results + self.source.size_bytes + self.result.size_bytes // self.groups
        if self.is_transposed:  # A plane of ones adds the bias, and the result is made twice.
            peak += self.result.size_bytes + self.result.size_bytes // self.result.shape[1]
            peak += self.source.size_bytes  # It may be copied too.
        if self.is_volume and not self.is_forward:  # The input's gradient is summed in columns.
            peak += is_matmul * columns
        return peak

    def gemm_peak(self) -> int:
        """Each thread unfolds one group of one image, and sums its own gradient of the weight."""
        threads = min(self.cpu.threads, self.source.shape[0] * self.groups)
        peak = threads * _FLOAT_BYTES * self._columns() + self._scratch(spreads=False)
        if self.is_channels_last:  # It transposes what it unfolds.
            unfolded = self._wide(self.result if self.is_transposed else self.source)
            peak += threads * unfolded // (self.source.shape[0] * self.groups)
        if self.is_forward:
            made = self._wide(self.result)
            return peak + made * (1 + self.is_transposed) + 2 * self._wide(self.weight)
        copies = _GEMM_COPIES_OF_WEIGHT * threads + 2
        return peak + self._wide(self.source) + copies * self._wide(self.weight)

    def _columns(self) -> int:
        """The elements of one group of one image, unfolded."""
        positions = self.source if self.is_transposed else self.result
        return math.prod(positions.shape[2:]) * self.weight.shape[1] * self.taps

    def _bias_bytes(self) -> int:
        return self.result.shape[1] * self.result.dtype.itemsize

    def _wide(self, value: SsaValue) -> int:
        """Halves are summed as floats."""
        return value.elements * _FLOAT_BYTES

    def blocked_peak(self) -> int:
        if self.is_forward:
            return self._data_peak(self.source, self.result, spreads=self.is_transposed)
        wants_source, wants_weight, wants_bias = self.call.get("output_mask")
        peak = held = 0
        if wants_source:
            peak = self._data_peak(self.result, self.source, spreads=not self.is_transposed)
            held = self.source.size_bytes
        if wants_weight or wants_bias:
            weight = self._blocked_weight(spreads=False)
            partial_sums = weight * self._copies_of_weight()
            if self.is_volume:  # Each thread may unfold one slice.
                depth = self.result.shape[2]
                partial_sums += self.cpu.threads * _FLOAT_BYTES * self._columns() // depth
            read = self._blocked if self.is_transposed else self._read
            operands = read(self.source) + self._blocked(self.result)
            working = operands + weight + partial_sums + self._scratch(spreads=False)
            # The result is copied out of its blocks, and once more to be channels-last.
            returning = weight + self.weight.size_bytes * (1 + self.is_channels_last)
            peak = max(peak, held + max(working, returning + self._scratch(spreads=False)))
        return peak

    def _copies_of_weight(self) -> int:
        """In which threads sum their shares of its gradient."""
        if self.is_volume:
            return 4 * self.cpu.threads + 1
        if self.is_channels_last and self.groups > 1:
            return self.cpu.threads
        return self.cpu.threads - (self.taps > 1)

    def _data_peak(self, read: SsaValue, made: SsaValue, spreads: bool) -> int:
        """With `spreads`, each element that is read goes to a patch of those that are made."""
        blocked = self._blocked(made) or made.size_bytes
        source = self._blocked(read) if spreads else self._read(read)
        working = source + self._blocked_weight(spreads) + blocked + self._scratch(spreads)
        if self.is_forward and self.is_transposed:  # the bias is added through a buffer
            working += blocked
        copies = 2 if (spreads and self.is_strided) or (self.is_volume and self.groups > 1) else 1
        return max(working, copies * self._blocked(made) + made.size_bytes)

    def _scratch(self, spreads: bool) -> int:
        per_thread = _SCRATCH_BYTES_PER_THREAD
        image = self.source.size_bytes // self.source.shape[0]
        if self.is_strided and spreads:
            is_long = self.is_transposed or self.weight.rank == 3
            images = 1 + (is_long or self.is_dilated) * max(self.call.get("stride"))
            if self.is_dilated:
                image = self._blocked(self.source) // self.source.shape[0] or image
            per_thread = _STRIDED_SCRATCH_BYTES_PER_THREAD + images * image
        elif self.is_strided and self.taps == 1:  # it gathers the pixels that it reads
            gathered = self._blocked(self.source) // self.source.shape[0] or image
            per_thread += gathered // math.prod(self.call.get("stride"))
        if self.is_half:  # It interleaves pairs of halves, with each group in blocks of its own.
            for value in (self.source, self.result):
                elements = self._padded_groups(value.shape[1]) * math.prod(value.shape[2:])
                per_thread += elements * self.source.dtype.itemsize
        return self.cpu.threads * per_thread

    def _has_ragged_groups(self) -> bool:
        channels = (self.weight.shape[0] // self.groups, self.weight.shape[1])
        is_ragged = any(count % self.cpu.vector_floats for count in channels)
        return self.groups > 1 and channels != (1, 1) and is_ragged

    def _read(self, value: SsaValue) -> int:
        is_plain = value.shape[1] in _PLAIN_CHANNELS and self.taps > 1 and self.groups == 1
        return 0 if is_plain and not self.is_half else self._blocked(value)

    def _blocked(self, value: SsaValue) -> int:
        if self.is_channels_last:
            return 0
        return self._wide(value) // value.shape[1] * self._padded(value.shape[1])

    def _blocked_weight(self, spreads: bool) -> int:
        first, second = self.weight.shape[:2]
        is_plain = self.groups > 1 or (second in _PLAIN_CHANNELS and self.taps > 1 and not spreads)
        if self.is_channels_last and self.groups == 1:  # blocks of up to three vectors
            first, second = first + 2 * self.cpu.vector_floats, self._padded(second)
        elif self.is_channels_last or self._has_ragged_groups():
            first, is_plain = self._padded_groups(first), False
        channels = self._padded(first) * (second if is_plain else self._padded(second))
        return channels * self.taps * _FLOAT_BYTES

    def _padded_groups(self, channels: int) -> int:
        return self.groups * self._padded(channels // self.groups)

    def _padded(self, channels: int) -> int:
        return channels + -channels % self.cpu.vector_floats
