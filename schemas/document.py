"""What all documents share: strict fields, readable errors, files and the canonical hash."""

import difflib
import gzip
import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails, from_json, to_json

from meshplan.schemas.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
ERRORS_SHOWN = 5
PATH_PARTS_SHOWN = 8


class Record(BaseModel):
    """A part of a document."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Document(Record):
    """A record that is saved or sent on its own."""

    may_be_yaml: ClassVar[bool] = False

    @classmethod
    def parse(cls, content: object) -> Self:
        """Builds the document from decoded JSON.

        Raises:
            InputError: If the content is no such document. The message says what to change.
        """
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            noun = re.sub("(?<=[a-z])(?=[A-Z])", " ", cls.__name__).lower()
            problems = (_explain(cls, content, cause) for cause in _causes(error))
            raise InputError(f"Bad {noun}: " + " ".join(problems)) from None

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Drops cached properties, such as a hash, which pydantic would carry to the copy."""
        copy = super().model_copy(update=update, deep=deep)
        for name in copy.__dict__.keys() - type(self).model_fields.keys():
            del copy.__dict__[name]
        return copy

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Reads the document from the content of a file, as `load` does."""
        return cls.parse(decode_json_or_yaml(data) if cls.may_be_yaml else decode_json(data))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Reads the document from a file.

        Args:
            path: A JSON file, gzipped or not, whatever its name. Devices and pins may be YAML.

        Returns:
            The document, with every field checked.

        Raises:
            InputError: If the file cannot be read, or holds no such document.
        """
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def to_bytes(self) -> bytes:
        """Compact JSON, with the format first and defaults left out."""
        content = self.model_dump(mode="json", exclude_defaults=True)
        head = self.model_dump(include={"format"})
        return json.dumps(head | content, separators=(",", ":"), check_circular=False).encode()

    def save(self, path: str | PathLike[str]) -> None:
        """Writes the document as JSON.

        Args:
            path: The file to create or replace. It is gzipped if its name ends in `.gz`.

        Raises:
            InputError: If the file cannot be written.
        """
        write_file(path, self.to_bytes())


def format_field(name: str) -> Any:
    """The `format` field of a document."""
    return Field(name, description="The kind of document, and its version.")


def write_file(path: str | PathLike[str], data: bytes) -> None:
    """Writes a file, gzipped if the name ends in `.gz`."""
    try:
        Path(path).write_bytes(gzip.compress(data, mtime=0) if str(path).endswith(".gz") else data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def decompress(data: bytes) -> bytes:
    """Unzips data that is gzipped, and returns any other as it is."""
    try:
        return gzip.decompress(data) if data.startswith(GZIP_MAGIC) else data
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The gzip data is damaged ({error}). Copy it again.") from None


def decode_json(data: bytes) -> Any:
    """Decodes JSON that may be gzipped."""
    data = decompress(data)
    # Pydantic's reader makes one object of a name that recurs, which later look-ups find sooner.
    # Python's takes more encodings, and explains its refusals better.
    with suppress(ValueError):
        return from_json(data)
    try:
        return json.loads(data)
    except RecursionError:
        raise InputError("The JSON is nested too deeply to be a meshplan document.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"This is not JSON: line {line} is not UTF-8. Save it so.") from None
    except ValueError as error:
        raise InputError(f"This is not JSON: {error}.") from None


def decode_json_or_yaml(data: bytes) -> Any:
    """Decodes JSON or YAML. JSON is tried first, since YAML refuses tabs as indents."""
    data = decompress(data)
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        from meshplan.schemas.yaml_files import decode_yaml

    if (content := decode_yaml(data)) is None:
        raise InputError("It is empty. Save it again, with its content.")
    return content


def canonical_json(content: object) -> bytes:
    """JSON with sorted keys, no spaces and ASCII escapes."""
    return json.dumps(content, sort_keys=True, separators=(",", ":"), check_circular=False).encode()


def sorted_json(content: object) -> bytes:
    """`canonical_json` in a third of the time, for content with sorted keys and no floats."""
    text = to_json(content)
    return text if text.isascii() and b"\x7f" not in text else canonical_json(content)


def content_hash(content: object) -> str:
    """SHA-256 of the canonical JSON."""
    return hashlib.sha256(canonical_json(content)).hexdigest()


def fields_hash(fields: Mapping[str, bytes]) -> str:
    """The `content_hash` of an object, from the canonical JSON of each of its fields."""
    pairs = (canonical_json(name) + b":" + fields[name] for name in sorted(fields))
    return hashlib.sha256(b"{%b}" % b",".join(pairs)).hexdigest()


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing."""
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def _causes(error: ValidationError) -> list[ErrorDetails]:
    """The first errors, without those that only follow from others."""
    errors = error.errors()
    if wrong_format := [e for e in errors if e["loc"] == ("format",)]:
        return wrong_format
    # Pydantic also calls a list too short when it has dropped its bad items.
    return ([e for e in errors if e["type"] != "too_short"] or errors)[:ERRORS_SHOWN]


def _explain(model: type[BaseModel], content: Any, error: ErrorDetails) -> str:
    location = error["loc"]
    if error["type"] == "extra_forbidden":
        name = str(location[-1])
        known = _fields_at(model, location[:-1])
        place = _place(content, location[:-1])
        cure = suggestion(name, known) or f" The fields are {', '.join(known)}."
        return f"{place}unknown field {name!r}.{cure}"
    if location == ("format",) and error["type"] == "literal_error":
        return f"its format is {error['input']!r}, where {error['ctx']['expected']} is needed."
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        message = "Input should be an object, in braces"
    return _place(content, location[:PATH_PARTS_SHOWN]) + message + "." * (message[-1] not in ".?")


def _place(content: Any, location: tuple[int | str, ...]) -> str:
    """A path such as `ops['fc1'].flops: `, which calls list items by their names."""
    path = ""
    for key in location:
        try:
            content = content[key]
        except (LookupError, TypeError):
            content = None
        name = content.get("name") if isinstance(content, dict) else None
        if isinstance(key, int):
            path += f"[{name!r}]" if isinstance(name, str) else f"[{key}]"
        else:
            path += f".{key}"
    return f"{path.lstrip('.')}: " if path else ""


def _fields_at(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for key in location:
        if isinstance(key, str) and key in model.model_fields:
            model = _record_in(model.model_fields[key].annotation) or model
    return list(model.model_fields)


def _record_in(annotation: Any) -> type[BaseModel] | None:
    arguments = getattr(annotation, "__args__", None)
    if arguments is not None:
        return next(filter(None, map(_record_in, arguments)), None)
    is_record = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return annotation if is_record else None
