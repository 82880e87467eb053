"""Strict, versioned JSON: the one parser behind every file and message."""

import base64
import json
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializerFunctionWrapHandler,
    StringConstraints,
    ValidationError,
    model_serializer,
)

from semiopen.formats.errors import FormatError, NewerFormatError


def _decode_base64(value: object) -> object:
    if not isinstance(value, str):
        return value
    decoded = base64.b64decode(value, validate=True)
    if base64.b64encode(decoded).decode() != value:
        raise ValueError("not canonical base64")
    return decoded


Base64 = Annotated[
    bytes,
    BeforeValidator(_decode_base64),
    PlainSerializer(lambda raw: base64.b64encode(raw).decode(), when_used="json"),
]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
RandomId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{32}$")]
Label = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f-\x9f]+$", max_length=200)]
Count = Annotated[int, Field(ge=0, lt=2**53)]  # Exact in every JSON reader.


def parse_json_object(data: bytes, what: str) -> dict[str, Any]:
    """Parse UTF-8 JSON, refusing what readers disagree on: repeated keys and NaN."""

    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        if len(merged) != len(pairs):
            raise FormatError(f"{what} repeats a JSON key.")
        return merged

    def no_constants(name: str) -> None:
        raise FormatError(f"{what} holds {name}, which is not JSON.")

    try:
        value = json.loads(
            data.decode(), object_pairs_hook=unique_keys, parse_constant=no_constants
        )
    except json.JSONDecodeError as error:
        raise FormatError(
            f"{what} is not valid JSON at line {error.lineno}: {error.msg}."
        ) from None
    except (ValueError, RecursionError):
        raise FormatError(f"{what} is not valid JSON.") from None
    if not isinstance(value, dict):
        raise FormatError(f"{what} is not a JSON object.")
    return value


class Record(BaseModel):
    """An immutable JSON object. An unknown field might be a restriction, so it is refused."""

    model_config = ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        serialize_by_alias=True,
    )

    @classmethod
    def parse(cls, data: bytes, what: str) -> Self:
        return cls.from_fields(parse_json_object(data, what), what)

    @classmethod
    def from_fields(cls, fields: dict[str, Any], what: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"]))[:80]
            raise FormatError(f"{what} is malformed at {field!r}: {first['msg']}.") from None

    def to_bytes(self, indent: int | None = None) -> bytes:
        return self.model_dump_json(indent=indent).encode() + (b"\n" if indent else b"")


class OpenRecord(Record):
    """A record to which later releases may add fields that only inform."""

    model_config = ConfigDict(extra="ignore")


class Document(Record):
    """A top-level record, which opens with the name and version of its format."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    @classmethod
    def from_fields(cls, fields: dict[str, Any], what: str) -> Self:
        body = dict(fields)
        version = body.pop("format_version", None)
        if body.pop("format", None) != cls.FORMAT:
            raise FormatError(f"{what} is not in the {cls.FORMAT} format.")
        if type(version) is not int or version < 1:
            raise FormatError(f"{what} has no valid format_version.")
        if version > cls.VERSION:
            raise NewerFormatError(
                f"{what} has format version {version}; this semiopen reads up to {cls.VERSION}.",
                "Upgrade semiopen.",
            )
        return super().from_fields(body, what)

    @model_serializer(mode="wrap")
    def _with_format(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {"format": self.FORMAT, "format_version": self.VERSION, **serialize(self)}
