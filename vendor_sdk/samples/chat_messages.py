"""The text of a list of chat messages, in OpenAI or ShareGPT form."""

from collections.abc import Iterator

from semiopen.vendor_sdk.samples.place import Place, name_list
from semiopen.vendor_sdk.samples.values import Fields, JsonNumber

_ROLE_NAMES = {"role", "from"}
_CONTENT_NAMES = ("content", "value", "text")
_CALL_NAMES = {"tool_calls", "function_call"}
_HINT = 'Write each message as {"role": "user", "content": "..."}.'


def is_conversation(value: object) -> bool:
    """Tell a list of messages from a list of records."""
    if not (isinstance(value, list) and value and isinstance(value[0], Fields)):
        return False
    names = value[0].names()
    return bool(names & _ROLE_NAMES and names.intersection(_CONTENT_NAMES))


def message_texts(messages: list[object], place: Place) -> Iterator[str]:
    for message in messages:
        content = _content(message, place) if isinstance(message, Fields) else message
        for part in content if isinstance(content, list) else [content]:
            yield _part_text(part, place)


def _content(message: Fields, place: Place) -> object:
    fields = message.by_name(place)
    names = [name for name in _CONTENT_NAMES if name in fields]
    contents = [fields[name] for name in names if fields[name]]
    if len(contents) > 1:
        raise place.error(f"has a message with more than one content{name_list(names)}", _HINT)
    if not names and fields.keys() - _ROLE_NAMES and not fields.keys() & _CALL_NAMES:
        raise place.error(f"has a message with no content among its keys{name_list(fields)}", _HINT)
    return contents[0] if contents else None


def _part_text(part: object, place: Place) -> str:
    if isinstance(part, Fields):
        fields = part.by_name(place)
        if "text" in fields:
            part = fields["text"]
        elif fields.get("type", "text") != "text":
            return ""  # An image, a sound or a tool call.
    if isinstance(part, JsonNumber):
        return part.spelling
    if isinstance(part, str | None):
        return part or ""
    raise place.error("has a message whose content is not text", _HINT)
