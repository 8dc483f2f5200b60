"""The runtimes. Each is one file in `runtime_presets/`, named as `--runtime` names it."""

from functools import cache
from importlib.resources import files

from pydantic import Field, JsonValue

from meshplan.schemas.devices import Architecture, Devices
from meshplan.schemas.document import Record, suggestion
from meshplan.schemas.errors import InputError
from meshplan.schemas.request import Options
from meshplan.schemas.runtime import Kernels, Runtime


class RuntimePreset(Record):
    """A framework, as a file of `runtime_presets/` gives it."""

    title: str
    lacks: tuple[str, ...] = Field((), description="The switches of `Options` that it turns off.")
    kernels_of: str | None = Field(
        None, description="The runtime whose kernels it has, but for the figures that it states."
    )
    runtime: Runtime
    architectures: dict[Architecture, dict[str, JsonValue]] = Field(
        {}, description="The figures of its kernels that differ on one architecture."
    )
    sources: dict[str, str] = Field(description="The source of each figure.")

    def on(self, devices: Devices) -> Runtime:
        """Devices that name no architecture are priced by their own figures alone."""
        kernels = Kernels()
        if devices.architecture:
            own = self.architectures.get(devices.architecture, {})
            shared = runtimes()[self.kernels_of].on(devices).kernels if self.kernels_of else kernels
            stated = self.runtime.kernels.model_dump(exclude_unset=True)
            kernels = Kernels.model_validate(shared.model_dump() | stated | own)
        return self.runtime.model_copy(update={"kernels": kernels})

    def narrowed(self, options: Options) -> Options:
        """The options without what it cannot express. Raises `InputError` for such a recipe."""
        recipes = self.runtime.recipes
        if recipes and options.recipe and options.recipe not in recipes:
            raise InputError(
                f"The runtime {options.runtime} cannot run the recipe {options.recipe}. "
                f"Choose one of {', '.join(recipes)}, or another runtime."
            )
        fused = options.fused or self.runtime.has_own_layers
        return options.model_copy(update=dict.fromkeys(self.lacks, False) | {"fused": fused})


@cache
def runtimes() -> dict[str, RuntimePreset]:
    folder = files(__package__) / "runtime_presets"
    return {
        file.name.removesuffix(".json"): RuntimePreset.model_validate_json(file.read_bytes())
        for file in sorted(folder.iterdir(), key=lambda file: file.name)
    }


def runtime_named(name: str) -> RuntimePreset:
    if (preset := runtimes().get(name)) is None:
        raise InputError(
            f"There is no runtime {name!r}.{suggestion(name, runtimes())} "
            f"The runtimes are {', '.join(runtimes())}."
        )
    return preset
