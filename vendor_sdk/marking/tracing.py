"""`trace`: whose copy leaked weights came from, and whether they came from this model at all."""

import hashlib
import math
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from semiopen.formats.errors import SemiOpenWarning, SignerError, UnsupportedModelError
from semiopen.formats.files import StrPath, open_regular
from semiopen.formats.package.file_faults import changed_files, refuse_faults
from semiopen.formats.package.signed import INDEX_FILE, SignedPackage
from semiopen.formats.package.tensor_files import TensorSource, tensors_in
from semiopen.runtime.hub.options import Hub, HubOptions
from semiopen.runtime.packages.verification import open_vendors_package
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.marking.alignment import Overlay, Reference
from semiopen.vendor_sdk.marking.marking import unmarked_weights
from semiopen.vendor_sdk.marking.pattern import (
    FLOATS,
    MIN_SIDE,
    STEPS_DEVIATION,
    OpenLayers,
    Pattern,
    label_of,
    step_sizes,
)
from semiopen.vendor_sdk.sources.leaks import open_leak
from semiopen.vendor_sdk.sources.location import split_revision
from semiopen.vendor_sdk.sources.matrices import Matrix, matrices_of

MAX_FALSE_MATCH = 1e-9

_MATRICES_PER_LAYER = 32  # Of a mixture of experts, which has far more than a trace needs.
_SAME = 5e-4  # A change of dtype moves a matrix less than this, and training moves it more.
# No matrix counts for more than one with ten times its mark in noise, or a few clean ones, be they
# unmarked or an accomplice's, would drown the rest.
_MOST_TRUST = 0.1
_PACK_AGAIN = "Pack the same source again, and trace against that."


@dataclass(frozen=True)
class Match:
    """A customer whose mark the suspect carries.

    Attributes:
        customer: This is the name that `mark` was given.
        z: This is the mark's strength in the suspect, in standard deviations of chance.
        false_match_bound: If no innocent customer's copy went into the suspect, the chance that
            any of them would score this high is at most this. It is never given as below 1e-300.
    """

    customer: str
    z: float
    false_match_bound: float


@dataclass(frozen=True)
class TraceResult:
    """This says what `trace` found.

    Attributes:
        matches: These customers are named, the strongest first. Each has a bound below 1e-9.
        descends: This is true if the suspect comes from the package's weights, and false if it
            does not seem to. It is None if they are akin, but may only share an ancestor, or if
            nothing matched and a part of the suspect could not be read.
        distance: This is the suspect's difference from the package in the matrices that matched,
            as a share of their size. It is None if none matched.
        layers: These layers of the package, counted from 0, were found in the suspect and used.
        files: These files of the suspect were read.
        customers: This many customers have a marked copy of these weights, and all were tried.
        next_z: This is the highest z of a customer who is not named, if there is one.
    """

    matches: list[Match]
    descends: bool | None
    distance: float | None
    layers: list[int]
    files: list[str]
    customers: int
    next_z: float | None


def trace(
    suspect: StrPath,
    package: StrPath,
    *,
    base: StrPath | None = None,
    passphrase_file: StrPath | None = None,
    progress: Progress = silent,
    **hub_options: Unpack[HubOptions],
) -> TraceResult:
    """Find whose marked copies leaked weights came from. No code of the suspect's is run.

    Args:
        suspect: This is a folder, a hub repo id, or one file of weights, such as a GGUF file. It
            may hold only a part of a model.
        package: This is the folder of the unmarked package, or of any other with the same weights.
            Its seal may be retired.
        base: Your model was tuned from this one, which is a folder or a repo id that `@REVISION`
            may follow. With it, a descendant of your model is told from another tuning of the base.
        passphrase_file: This file holds the key store's passphrase, if it has one.
        progress: This is called with a step's description, the units done and the units in all.
        **hub_options: These are the hub's keywords, such as the suspect's `revision`.
    """
    hub, signed = Hub(**hub_options), open_vendors_package(package, "trace")
    keyring = Home(passphrase_file=passphrase_file).keyring
    source_sha256 = unmarked_weights(keyring, signed, "trace")
    seal, key = keyring.seal(signed.manifest.seal_id)
    if seal.manifest_sha256 != signed.manifest_sha256:
        raise SignerError(f"{signed.folder} is not the package that this home made with its seal.")
    contents = keyring.read()
    records = [r for r in contents.catalog.marks.values() if r.source_sha256 == source_sha256]
    patterns = {Pattern.of(record, contents.secrets): record.customer for record in records}
    if not patterns:
        message = "This home knows of no marked copy of these weights, so nobody can be named."
        warnings.warn(message, SemiOpenWarning, stacklevel=2)
    seed = hashlib.sha256(b"semiopen trace\n" + key).digest()
    with ExitStack() as files:
        layers, stem = _own_matrices(signed, seed, files)
        leak = open_leak(suspect, hub, files, MIN_SIDE)
        bases = None
        if base is not None:
            name, revision = split_revision(base)
            bases = open_leak(name, replace(hub, revision=revision), files, MIN_SIDE).matrices
        progress("Reading the package", 0, 1)
        reference = Reference(list(layers), stem, int.from_bytes(seed[:7]))
        alignment = reference.align(leak.matrices, progress)
        of_base = reference.align(bases, progress) if bases else None
        evidence, kinship, used = _Evidence(list(patterns)), _Kinship(), set()
        for done, (matrix, own) in enumerate(layers.items()):
            progress("Looking for marks", done, len(layers))
            if overlay := alignment.overlay(matrix):
                used.add(own.layer)
                kinship.add(overlay, of_base.overlay(matrix) if of_base else None)
                if own.label:
                    evidence.add(own.label, overlay)
    matches, next_z = _verdict({p: evidence.z(p) for p in patterns}, patterns)
    descends = True if matches else kinship.descends(leak.is_all_read)
    count, distance = len(set(patterns.values())), kinship.distance
    return TraceResult(matches, descends, distance, sorted(used), leak.files, count, next_z)


class _Own(NamedTuple):
    layer: int
    label: bytes | None  # None for a quantised matrix, which has no mark.


def _own_matrices(
    package: SignedPackage, seed: bytes, files: ExitStack
) -> tuple[dict[Matrix, _Own], list[Matrix]]:
    """The open layers' matrices, and those of the stem."""

    def require_unchanged(names: Sequence[str]) -> None:
        digests = {name: package.digests[name] for name in names}
        refuse_faults(package.folder, changed_files(package.folder, digests, "signed", _PACK_AGAIN))

    require_unchanged([INDEX_FILE])
    open_layers = OpenLayers(package)
    require_unchanged(open_layers.files)
    tensors: dict[str, TensorSource] = {}
    for name in open_layers.files:
        tensors |= tensors_in(
            files.enter_context(open_regular(package.folder / name)).fileno(), name
        )
    by_layer, stem = defaultdict(list), []
    for matrix in matrices_of(tensors, MIN_SIDE):
        if (layer := open_layers.layer_of(tensors[matrix.name].spec)) is not None:
            by_layer[layer].append(matrix)
        elif matrix.name in package.manifest.stem_tensors:
            stem.append(matrix)
    if not by_layer:
        raise UnsupportedModelError(f"{package.folder} has no open layers that could carry a mark.")

    def rank(matrix: Matrix) -> tuple[bool, bytes]:
        lot = hashlib.sha256(seed + f"{matrix.index} {matrix.name}".encode()).digest()
        return tensors[matrix.name].spec.dtype not in FLOATS, lot

    def label(tensor: TensorSource, index: int) -> bytes | None:
        return label_of(tensor, index) if tensor.spec.dtype in FLOATS else None

    return {
        matrix: _Own(layer, label(tensors[matrix.name], matrix.index))
        for layer in sorted(by_layer)
        for matrix in sorted(by_layer[layer], key=rank)[:_MATRICES_PER_LAYER]
    }, stem


class _Evidence:
    """Each carrier casts a vote x, which is fixed before any customer's steps s are drawn.

    For a customer whose copy did not go into the suspect, each s is a sum of fair signs on which x
    does not depend. So z = sum(x s) / (|x| sd(s)) has P(z >= t) <= exp(-t^2 / 2), by Hoeffding.
    """

    def __init__(self, patterns: Sequence[Pattern]) -> None:
        self._groups: dict[tuple[bytes, int], list[Pattern]] = defaultdict(list)
        for pattern in patterns:
            self._groups[pattern.carrier_key, pattern.spacing].append(pattern)
        self._sums, self._squares = dict.fromkeys(patterns, 0.0), dict.fromkeys(patterns, 0.0)

    def add(self, label: bytes, overlay: Overlay) -> None:
        for group in self._groups.values():
            places = group[0].carriers(label, overlay.ours.numel())
            votes = _votes(overlay, np.divmod(places, overlay.ours.shape[1]))
            square = float(votes @ votes) * STEPS_DEVIATION**2
            for pattern in group:
                steps = pattern.steps(label, len(votes))
                self._sums[pattern] += float(votes @ steps.astype(np.float64))
                self._squares[pattern] += square

    def z(self, pattern: Pattern) -> float:
        return self._sums[pattern] / (math.sqrt(self._squares[pattern]) or 1)


def _votes(
    overlay: Overlay, at: tuple[NDArray[np.int64], NDArray[np.int64]]
) -> NDArray[np.float64]:
    """Each carrier's difference, weighted by its step and by the noise in its row and column."""
    squares, known = overlay.difference.square(), overlay.known
    rows, columns = ((squares.sum(a) / known.sum(a).clamp(min=1)).double().numpy() for a in (1, 0))
    marks = step_sizes(overlay.ours.numpy()[at]).astype(np.float64) * STEPS_DEVIATION
    with np.errstate(all="ignore"):
        noise = np.sqrt(rows[at[0]] * columns[at[1]] / float(squares.sum() / known.sum()))
        noise = np.fmax(noise, marks)
        votes = np.clip(overlay.difference.numpy()[at] / noise, -3, 3)
        votes *= np.minimum(marks / noise, _MOST_TRUST)
    return np.where(np.isfinite(votes), votes, 0)


def _verdict(
    scores: Mapping[Pattern, float], names: Mapping[Pattern, str]
) -> tuple[list[Match], float | None]:
    """The matches and the best of the rest. Each pattern is tried once, so their number is all."""
    best: dict[str, float] = {}
    for pattern in sorted(scores, key=lambda pattern: -scores[pattern]):
        best.setdefault(names[pattern], scores[pattern])
    matches: list[Match] = []
    for customer, z in best.items():
        bound = max(math.exp(math.log(len(scores)) - max(z, 0) ** 2 / 2), 1e-300)
        if not bound < MAX_FALSE_MATCH:
            return matches, z
        matches.append(Match(customer, z, bound))
    return matches, None


class _Kinship:
    """Being alike proves only a common ancestor. Descent shows in the vendor's own training."""

    def __init__(self) -> None:
        self._size = self._difference = self._farthest = self._training = self._undone = 0.0
        self._has_base = False

    def add(self, overlay: Overlay, base: Overlay | None) -> None:
        size = (overlay.ours * overlay.known).square().sum().item()
        difference = overlay.difference.square().sum().item()
        self._size, self._difference = self._size + size, self._difference + difference
        self._farthest = max(self._farthest, math.sqrt(difference / size))
        if base:
            self._has_base = True
            self._training += (base.difference * overlay.known).square().sum().item()
            self._undone += (base.difference * overlay.difference).sum().item()

    @property
    def distance(self) -> float | None:
        return math.sqrt(self._difference / self._size) if self._size else None

    def descends(self, is_all_read: bool) -> bool | None:
        if not self._size:
            return False if is_all_read else None
        if not self._has_base:
            return self._farthest < _SAME or None
        if self._training < self._size * _SAME**2:  # What was found is the base's as much as ours.
            return None
        return self._undone < self._training / 2
