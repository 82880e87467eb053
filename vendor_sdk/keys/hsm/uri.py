"""RFC 7512's `pkcs11:` URIs. No message repeats one, since it might hold a PIN."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote, unquote_to_bytes

from semiopen.formats.errors import KeyStoreError

_SCHEME = "pkcs11:"
_MAX_CHARACTERS = 2000
_KEY_ATTRIBUTES = ("object", "id")
_TOKEN_ATTRIBUTES = (
    *("token", "serial", "model", "manufacturer"),
    *("slot-id", "slot-description", "slot-manufacturer"),
    *("library-description", "library-manufacturer", "library-version"),
)
_PATH = (*_TOKEN_ATTRIBUTES, *_KEY_ATTRIBUTES, "type")
_QUERY = ("module-path", "pin-source")
_EXAMPLE = "Write it like 'pkcs11:token=vendor;object=root?module-path=/usr/lib/module.so'."


@dataclass(frozen=True)
class KeyUri:
    """The first three fields name a key anywhere. The others say how this machine reaches it."""

    token: dict[str, str]
    label: str | None
    id: bytes | None
    module: str | None = None
    pin_file: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        text = text.strip()
        if "pin-value" in text.lower():
            raise KeyStoreError(
                "The HSM's URI holds a pin-value, which other users could see.",
                "Put the PIN in a file, and name that in pin-source or SEMIOPEN_HSM_PIN_FILE.",
            )
        if not text.lower().startswith(_SCHEME):
            raise _malformed(f"does not begin with {_SCHEME}")
        if len(text) > _MAX_CHARACTERS:
            raise _malformed(f"is over {_MAX_CHARACTERS:,} characters")
        if "module-name=" in text:
            raise _malformed("has a module-name, where a module-path is needed")
        path, _, query = text[len(_SCHEME) :].partition("?")
        # OpenSSL's engine and older guides put the query's attributes in the path.
        found = _attributes([*path.split(";"), *query.split("&")], (*_PATH, *_QUERY))
        key_id = found.pop("id", None)
        try:
            texts = {name: value.decode() for name, value in found.items()}
        except UnicodeDecodeError:
            raise _malformed("has a value that is not UTF-8") from None
        if not all(value.isprintable() for value in texts.values()):
            raise _malformed("has a control character")
        if texts.get("type", "private") not in ("private", "public"):
            raise _malformed("names an object that is no key pair")
        token = {name: texts[name] for name in _TOKEN_ATTRIBUTES if name in texts}
        pin_file = _file_of(texts["pin-source"]) if "pin-source" in texts else None
        return cls(token, texts.get("object"), key_id, texts.get("module-path"), pin_file)

    def __str__(self) -> str:
        """Without the module and the PIN's file."""
        named = self.token if self.label is None else self.token | {"object": self.label}
        parts = [f"{name}={quote(value, safe='')}" for name, value in named.items()]
        if self.id is not None:
            parts.append("id=" + "".join(f"%{byte:02X}" for byte in self.id))
        return _SCHEME + ";".join(parts)


def _attributes(parts: list[str], known: Collection[str]) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for part in filter(None, map(str.strip, parts)):
        name, equals, value = part.partition("=")
        if not equals or (name := name.lower()) not in known:
            raise KeyStoreError(
                "The HSM's URI has an attribute that semiopen does not know.",
                f"It knows {', '.join(known)}.",
            )
        if name in found:
            raise _malformed(f"repeats {name}")
        if name in _QUERY and ";" in value:
            raise _malformed("needs & and not ; after its ?")
        found[name] = unquote_to_bytes(value.encode(errors="surrogateescape"))
    return found


def _file_of(pin_source: str) -> str:
    for prefix in ("file://localhost/", "file:///"):
        if pin_source.startswith(prefix):
            return pin_source[len(prefix) - 1 :]
    if pin_source.startswith(("|", "file://")) or not pin_source.removeprefix("file:"):
        raise _malformed("has a pin-source that is no file on this machine")
    return pin_source.removeprefix("file:")


def _malformed(fault: str) -> KeyStoreError:
    return KeyStoreError(f"The HSM's URI {fault}.", _EXAMPLE)
