"""Strict, versioned JSON: the one parser behind every file and message."""

import base64
import json
from typing import Annotated, Any, ClassVar, Self, cast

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
_SHA256, _RANDOM_ID, _LABEL = r"^[0-9a-f]{64}$", r"^[0-9a-f]{32}$", r"^[^\x00-\x1f\x7f-\x9f]+$"
_PATTERN_RULES = {
    _SHA256: "it must be 64 lower-case hex digits",
    _RANDOM_ID: "it must be 32 lower-case hex digits",
    _LABEL: "it must not be empty, or hold a line break or other control character",
}
Sha256 = Annotated[str, StringConstraints(pattern=_SHA256)]
RandomId = Annotated[str, StringConstraints(pattern=_RANDOM_ID)]
Label = Annotated[str, StringConstraints(pattern=_LABEL, max_length=200)]
Count = Annotated[int, Field(ge=0, lt=2**53)]  # Exact in every JSON reader.


def parse_json_object(data: bytes, what: str, *, is_carried: bool = False) -> dict[str, Any]:
    """Parse UTF-8 JSON, refusing what readers disagree on: repeated keys and NaN.

    A file that `is_carried` by people may have been saved again, in any Unicode encoding.
    """

    def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        merged = dict(pairs)
        if len(merged) != len(pairs):
            raise FormatError(f"{what} repeats a JSON key.")
        return merged

    def no_constants(name: str) -> None:
        raise FormatError(f"{what} holds {name}, which is not JSON.")

    try:
        value = json.loads(
            data if is_carried else data.decode(),
            object_pairs_hook=unique_keys,
            parse_constant=no_constants,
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


def since(version: int, default: Any) -> Any:
    """Declare a field that a later version of its format added.

    At its default it is not written, so the document stays one that older releases can read.
    """
    return Field(
        default, exclude_if=lambda value: value == default, json_schema_extra={"since": version}
    )


def _lowest_version(value: object) -> int:
    """The first version of a format that can hold `value`."""
    if isinstance(value, Record):
        versions = [value._version_of_values()]  # noqa: SLF001
        for name, field in type(value).model_fields.items():
            versions.append(_lowest_version(part := getattr(value, name)))
            if isinstance(extra := field.json_schema_extra, dict) and part != field.default:
                versions.append(cast(int, extra["since"]))
        return max(versions)
    parts = list(value.values()) if isinstance(value, dict) else value
    return max(map(_lowest_version, parts), default=1) if isinstance(parts, list | tuple) else 1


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
    def parse(cls, data: bytes, what: str, *, is_carried: bool = False) -> Self:
        return cls.from_fields(parse_json_object(data, what, is_carried=is_carried), what)

    @classmethod
    def from_fields(cls, fields: dict[str, Any], what: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = ".".join(map(str, first["loc"]))[:80]
            reason = first["msg"]
            if first["type"] == "string_pattern_mismatch":  # Its message is a regular expression.
                reason = _PATTERN_RULES.get(first["ctx"]["pattern"], "it is not in the right form")
            raise FormatError(f"{what} is malformed at {field!r}: {reason}.") from None

    def _version_of_values(self) -> int:
        """For values that a later version allowed in an old field. `since` is for new fields."""
        return 1

    def to_bytes(self, indent: int | None = None) -> bytes:
        return self.model_dump_json(indent=indent).encode() + (b"\n" if indent else b"")


class OpenRecord(Record):
    """A record to which later releases may add fields that only inform."""

    model_config = ConfigDict(extra="ignore")


class Document(Record):
    """A top-level record, which opens with the name and version of its format.

    It is written with the lowest version that holds its content, since an enclave in a measured
    image cannot be upgraded, and refuses any version that it does not know.
    """

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1  # The highest that this release reads.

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
        document = super().from_fields(body, what)
        if _lowest_version(document) > version:
            raise FormatError(f"{what} holds a field that format version {version} lacks.")
        return document

    @model_serializer(mode="wrap")
    def _with_format(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {"format": self.FORMAT, "format_version": _lowest_version(self), **serialize(self)}
