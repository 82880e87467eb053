"""`mark`: one customer's copy of a package, with a faint keyed pattern in its open layers."""

import functools
import hashlib
import math
import re
import secrets
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from semiopen.formats.documents import Label, Record
from semiopen.formats.errors import SemiOpenError, SemiOpenWarning, UnsupportedModelError
from semiopen.formats.files import StrPath, open_regular, sha256_file
from semiopen.formats.package.file_faults import SIGN_AGAIN, Fault, changed_files, refuse_faults
from semiopen.formats.package.manifest import Manifest
from semiopen.formats.package.signed import INDEX_FILE, SignedPackage
from semiopen.formats.package.tensor_files import (
    TensorSource,
    TensorSpec,
    read_header_bytes,
    tensors_in,
)
from semiopen.runtime.packages.staging import copy_signed
from semiopen.runtime.packages.verification import open_vendors_package
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.keys.customer_names import same_customer
from semiopen.vendor_sdk.keys.keyring import Keyring
from semiopen.vendor_sdk.keys.mark_records import SECRET_PREFIX, MarkRecord
from semiopen.vendor_sdk.keys.records import StoreContents
from semiopen.vendor_sdk.marking.pattern import FLOATS, SCHEME, OpenLayers, Pattern, label_of, moved
from semiopen.vendor_sdk.packing.rekeying import copy_folder, copy_under_new_seal
from semiopen.vendor_sdk.plain_files.card import CARD_FILE, note_marked

_SPACING = 64
# A trace's strength comes from the number of carriers, so a very small model has them closer.
_PARAMETERS_PER_SPACING = 2_000_000
_MIN_CARRIERS = 256


@dataclass(frozen=True)
class MarkResult:
    """This describes the copy that `mark` wrote.

    Attributes:
        output: This is the copy's folder.
        manifest: This is the copy's manifest, with its own seal's id.
        customer: This is the name by which `trace` reports the copy.
        layers: These open layers, counted from 0, carry the mark.
    """

    output: Path
    manifest: Manifest
    customer: str
    layers: list[int]


class _Customer(Record):
    customer: Label


def mark(
    package: StrPath,
    output: StrPath | None = None,
    *,
    customer: str,
    passphrase_file: StrPath | None = None,
    progress: Progress = silent,
) -> MarkResult:
    """Write one customer's copy of a package, by which `trace` can name them if it leaks.

    The copy has a new seal, and its open layers carry a faint pattern that is drawn from a secret
    in this home's key store, so back that up. Its package id stays, and so adapters fit every copy.
    A customer always gets the same pattern in the same weights.

    Args:
        package: This is the folder of an unmarked package whose key this home holds. Keep it to
            yourself, since `trace` needs it.
        output: This is a new folder for the copy. It defaults to `<package>-<customer>`.
        customer: This is your name for the customer, as in their licence.
        passphrase_file: This file holds the key store's passphrase, if it has one.
        progress: This is called with a step's description, the units done and the units in all.
    """
    name = _Customer.from_fields({"customer": customer.strip()}, "The customer's name").customer
    signed = open_vendors_package(package, "mark")
    folder = copy_folder(signed, output, re.sub(r"\W+", "-", name).strip("-")[:40] or "marked")
    keyring = Home(passphrase_file=passphrase_file).keyring
    source_sha256 = unmarked_weights(keyring, signed, "mark")
    refuse_faults(signed.folder, _changed(signed, INDEX_FILE))
    open_layers = OpenLayers(signed)
    spacing = _spacing(signed.manifest)
    layers = _layers_to_mark(signed, open_layers, spacing)
    record = _record_for(keyring, name, source_sha256, spacing)
    pattern = Pattern.of(record, keyring.read().secrets)
    rewrite = functools.partial(_write_marked, signed, open_layers, pattern)
    edits: dict[str, Callable[[Path], str]] = dict.fromkeys(open_layers.files, rewrite)
    edits[CARD_FILE] = functools.partial(_write_card, signed)
    manifest = copy_under_new_seal(signed, folder, keyring, progress, edits, record)
    return MarkResult(folder, manifest, record.customer, layers)


def unmarked_weights(keyring: Keyring, package: SignedPackage, command: str) -> str:
    """The digest by which this home knows the weights of a package that has no mark."""
    seal = keyring.seal(package.manifest.seal_id)[0]
    if record := keyring.catalog().marks.get(seal.seal_id):
        raise SemiOpenError(
            f"{package.folder} is {record.customer}'s marked copy, and {command} needs the "
            "unmarked package.",
            "Give the folder that `semiopen pack` wrote. If it is lost, pack its source again.",
        )
    return seal.source_sha256


def _changed(package: SignedPackage, name: str) -> list[Fault]:
    return changed_files(package.folder, {name: package.digests[name]}, "signed", SIGN_AGAIN)


def _spacing(manifest: Manifest) -> int:
    most = max(1, manifest.total_parameters // _PARAMETERS_PER_SPACING)
    return min(_SPACING, 1 << most.bit_length() - 1)


def _layers_to_mark(package: SignedPackage, open_layers: OpenLayers, spacing: int) -> list[int]:
    specs: list[TensorSpec] = []
    for name in open_layers.files:
        try:
            with open_regular(package.folder / name) as file:
                specs += [tensor.spec for tensor in tensors_in(file.fileno(), name).values()]
        except (SemiOpenError, OSError):
            refuse_faults(package.folder, _changed(package, name))
            raise
    usable = [s for s in specs if s.dtype in FLOATS and open_layers.layer_of(s) is not None]
    is_quantised = any(s.dtype not in FLOATS and len(s.shape) > 1 for s in specs)
    if sum(math.prod(spec.shape) for spec in usable) // spacing < _MIN_CARRIERS:
        raise UnsupportedModelError(
            f"{package.folder} has too few open weights in bf16, fp16 or fp32 to carry a mark.",
            "Pack the unquantised model, and mark that." if is_quantised else "Seal fewer layers.",
        )
    if is_quantised:
        message = "Some matrices are quantised and cannot carry a mark, so only the others do."
        warnings.warn(message, SemiOpenWarning, stacklevel=3)
    return sorted({layer for s in usable if (layer := open_layers.layer_of(s)) is not None})


def _record_for(keyring: Keyring, customer: str, source_sha256: str, spacing: int) -> MarkRecord:
    """With two patterns, a customer could compare them, so an earlier one is used again."""
    contents, now = keyring.read(), int(time.time())
    for record in contents.catalog.marks.values():
        if record.spacing == spacing and same_customer(record.customer, customer):
            return record.model_copy(update={"source_sha256": source_sha256, "created": now})
    if not any(name.startswith(SECRET_PREFIX) for name in contents.secrets):
        new = {SECRET_PREFIX + secrets.token_hex(16): secrets.token_bytes(32)}
        contents = keyring.merge(StoreContents(secrets=new))
    return MarkRecord(
        customer=customer,
        source_sha256=source_sha256,
        # The store keeps its order, so two runs that each made a secret agree on the first.
        secret=next(name for name in contents.secrets if name.startswith(SECRET_PREFIX)),
        scheme=SCHEME,
        spacing=spacing,
        created=now,
    )


def _write_card(package: SignedPackage, copy: Path) -> str:
    if CARD_FILE in package.digests:
        copy_signed(package, CARD_FILE, copy.parent, SIGN_AGAIN)
    note_marked(copy.parent)
    return sha256_file(copy)


def _write_marked(package: SignedPackage, layers: OpenLayers, pattern: Pattern, copy: Path) -> str:
    """Checks the very bytes that it reads, and returns the digest of those that it wrote."""
    read, written = hashlib.sha256(), hashlib.sha256()
    with open_regular(package.folder / copy.name) as source, copy.open("xb") as file:
        header = read_header_bytes(source.fileno(), copy.name)
        read.update(header)
        written.update(header)
        file.write(header)
        for tensor in tensors_in(source.fileno(), copy.name).values():
            spec = tensor.spec
            is_marked = spec.dtype in FLOATS and layers.layer_of(spec) is not None
            for index, piece in enumerate(_matrices(tensor) if is_marked else tensor.pieces()):
                read.update(piece)
                if is_marked:
                    _mark_matrix(piece, spec, label_of(tensor, index), pattern)
                written.update(piece)
                file.write(piece)
    if read.hexdigest() != package.digests[copy.name]:
        changed = Fault(f"{copy.name} changed as it was read.", SIGN_AGAIN)
        refuse_faults(package.folder, _changed(package, copy.name) or [changed])
    return written.hexdigest()


def _matrices(tensor: TensorSource) -> Iterator[memoryview]:
    count = math.prod(tensor.spec.shape[:-2])
    for index in range(count):
        piece = np.empty(tensor.spec.nbytes // count, np.uint8).data
        tensor.read(piece, index * len(piece))
        yield piece


def _mark_matrix(data: memoryview, spec: TensorSpec, label: bytes, pattern: Pattern) -> None:
    is_bf16 = spec.dtype == "BF16"  # numpy has no such type, but it is the top half of an fp32.
    weights = np.frombuffer(data, {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}[spec.dtype])
    places = pattern.carriers(label, len(weights))
    stored = weights[places]
    values = (stored.astype("u4") << 16).view("f4") if is_bf16 else stored.astype("f4")
    values = moved(values, pattern.steps(label, len(places)), spec.dtype)
    weights[places] = values.view("u4") >> 16 if is_bf16 else values
