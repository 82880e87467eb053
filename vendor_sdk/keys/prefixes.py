"""Naming a key or a seal by the start of its fingerprint or id."""

from collections.abc import Mapping

from semiopen.formats.errors import KeyStoreError

_SHORTEST = 4  # So that a stray word or digit retires no seal.
_MOST_LISTED = 10


def complete(typed: str, described: Mapping[str, str]) -> str | None:
    """The one name that begins with `typed`, if any. Each name comes with words for people."""
    prefix = typed.strip().lower()
    names = [name for name in described if prefix and name.startswith(prefix)]
    if len(names) > 1 or (names and len(prefix) < _SHORTEST):
        listed = [f"{name} ({described[name]})" for name in names[:_MOST_LISTED]]
        listed += [f"{len(names) - _MOST_LISTED} more"] * (len(names) > _MOST_LISTED)
        raise KeyStoreError(
            f"{prefix!r} {'is ambiguous' if len(names) > 1 else 'is too short'}: it begins "
            f"{', '.join(listed)}.",
            f"Give more of it, and at least {_SHORTEST} digits.",
        )
    return names[0] if names else None
