"""`sign`: signing a package again after an edit to the files that hold no weights."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import FormatError, IntegrityError
from semiopen.formats.files import StrPath, read_carried, rewrite
from semiopen.formats.manifest import Manifest
from semiopen.formats.oms import SIGNATURE_FILE, sign_files
from semiopen.formats.package import (
    GENERATION_FILE,
    MAX_METADATA_BYTES,
    TOKENIZER_SETTINGS,
    changed_files,
    is_legal_text,
    is_tokenizer_file,
    loadable_files,
)
from semiopen.runtime.verification import open_vendors_package
from semiopen.vendor_sdk.edit_checks import check_edits
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.side_files import CARD_FILE, refuse_disguise


@dataclass(frozen=True)
class SignResult:
    manifest: Manifest
    changed: list[str]
    added: list[str]
    removed: list[str]


def sign(package: StrPath, *, passphrase_file: StrPath | None = None) -> SignResult:
    """Sign a package again after an edit to its card, chat templates or generation config.

    Its ids, keys and licences stay good. A change to the weights, config, vocabulary files or
    code is refused.
    """
    signed = open_vendors_package(package, "sign")
    folder, before = signed.folder, signed.digests
    root = Keyring(passphrase_file=passphrase_file).keys_of(signed)[2]
    fixed = {name: digest for name, digest in before.items() if not _is_editable(name)}
    present = {*loadable_files(folder), *(path.name for path in folder.iterdir() if path.is_file())}
    failures = changed_files(folder, fixed, "signed") + [
        f"{name!r} is new, and a loader would read it."
        for name in loadable_files(folder)
        if name not in before and not _is_editable(name)
    ]
    if TOKENIZER_SETTINGS in before.keys() - present:
        failures.append(f"{TOKENIZER_SETTINGS} is missing.")
    if failures:
        raise IntegrityError(
            f"In {folder}: {' '.join(failures)}",
            "sign takes only edits to the model card, licence texts, chat templates, tokenizer "
            "settings and generation config. For anything else, pack again.",
        )
    texts = {name: _read(folder / name, before.get(name)) for name in filter(_is_editable, present)}
    for name, data in texts.items():
        if data != (folder / name).read_bytes():
            rewrite(folder / name, data)
    after = fixed | {name: hashlib.sha256(data).hexdigest() for name, data in texts.items()}
    edited = {name for name in after | before if after.get(name) != before.get(name)}
    check_edits(folder, edited)
    if edited:
        rewrite(folder / SIGNATURE_FILE, sign_files(after, signed.manifest.name, root))
    return SignResult(
        signed.manifest,
        changed=sorted(name for name in after.keys() & before if after[name] != before[name]),
        added=sorted(after.keys() - before),
        removed=sorted(before.keys() - after),
    )


def _is_editable(name: str) -> bool:
    is_template = is_tokenizer_file(name) and "chat_template" in name and name.isprintable()
    # Many models keep their template in the tokenizer's settings.
    is_named = name in (CARD_FILE, GENERATION_FILE, TOKENIZER_SETTINGS)
    return is_template or is_named or is_legal_text(name)


def _read(path: Path, signed_sha256: str | None) -> bytes:
    """An edited file is checked, and given in the plain UTF-8 that loaders expect."""
    refuse_disguise(path)
    text = read_carried(path, MAX_METADATA_BYTES, "The file")
    data = path.read_bytes()
    if hashlib.sha256(data).hexdigest() == signed_sha256 or is_legal_text(path.name):
        return data
    try:
        decoded = text.decode()
    except UnicodeDecodeError:
        raise FormatError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    if "\0" in decoded:
        raise FormatError(f"{path} is not text.", "Save it as UTF-8.")
    if path.suffix == ".json" and parse_json_object(text, str(path)).get("auto_map"):
        raise FormatError(f"{path} names code, which a package never holds.", "Remove auto_map.")
    return text
