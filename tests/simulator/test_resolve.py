import pytest

from meshplan import InputError
from meshplan.schemas.request import Options
from meshplan.simulator.cost.presets import preset_devices, presets
from meshplan.simulator.resolve import resolve_request
from tests.schemas.examples import DEVICES_FILE

HASH = "0" * 64


@pytest.mark.parametrize(
    ("memory", "budget_bytes"),
    [
        ("8GB", 8 * 10**9),
        ("8 GiB", 8 * 2**30),
        ("8g", 8 * 10**9),
        ("8e9", 8 * 10**9),
        ("8589934592", 8 * 2**30),
        ("8B", 8),
    ],
)
def test_decimal_and_binary_units_are_kept_apart(memory, budget_bytes):
    assert resolve_request(HASH, "h100", memory).memory_budget_bytes == budget_bytes


@pytest.mark.parametrize("memory", ["8", 8, 8.0])
def test_a_budget_of_8_bytes_gets_a_hint(memory):
    with pytest.raises(InputError, match=r"is 8 bytes\. Add a unit: 8(\.0)?GiB"):
        resolve_request(HASH, "h100", memory)


def test_equal_requests_resolve_equal():
    short = resolve_request(HASH, "H100:32", options=Options(recipe="FSDP"))
    memory_bytes = preset_devices("h100").memory_bytes
    options = Options(recipe="fsdp/none", mesh=(4, 1, 8))
    assert short == resolve_request(HASH, "h100:4x8", memory_bytes, 60, options)
    assert short.options.mesh == (4, 8)


@pytest.mark.parametrize(
    ("text", "mesh"),
    [("h100", ()), ("h100:8", (8,)), ("h100:4x1", (4,)), ("h100:1x72", (72,)), ("cpu:12", (12,))],
)
def test_the_mesh_has_one_axis_per_level(text, mesh):
    request = resolve_request(HASH, text)
    assert (request.mesh, request.devices.name) == (mesh, text)


@pytest.mark.parametrize("name", presets())
def test_hosts_are_the_outer_and_slower_level(name):
    hosts, devices = preset_devices(f"{name}:3x2").levels
    assert (hosts.size, devices.size) == (3, 2)
    assert hosts.bandwidth_bytes_per_s <= devices.bandwidth_bytes_per_s


@pytest.mark.parametrize("name", presets())
def test_every_figure_of_a_preset_has_a_source(name):
    preset = presets()[name]
    assert preset.sources.keys() == {
        *preset.device.model_fields_set,
        "within_host",
        "between_hosts",
    }
    rates, peaks = preset.device.flops_per_s, preset.device.peak_flops_per_s
    assert all(rates[dtype] < peak for dtype, peak in peaks.items())


def test_a100_is_the_larger_one():
    named = preset_devices("a100-80gb:8").model_copy(update={"name": "a100:8"})
    assert preset_devices("a100:8") == named


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"devices": "h10:8"}, "Did you mean 'h100'"),
        ({"devices": "h100:0"}, "between 1 and"),
        ({"devices": "h100:12"}, "do not fill hosts of 8"),
        ({"devices": str(DEVICES_FILE)}, "names no devices"),
        ({"options": Options(mesh=(2, 3))}, "6 places for 8 devices"),
        ({"options": Options(recipe="fsdp/blok")}, "Did you mean 'block'"),
        ({"options": Options(recipe="zero3")}, "unknown part 'zero3'"),
        ({"time_limit_s": 0}, "time_limit_s"),
        ({"time_limit_s": float("inf")}, "finite"),
    ],
)
def test_a_bad_request_is_explained(arguments, words):
    with pytest.raises(InputError, match=words):
        resolve_request(HASH, **{"devices": "h100:8"} | arguments)


def test_degrees_give_the_mesh_and_equal_degrees_one_request() -> None:
    def resolved(degrees: str, **options: object) -> object:
        asked = Options.model_validate({"degrees": degrees, **options})
        return resolve_request("0" * 64, "h100:4x8", options=asked).options

    assert resolved("tp=2,cp=4") == resolved("cp=4,pp=1,tp=2,etp=2", mesh=(4, 4, 2))
    assert resolved("tp=2", recipe="hsdp") == resolved("tp=2", recipe="hsdp", mesh=(4, 4, 2))
    with pytest.raises(InputError, match="Plan that with search"):
        resolved("pp=2")
    with pytest.raises(InputError, match="Use the mesh 16x2"):
        resolved("tp=2", mesh=(4, 8))
