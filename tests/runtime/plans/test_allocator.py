"""What the runtime does about CUDA's allocator, with stand-ins for the calls that need a GPU."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from meshplan.adapters.pytorch import internals
from meshplan.runtime.distributed.collectives import streams
from meshplan.runtime.plans import allocator
from meshplan.runtime.plans.solved import devices_in_use
from meshplan.simulator.cost.presets import preset_devices

GIB = 2**30


@pytest.fixture
def told(monkeypatch):
    """The settings that the allocator is given."""
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(internals, "allocator_settings", str)
    monkeypatch.setattr(internals, "set_allocator_settings", (settings := []).append)
    allocator._expand_segments.cache_clear()
    yield settings
    allocator._expand_segments.cache_clear()


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ("", ["expandable_segments:True"]),
        ("roundup_power2_divisions:4", ["roundup_power2_divisions:4,expandable_segments:True"]),
        ("expandable_segments: True", []),
    ],
)
def test_segments_expand_and_the_users_other_settings_stay(told, monkeypatch, own, expected):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", own)
    for target in ("cpu", "cuda", "cuda"):
        allocator.prevent_fragmentation(target)
    assert told == expected


@pytest.mark.parametrize("own", ["expandable_segments:False", "max_split_size_mb:128"])
def test_a_users_own_choice_stands_with_a_warning(told, monkeypatch, own):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", own)
    with pytest.warns(UserWarning, match=own):
        allocator.prevent_fragmentation("cuda")
    assert not told


@pytest.mark.parametrize(
    ("others_gib", "fraction", "expected_gib"), [(0, 1, 80), (30, 1, 50), (0, 0.25, 20.75)]
)
def test_other_processes_and_a_cap_lower_the_default_budget(
    monkeypatch, others_gib, fraction, expected_gib
):
    free_bytes = int((80 - 0.6 - 5 - others_gib) * GIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5 * GIB)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: fraction)
    devices = preset_devices("h100").model_copy(update={"memory_bytes": 80 * GIB})
    assert allocator.within_reach(devices, torch.device("cuda")).memory_bytes == expected_gib * GIB


def test_the_last_hop_is_staged_in_the_computing_streams_memory(monkeypatch):
    computing, side, made_on = Mock(), Mock(), []
    current = [computing]

    @contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    class Noted(torch.Tensor):
        def new_empty(self, shape):
            made_on.append(current[-1])
            return torch.empty(shape)

    class TwoHops:
        def blank(self, source):
            return torch.empty(4).as_subclass(Noted)

        def fill(self, target, source):
            for filled in (self.blank(source), target):
                streams.staging_for(filled, 2, 2)
            return target

    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: side)
    monkeypatch.setattr(torch.cuda, "stream", on)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current[-1])
    streams._CudaStream(torch.device("cuda")).start(TwoHops(), torch.empty(4))()
    assert made_on == [side, computing]
    computing.wait_event.assert_called_once()


@pytest.mark.filterwarnings("error")
def test_the_gpu_in_use_gets_its_own_preset_and_memory(monkeypatch):
    gpu = SimpleNamespace(name="NVIDIA H100 PCIe", total_memory=79 << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    devices = devices_in_use(torch.device("cuda", 0), "cuda", "2")
    assert (devices.name, devices.memory_bytes) == ("h100-pcie:2", 79 << 30)
    gpu.name = "NVIDIA H200 NVL"
    with pytest.warns(UserWarning, match="times are those of the h200"):
        devices_in_use(torch.device("cuda", 0), "cuda")
