"""`sign`: signing a package again after an edit to the files that hold no weights."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from semiopen.formats.arguments import as_list
from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import FormatError
from semiopen.formats.files import StrPath, read_given, rewrite
from semiopen.formats.package.file_faults import Fault, changed_files, refuse_faults, unlisted_file
from semiopen.formats.package.file_kinds import (
    TOKENIZER_SETTINGS,
    is_legal_text,
    is_tokenizer_file,
    loadable_files,
)
from semiopen.formats.package.manifest import Manifest
from semiopen.formats.package.signature import SIGNATURE_FILE, sign_files
from semiopen.formats.package.signed import GENERATION_FILE, MAX_METADATA_BYTES
from semiopen.formats.text import decode
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.verification import open_vendors_package
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.plain_files.card import CARD_FILE
from semiopen.vendor_sdk.plain_files.edit_checks import check_edits
from semiopen.vendor_sdk.plain_files.screening import screen
from semiopen.vendor_sdk.sources.extra_files import choose_extras, is_extra, warn_of_left_out
from semiopen.vendor_sdk.sources.location import Location

_PACK_AGAIN = (
    "sign takes only edits to the model card, licence texts, included files, chat templates, "
    "tokenizer settings and generation config. For anything else, pack again."
)


@dataclass(frozen=True)
class SignResult:
    """This says how the files that `sign` signed differ from those that were signed before.

    Attributes:
        manifest: This is the package's manifest, which signing does not change.
        changed: These files have new contents.
        added: These files are signed for the first time.
        removed: These files are gone from the package.
        left_out: These files are in the folder, but are not signed.
    """

    manifest: Manifest
    changed: list[str]
    added: list[str]
    removed: list[str]
    left_out: list[str] = field(default_factory=list)


def sign(
    package: StrPath, *, include: str | Sequence[str] = (), passphrase_file: StrPath | None = None
) -> SignResult:
    """Sign a package again after an edit to its card, chat templates or generation config.

    Its ids, keys and licences stay good. A change to the weights, config, vocabulary files or
    code is refused.

    Args:
        package: This is the folder of a package that this home signed. It is changed in place.
        include: New files in the folder that match these patterns are signed as well.
        passphrase_file: This file holds the key store's passphrase, if it has one.
    """
    signed = open_vendors_package(package, "sign")
    folder, before = signed.folder, signed.digests
    root = Home(passphrase_file=passphrase_file).keyring.keys_of(signed)[2]
    fixed = {n: digest for n, digest in before.items() if not (_is_editable(n) or is_extra(n))}
    location = Location(folder, Hub(), ())
    usual = {n for n in location.names - fixed.keys() if _is_editable(n) or n in before}
    if CARD_FILE in usual:
        screen(folder, CARD_FILE)  # Before its links are read.
    extras = choose_extras(location, as_list(include), {*fixed, *usual, SIGNATURE_FILE})
    present = {*usual, *extras}
    faults = changed_files(folder, fixed, "signed", _PACK_AGAIN) + [
        unlisted_file(name, "is new")
        for name in loadable_files(folder)
        if name not in before and name not in present
    ]
    if TOKENIZER_SETTINGS in before.keys() - present:
        faults.append(Fault(f"{TOKENIZER_SETTINGS} is missing.", _PACK_AGAIN))
    refuse_faults(folder, faults)
    texts = {name: _read(folder, name, before.get(name)) for name in present}
    for name, data in texts.items():
        if data != (folder / name).read_bytes():
            rewrite(folder / name, data)
    after = fixed | {name: hashlib.sha256(data).hexdigest() for name, data in texts.items()}
    edited = {name for name in after | before if after.get(name) != before.get(name)}
    check_edits(folder, edited)
    if edited:
        rewrite(folder / SIGNATURE_FILE, sign_files(after, signed.manifest.name, root))
    left_out = sorted(location.names - after.keys() - {SIGNATURE_FILE})
    warn_of_left_out(left_out, "These files are not signed, so `push` leaves them out")
    return SignResult(
        signed.manifest,
        changed=sorted(name for name in after.keys() & before if after[name] != before[name]),
        added=sorted(after.keys() - before),
        removed=sorted(before.keys() - after),
        left_out=left_out,
    )


def _is_editable(name: str) -> bool:
    is_template = is_tokenizer_file(name) and "chat_template" in name and name.isprintable()
    # Many models keep their template in the tokenizer's settings.
    is_named = name in (CARD_FILE, GENERATION_FILE, TOKENIZER_SETTINGS)
    return is_template or is_named or is_legal_text(name)


def _read(folder: Path, name: str, signed_sha256: str | None) -> bytes:
    """An edited file is checked, and given in the plain UTF-8 that loaders expect."""
    screen(folder, name)
    path = folder / name
    data = path.read_bytes()
    is_loaded_text = _is_editable(name) and not is_legal_text(name)
    if hashlib.sha256(data).hexdigest() == signed_sha256 or not is_loaded_text:
        return data
    text = decode(read_given(path, MAX_METADATA_BYTES, "The file"))
    if text is None:
        raise FormatError(f"{path} is not UTF-8 text.", "Save it as UTF-8.")
    if "\0" in text:
        raise FormatError(f"{path} is not text.", "Save it as UTF-8.")
    data = text.encode()
    if path.suffix == ".json" and parse_json_object(data, str(path)).get("auto_map"):
        raise FormatError(f"{path} names code, which a package never holds.", "Remove auto_map.")
    return data
