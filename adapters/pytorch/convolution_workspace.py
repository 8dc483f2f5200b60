"""The workspace of a convolution on the CPU.

oneDNN copies each operand into a format with channels in blocks of one vector, computes, and
copies the result back. Small or unusual convolutions unfold their input instead.
"""

import math

import torch

from meshplan.adapters.pytorch.program import Call, Value
from meshplan.adapters.pytorch.settings import Cpu

_PLAIN_CHANNELS = (2, 3)
"""An image with this many channels is read as it is."""
_SMALL_INPUT = 20480
_SCRATCH_BYTES_PER_THREAD = 14 * 1024
_STRIDED_SCRATCH_BYTES_PER_THREAD = 48 * 1024


def cpu_convolution_bytes(call: Call, cpu: Cpu) -> int:
    convolution = _Convolution(call, cpu)
    peak = convolution.blocked_peak() if convolution.uses_onednn() else convolution.unfolded_peak()
    results = sum(value.size_bytes for value in call.outputs)
    return convolution.copied_bytes() + max(peak - results, 0)


class _Convolution:
    def __init__(self, call: Call, cpu: Cpu) -> None:
        self.call, self.cpu = call, cpu
        self.is_forward = call.kind == "convolution"
        self.source: Value = call.get("input")
        self.weight: Value = call.get("weight")
        self.result: Value = call.outputs[0] if self.is_forward else call.get("grad_output")
        self.groups: int = call.get("groups")
        self.is_transposed: bool = call.get("transposed")
        self.is_strided = any(step > 1 for step in call.get("stride"))
        self.taps = math.prod(self.weight.shape[2:])
        self.is_channels_last = any(
            value.is_channels_last and not value.is_contiguous
            for value in (self.source, self.weight)
        )

    def copied_bytes(self) -> int:
        """The operands that are not in the memory format in which the kernel works."""
        return sum(
            value.size_bytes
            for value in self.call.inputs
            if value.rank > 2
            and not (value.is_channels_last if self.is_channels_last else value.is_contiguous)
        )

    def uses_onednn(self) -> bool:
        batch = self.source.shape[0]
        is_dilated = any(step > 1 for step in self.call.get("dilation"))
        is_matmul = self.taps == 1 and not (self.is_strided or is_dilated) and batch < 16
        is_wide = self.weight.rank > 3 and min(self.weight.shape[-2:]) > 3
        is_large = self.groups > 1 or is_wide or batch > 1 or self.source.elements > _SMALL_INPUT
        is_float = self.source.dtype == torch.float32
        return is_float and is_large and not (is_matmul and self.cpu.threads == 1)

    def unfolded_peak(self) -> int:
        positions = self.source if self.is_transposed else self.result
        columns = positions.size_bytes // positions.shape[1] * self.weight.shape[1] * self.taps
        is_matmul = self.taps == 1 and not self.is_strided and not any(self.call.get("padding"))
        results = sum(value.size_bytes for value in self.call.outputs)
        # Groups are computed one by one, and then joined.
        by_group = results + self.source.size_bytes if self.groups > 1 else 0
        return results + by_group + (0 if is_matmul else columns)

    def blocked_peak(self) -> int:
        if self.is_forward:
            return self._data_peak(self.source, self.result, spreads=self.is_transposed)
        wants_source, wants_weight, wants_bias = self.call.get("output_mask")
        peak = held = 0
        if wants_source:
            peak = self._data_peak(self.result, self.source, spreads=not self.is_transposed)
            held = self.source.size_bytes
        if wants_weight or wants_bias:
            weight = self._blocked_weight()
            partial_sums = weight * self._copies_of_weight()
            operands = self._read(self.source) + self._blocked(self.result)
            working = operands + weight + partial_sums + self._scratch(spreads=False)
            # The result is copied out of its blocks, and once more to be channels-last.
            returning = weight + self.weight.size_bytes * (1 + self.is_channels_last)
            peak = max(peak, held + max(working, returning + self._scratch(spreads=False)))
        return peak

    def _copies_of_weight(self) -> int:
        """In which threads sum their shares of its gradient."""
        if self.weight.rank == 5:
            return 4 * self.cpu.threads + 1
        if self.is_channels_last and self.groups > 1:
            return 32 * self.cpu.threads if self.weight.shape[1] == 1 else self.cpu.threads
        return self.cpu.threads - (self.taps > 1)

    def _data_peak(self, read: Value, made: Value, spreads: bool) -> int:
        """With `spreads`, each element that is read goes to a patch of those that are made."""
        blocked = self._blocked(made) or made.size_bytes
        source = self._blocked(read) if spreads else self._read(read)
        working = source + self._blocked_weight() + blocked + self._scratch(spreads)
        if self.is_forward and self.is_transposed:  # the bias is added through a buffer
            working += blocked
        copies = 2 if spreads and self.is_strided else 1
        return max(working, copies * self._blocked(made) + made.size_bytes)

    def _scratch(self, spreads: bool) -> int:
        per_thread = _SCRATCH_BYTES_PER_THREAD
        image = self.source.size_bytes // self.source.shape[0]
        if self.is_strided and spreads:
            per_thread = _STRIDED_SCRATCH_BYTES_PER_THREAD + image
        elif self.is_strided and self.taps == 1:  # it gathers the pixels that it reads
            per_thread += image // math.prod(self.call.get("stride"))
        elif (
            self._has_ragged_groups() and not self.is_channels_last
        ):  # unfolded, an image per thread
            per_thread += image // self.groups * self.taps
        return self.cpu.threads * per_thread

    def _has_ragged_groups(self) -> bool:
        channels = (self.weight.shape[0] // self.groups, self.weight.shape[1])
        is_ragged = any(count % self.cpu.vector_floats for count in channels)
        return self.groups > 1 and channels != (1, 1) and is_ragged

    def _read(self, value: Value) -> int:
        return 0 if value.shape[1] in _PLAIN_CHANNELS and self.taps > 1 else self._blocked(value)

    def _blocked(self, value: Value) -> int:
        channels = value.shape[1]
        return 0 if self.is_channels_last else value.size_bytes // channels * self._padded(channels)

    def _blocked_weight(self) -> int:
        first, second = self.weight.shape[:2]
        is_plain = self.groups > 1 or (second in _PLAIN_CHANNELS and self.taps > 1)
        if self.is_channels_last and self.groups == 1:  # blocks of up to three vectors
            first, second = first + 2 * self.cpu.vector_floats, self._padded(second)
        channels = self._padded(first) * (second if is_plain else self._padded(second))
        return channels * self.taps * self.weight.dtype.itemsize

    def _padded(self, channels: int) -> int:
        return channels + -channels % self.cpu.vector_floats
