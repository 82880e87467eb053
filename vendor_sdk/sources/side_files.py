"""The small files of a package: copied from the source by allow-list, or written for it."""

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from semiopen.formats.files import write_json
from semiopen.formats.package.derived import AUTO_CLASSES, Head
from semiopen.formats.package.file_kinds import (
    USUAL_TOKENIZER_FILES,
    is_legal_text,
    is_tokenizer_file,
)
from semiopen.formats.package.manifest import Manifest
from semiopen.formats.package.signed import CONFIG_FILE, GENERATION_FILE, STUB_FILE
from semiopen.vendor_sdk.plain_files.card import CARD_FILE, write_card
from semiopen.vendor_sdk.plain_files.screening import screen
from semiopen.vendor_sdk.sources.location import Location, files_in

_USUAL_NAMES = (
    *USUAL_TOKENIZER_FILES,
    *(CARD_FILE, GENERATION_FILE, "USE_POLICY.md"),
    *(name + suffix for name in ("LICENSE", "NOTICE", "EULA") for suffix in ("", ".txt", ".md")),
)
_STUB_CLASSES: dict[Head, str] = {
    "causal-lm": "SemiOpenModel",
    "bare": "Bare",
    "sequence-classification": "ForSequenceClassification",
    "token-classification": "ForTokenClassification",
    "question-answering": "ForQuestionAnswering",
}
# It imports only what the first release offered, so that every client can run it.
_STUB_CODE = '''"""Lets the auto classes load this package when given trust_remote_code=True."""

import inspect

from semiopen import SealedError, SemiOpenModel


def with_head(head):
    class WithHead(SemiOpenModel):
        @classmethod
        def from_pretrained(cls, *args, **options):
            if "head" not in inspect.signature(SemiOpenModel.from_pretrained).parameters:
                raise SealedError(
                    "This semiopen loads a package only as a causal language model.",
                    "Upgrade semiopen.",
                )
            return SemiOpenModel.from_pretrained(*args, **{**options, "head": head})

    return WithHead


''' + "".join(
    f'{name} = with_head("{head}")\n' for head, name in _STUB_CLASSES.items() if head != "causal-lm"
)


def copy_side_files(location: Location, folder: Path, with_tokenizer: bool) -> None:
    """By an allow-list, since source repos often hold the same weights again in other formats."""
    location.look_for(_USUAL_NAMES)
    wanted = [
        name
        for name in sorted(location.names)
        if name in (CARD_FILE, GENERATION_FILE)
        or is_legal_text(name)
        or (with_tokenizer and is_tokenizer_file(name))
    ]
    fetched = location.fetch(wanted, must_exist=False)
    for name in fetched:
        screen(location.folder, name)
    copy_files(location.folder, fetched, folder)


def copy_files(source: Path, names: Iterable[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def write_side_files(
    gathered: Path, package: Path, config_fields: dict[str, Any], manifest: Manifest
) -> None:
    copy_files(gathered, files_in(gathered), package)
    stub = Path(STUB_FILE).stem
    # A name that transformers lacks keeps tools from building the stock class from the config.
    config = {
        **config_fields,
        "architectures": ["SemiOpenModel"],
        "auto_map": {AUTO_CLASSES[head]: f"{stub}.{name}" for head, name in _STUB_CLASSES.items()},
    }
    for points_elsewhere in ("transformers_weights", "configuration_files", "_name_or_path"):
        config.pop(points_elsewhere, None)
    write_json(package / CONFIG_FILE, config)
    (package / STUB_FILE).write_text(_STUB_CODE, "utf-8")
    write_card(gathered, package, manifest)
