"""Reading the names and digits that a vendor types, and naming a mistake in them."""

from collections.abc import Iterable, Sequence

from semiopen.formats.errors import SemiOpenError


def require_kind(tee: str, tees: Sequence[str], what: str) -> None:
    if tee not in tees:
        raise SemiOpenError(f"{what} is for {tee}, which the licence does not permit.")


def choose(text: str, names: Iterable[str], what: str) -> str:
    by_lower_case = {name.lower(): name for name in names}
    if text.strip().lower() not in by_lower_case:
        raise SemiOpenError(
            f"{quoted(text)} is not a {what}.", f"Choose from {', '.join(by_lower_case.values())}."
        )
    return by_lower_case[text.strip().lower()]


def plain_hex(text: str) -> str:
    return "".join(text.lower().split()).removeprefix("0x")


def quoted(text: str) -> str:
    return repr(text) if len(text) <= 40 else f"{text[:24]!r}... ({len(text)} characters)"
