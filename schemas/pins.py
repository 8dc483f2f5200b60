"""Pins: choices that the user makes for the solver."""

import json
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from meshplan.schemas.document import Document, Record

MOST_PINS = 1000
SELECTORS = ("op", "tensor", "kind", "scope")

Glob = Annotated[str, Field(min_length=1, max_length=1024)]


class Pin(Record):
    """Applies to what matches all of its patterns. Patterns are globs: `*`, `?` and `[0-3]`."""

    op: Glob | None = None
    tensor: Glob | None = None
    kind: Glob | None = None
    scope: Glob | None = Field(None, description="Matches the scopes inside it too.")

    recompute: Literal["always", "never"] | None = None
    split_point: Literal[True] | None = Field(
        None, description="Once any pin says so, recomputes start from such tensors only."
    )
    layout: tuple[str, ...] | None = Field(None, max_length=8, description="One per mesh axis.")
    preserve: Literal[True] | None = Field(
        None, description="Stays whole until the step ends, and out of buckets."
    )
    repeat_collective: Literal[False] | None = None
    bucket: Glob | Literal[False] | None = Field(
        None, description="Only collectives with one name share a bucket; false shares with none."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = self.model_dump(exclude_none=True).keys()
        if not given & set(SELECTORS):
            raise ValueError(f"a pin needs one of {', '.join(SELECTORS)} to say what it is for.")
        if not given - set(SELECTORS):
            effects = [name for name in type(self).model_fields if name not in SELECTORS]
            raise ValueError(f"a pin needs one of {', '.join(effects)} to say what it does.")
        return self

    def __str__(self) -> str:
        return json.dumps(self.model_dump(exclude_none=True), ensure_ascii=False)


class Pins(Document):
    """A file of pins."""

    may_be_yaml: ClassVar[bool] = True

    format: Literal["meshplan.pins/1"] = "meshplan.pins/1"
    pins: tuple[Pin, ...] = Field(max_length=MOST_PINS)

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_list(cls, content: object) -> object:
        return {"pins": content} if isinstance(content, list | tuple) else content
