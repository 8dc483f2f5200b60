import pytest

from meshplan import InputError
from meshplan.simulator.cost.network import link_of
from meshplan.simulator.cost.presets import preset_devices, preset_for, presets
from meshplan.simulator.pipeline.placement import transfer_s

SPELLINGS = {
    "h100:8": ["8xH100", "H100x8", "8 x H100 SXM5", "8 H100s", "8*h100", "H100-80GB:8"],
    "h100:4x8": ["32xH100", "4x8xH100", "H100 x 4x8"],
    "h100": ["H100-80GB", "NVIDIA H100 80GB HBM3"],
    "rtx-4090": ["RTX 4090", "rtx4090", "4090", "NVIDIA GeForce RTX 4090", "rtx_4090 24G"],
    "rtx-4090:2": ["2x4090", "4090x2", "2 RTX 4090s"],
    "mi300x:8": ["8xMI300X", "MI300Xx8", "AMD Instinct MI300X x 8"],
    "a100-40gb:4": ["4xA100-40GB", "NVIDIA A100-SXM4-40GB:4"],
    "a100-pcie-80gb": ["NVIDIA A100 80GB PCIe", "a100-pcie"],
    "l40s": ["L40S", "NVIDIA L40S"],
    "gb200:72": ["GB200 NVL72", "72xGB200", "gb200-nvl72:72"],
    "gb200:2x72": ["144xGB200"],
}


@pytest.mark.parametrize(("name", "texts"), SPELLINGS.items())
def test_devices_as_people_write_them(name, texts):
    assert [preset_devices(text).name for text in texts] == [name] * len(texts)


@pytest.mark.parametrize("name", presets())
def test_a_preset_is_found_by_its_own_name(name):
    assert preset_devices(name).name == name


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("L40", "Did you mean 'l40s'"),
        ("RTX 4090 48GB", "no preset of the rtx-4090 with 48 GB"),
        ("RTX 4090 Laptop GPU", "no device preset '4090-laptop'"),
        ("128xGB200", "as in gb200:2x64"),
        ("0x8xH100", "between 1 and"),
        ("8x" * 10_000, "names no devices"),
    ],
    ids=range(6),
)
def test_a_near_miss_is_not_taken_for_another_device(text, words):
    with pytest.raises(InputError, match=words):
        preset_devices(text)


@pytest.mark.parametrize(
    ("driver_name", "memory_gib", "name", "is_exact"),
    [
        ("NVIDIA H100 80GB HBM3", 79, "h100", True),
        ("NVIDIA H100 PCIe", 79, "h100-pcie", True),
        ("NVIDIA H100 NVL", 93, "h100-nvl", True),
        ("NVIDIA A100-SXM4-40GB", 39, "a100-40gb", True),
        ("NVIDIA A100-PCIE-40GB", 39, "a100-pcie-40gb", True),
        ("NVIDIA GH200 480GB", 95, "gh200", True),
        ("NVIDIA GB200", 184, "gb200", True),
        ("NVIDIA A10G", 22, "a10g", True),
        ("Tesla T4", 15, "t4", True),
        ("NVIDIA GeForce RTX 3090 Ti", 24, "rtx-3090", False),
        ("Tesla V100-SXM2-32GB", 32, "a100", False),
    ],
)
def test_a_drivers_name_and_memory_pick_the_preset(driver_name, memory_gib, name, is_exact):
    assert preset_for(driver_name, memory_gib << 30) == (name, is_exact)


def test_without_a_switch_an_axis_has_a_link_to_each_other_member():
    devices = preset_devices("mi300x:8")
    axes = [((4, 2), 1), ((2, 4), 0), ((4, 2), 0), ((8,), 0)]
    rates = [link_of(devices, *axis).bandwidth_bytes_per_s for axis in axes]
    assert rates == [48e9, 48e9, 3 * 48e9, 315e9]
    assert transfer_s(devices, 2, 0, 1, 48 * 10**9) == pytest.approx(1, rel=1e-3)


def test_a_bridge_serves_only_its_pair():
    devices = preset_devices("h100-nvl:4")
    axes = [((2, 2), 1), ((2, 2), 0), ((4,), 0)]
    assert [link_of(devices, *axis).bandwidth_bytes_per_s for axis in axes] == [220e9, 22e9, 22e9]
    assert transfer_s(devices, 4, 0, 1, 10**9) < transfer_s(devices, 4, 1, 2, 10**9) / 9
