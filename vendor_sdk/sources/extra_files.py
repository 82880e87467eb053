"""The files that ship beside the model's own: those the card links to, and those asked for."""

import contextlib
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from semiopen.formats.errors import SemiOpenWarning, SourceError
from semiopen.formats.package.file_kinds import (
    is_tokenizer_file,
    loader_would_read,
    may_be_legal_text,
    may_be_weights,
)
from semiopen.formats.package.manifest import MANIFEST_FILE
from semiopen.formats.package.signature import SIGNATURE_FILE
from semiopen.formats.package.signed import STUB_FILE
from semiopen.vendor_sdk.compat.peft import SETTINGS_FILE
from semiopen.vendor_sdk.plain_files.card import CARD_FILE, linked_files
from semiopen.vendor_sdk.plain_files.screening import (
    MAX_FILE_BYTES,
    NOT_FOR_PEOPLE,
    is_for_people,
    screen,
)
from semiopen.vendor_sdk.sources.location import Location

_IMAGES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".avif")
_DOCUMENTS = ("", ".txt", ".md", ".rst", ".pdf", ".html", ".docx")
_NAMES_SHOWN = 12


def choose_extras(location: Location, include: Sequence[str], taken: Collection[str]) -> list[str]:
    """Fetched and screened. `taken` are the files that ship anyway."""
    chosen = set()
    for name in location.look_for(filter(_is_illustration, linked_files(location.folder))):
        # Nobody asked for it by name, so one that cannot ship is only left out.
        with contextlib.suppress(SourceError):
            if name not in taken and _obstacle(location, name) is None:
                screen(location.folder, name)
                chosen.add(name)
    for pattern in include:
        names = _matching(location, pattern)
        obstacles = {
            name: _obstacle(location, name)
            for name in names
            if name not in taken or may_be_weights(name)
        }
        if all(obstacles.get(name) for name in names):
            why = f"{names[0]} {obstacles[names[0]]}" if names else "it matches no file"
            raise SourceError(
                f"Nothing can be included by the pattern {pattern!r}: {why}.",
                f"A pattern is matched against paths within {location.label}, as in 'assets/*'.",
            )
        for name in (name for name, obstacle in obstacles.items() if not obstacle):
            screen(location.folder, name)
            chosen.add(name)
    return sorted(chosen)


def is_extra(name: str) -> bool:
    """Whether a package may hold this file for people to read, with no effect on the model."""
    is_example_code = name.endswith(".py") and not name.startswith((STUB_FILE, "custom_generate/"))
    return (
        (is_example_code or not loader_would_read(name))
        and not (is_tokenizer_file(name) or may_be_weights(name))
        and name not in (MANIFEST_FILE, SIGNATURE_FILE)
        and not name.startswith(".semiopen")
        and name.isprintable()
        and "\\" not in name
    )


def warn_of_left_out(names: Collection[str], consequence: str) -> None:
    """One line, with likely licence texts first and each folder as a count."""
    tops = Counter("".join(name.partition("/")[:2]) for name in sorted(names))
    shown = [
        f"{top} ({count} file{'s' * (count > 1)})"
        if top.endswith("/") and top not in names
        else top
        for top, count in sorted(tops.items(), key=lambda item: not may_be_legal_text(item[0]))
    ]
    if len(shown) > _NAMES_SHOWN:
        shown[_NAMES_SHOWN:] = [f"and {len(shown) - _NAMES_SHOWN} more, which --json lists"]
    if shown:
        warnings.warn(
            f"{consequence}: {', '.join(shown)}. --include PATTERN adds a file, but never weights.",
            SemiOpenWarning,
            stacklevel=3,
        )


def _is_illustration(name: str) -> bool:
    suffix = Path(name).suffix.lower()
    return name != CARD_FILE and (
        suffix in _IMAGES or (suffix in _DOCUMENTS and may_be_legal_text(name))
    )


def _matching(location: Location, pattern: str) -> list[str]:
    """By the rules of `hf download --include`, but with hidden files only where a dot asks."""
    pattern = pattern.removeprefix("./")
    if location.look_for([pattern]):
        return [pattern]
    patterns = [pattern, f"{pattern.rstrip('/')}/"]
    return [
        name
        for name in filter_repo_objects(sorted(location.names), allow_patterns=patterns)
        if "/." in f"/{pattern}" or "/." not in f"/{name}"
    ]


def _obstacle(location: Location, name: str) -> str | None:
    """Why it cannot ship, if it cannot. Fetches it, unless its name or size says so already."""
    if name.endswith("/"):
        return "is a link to a folder"
    if may_be_weights(name):
        return "may hold weights"
    if "/" in name and str(Path(name).with_name(SETTINGS_FILE)) in location.names:
        return "is of a trainer's checkpoint, which names paths on the machine that made it"
    if not is_extra(name):
        return "would change what is loaded"
    if location.size(name) > MAX_FILE_BYTES:
        return f"is over {MAX_FILE_BYTES >> 20} MiB, so it could hold weights"
    location.fetch([name])
    return None if is_for_people(location.folder / name) else NOT_FOR_PEOPLE
