"""Laying a suspect's weights over the vendor's, whatever their names, order and scale.

A *line* is a row or column of a matrix that runs along the residual stream, such as a neuron's
inputs. Reordering neurons, heads, experts or layers, and fusing or splitting matrices, all move
whole lines, so each of the vendor's lines is sought among the suspect's.

Nothing here sees a customer's steps, so however much it searches, a false match is no likelier.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, normalize

from semiopen.vendor_sdk.jobs.progress import Progress
from semiopen.vendor_sdk.sources.matrices import Matrix

_SKETCH = 128  # Lines are compared at this many places.
_PROBES = 8  # This many lines of a matrix are sought everywhere, to learn where the rest are.
_ALIKE = 0.5
_CHUNK = 1024
_TINY = 1e-30


class _View(NamedTuple):
    matrix: Matrix
    is_turned: bool  # Its lines are its columns.

    def lines(self, turn: Tensor | None = None) -> Tensor:
        values = self.matrix.read()
        lines = values.T.contiguous() if self.is_turned else values
        return lines if turn is None else lines @ turn


class _Hit(NamedTuple):
    probe: int  # Our line's number.
    view: _View
    line: int


@dataclass(frozen=True)
class Overlay:
    """One of the vendor's matrices, and the suspect's difference from it where that is `known`."""

    ours: Tensor
    difference: Tensor
    known: Tensor


class Reference:
    """The vendor's matrices. `seed` is secret, so that a thief cannot spoil just what is sought."""

    def __init__(self, matrices: Sequence[Matrix], stem: Sequence[Matrix], seed: int) -> None:
        self.width = Counter(side for m in matrices for side in set(m.shape)).most_common(1)[0][0]
        self._embedding = max(stem, key=lambda m: m.shape[0], default=None)
        self._most_lines = 4 * max(max(m.shape) for m in matrices)
        random = torch.Generator().manual_seed(seed)
        self._places = torch.randperm(self.width, generator=random)[:_SKETCH]
        self._probes: dict[_View, list[int]] = {}
        sketches = []
        for view in self._views(matrices):
            sketch = self.sketch(view.lines())
            chosen = torch.randperm(len(sketch), generator=random)[:_PROBES]
            self._probes[view] = chosen.tolist()
            sketches.append(sketch[chosen])
        self._sketches, self._count = torch.cat(sketches), len(matrices)

    def _views(self, matrices: Sequence[Matrix]) -> Iterator[_View]:
        for matrix in matrices:
            for is_turned, (count, width) in ((False, matrix.shape), (True, matrix.shape[::-1])):
                if width == self.width and count <= self._most_lines:
                    yield _View(matrix, is_turned)

    def sketch(self, lines: Tensor) -> Tensor:
        """Unit vectors that stay the same when any row or column is scaled or changes sign."""
        sizes = lines[:, self._places].abs().sqrt()
        for axis in (0, 1, 0, 1):
            sizes /= sizes.mean(axis, keepdim=True) + _TINY
        return normalize(sizes - sizes.mean(1, keepdim=True))

    def align(self, theirs: Sequence[Matrix], progress: Progress) -> "Alignment":
        found = self._seek(theirs, None, progress)
        if found.count < self._count / 2 and (turn := self._turn(theirs)) is not None:
            found = max(found, self._seek(theirs, turn, progress), key=lambda each: each.count)
        return found

    def _seek(self, theirs: Sequence[Matrix], turn: Tensor | None, tell: Progress) -> "Alignment":
        views, count = list(self._views(theirs)), len(self._sketches)
        best, where = torch.zeros(count), torch.zeros(count, 2, dtype=torch.long)
        for number, view in enumerate(views):
            tell("Matching the matrices" if turn is None else "Matching again", number, len(views))
            scores, lines = _nearest(self._sketches, self.sketch(view.lines(turn)), best)
            is_better = scores > best
            best[is_better] = scores[is_better]
            where[is_better, 0], where[is_better, 1] = number, lines[is_better]
        results = zip(best.tolist(), where.tolist(), strict=True)
        chosen: dict[Matrix, tuple[float, _View, list[_Hit]]] = {}
        for view, probes in self._probes.items():
            each = [(probe, *next(results)) for probe in probes]
            hits = [_Hit(probe, views[n], line) for probe, s, (n, line) in each if s > _ALIKE]
            merit = sum(score**4 for _, score, _ in each)
            # A square matrix has two views, and lines stay whole in only one of them.
            if hits and merit > chosen.get(view.matrix, (0.0,))[0]:
                chosen[view.matrix] = merit, view, hits
        sure = sum(merit > 2 for merit, _, _ in chosen.values())
        return Alignment(
            self, {m: (view, hits) for m, (_, view, hits) in chosen.items()}, turn, sure
        )

    def _turn(self, theirs: Sequence[Matrix]) -> Tensor | None:
        """What undoes a reordering or rotation of the residual stream, as the embedding shows."""
        if self._embedding is None or self._embedding.shape[1] != self.width:
            return None
        tokens = self._embedding.shape[0]
        count, best, turn = min(tokens * 9 // 10, 8 * self.width), 0.8, None
        alike = [m for m in theirs if m.shape[1] == self.width and m.shape[0] >= tokens * 9 // 10]
        for matrix in sorted(alike, key=lambda m: abs(m.shape[0] - tokens))[:3]:
            ours, other = (normalize(each.read(count)) for each in (self._embedding, matrix))
            left, _, right = torch.linalg.svd((other.T @ ours).double())
            rotation = (left @ right).float()
            if (fit := cosine_similarity(other @ rotation, ours).mean().item()) > best:
                is_reordering = bool((rotation.abs().amax(1) > 0.9).all())
                best, turn = fit, rotation.round() if is_reordering else rotation
        return None if turn is None or turn.equal(torch.eye(self.width)) else turn


@dataclass(frozen=True)
class Alignment:
    reference: Reference
    hits: dict[Matrix, tuple[_View, list[_Hit]]]
    turn: Tensor | None
    count: int  # Of the vendor's matrices that were clearly found.

    def overlay(self, matrix: Matrix) -> Overlay | None:
        if matrix not in self.hits:
            return None
        view, hits = self.hits[matrix]
        ours = view.lines()
        parts = [each.lines(self.turn) for each in dict.fromkeys(hit.view for hit in hits)]
        start, *others = {hit.line - hit.probe for hit in hits}
        is_whole = len(parts) == 1 and 0 <= start <= len(parts[0]) - len(ours)
        if is_whole and not others and len(hits) > _PROBES / 2:
            theirs = parts[0][start : start + len(ours)]
        else:
            sketch = self.reference.sketch
            scores, lines = _nearest(sketch(ours), torch.cat([sketch(part) for part in parts]))
            theirs = torch.cat(parts)[lines] * (scores > _ALIKE)[:, None]
        known = theirs != 0  # A pruned weight says nothing.
        squares = ours.square() * known
        difference = _unscaled(theirs, ours, squares) - ours
        known &= difference.isfinite()  # Nor does one for which no scale was found.
        difference = difference.nan_to_num_(0, 0, 0) * known
        is_alike = difference.square().sum(1) < (squares * known).sum(1)
        if is_alike.sum() < max(_PROBES, len(ours) / 10):
            return None
        tensors = ours, difference * is_alike[:, None], known & is_alike[:, None]
        return Overlay(*(each.T if view.is_turned else each for each in tensors))


def _nearest(sought: Tensor, among: Tensor, to_beat: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each sketch's best score, and which line has it if that beats `to_beat`."""
    best, lines = torch.empty(len(sought)), torch.zeros(len(sought), dtype=torch.long)
    for start in range(0, len(sought), _CHUNK):
        part = slice(start, start + _CHUNK)
        scores = sought[part] @ among.T
        best[part] = scores.amax(1)  # Many times faster than finding its place.
        wanted = best[part] > (-1 if to_beat is None else to_beat[part])
        lines[part][wanted] = torch.from_numpy(scores[wanted].numpy().argmax(1))
    return best, lines


def _unscaled(theirs: Tensor, ours: Tensor, squares: Tensor) -> Tensor:
    """Divided by the scale of each line and channel, as alternating least squares finds them."""
    products = theirs * ours
    channels = products[(products != 0).sum(1).argmax()].sign()
    for _ in range(2):  # Signs first, so that weights which were not scaled come out exact.
        channels = ((products @ channels).sign() @ products).sign()
    for _ in range(6):
        lines = products @ channels / (squares @ channels.square() + _TINY)
        channels = lines @ products / (lines.square() @ squares + _TINY)
    return theirs / (lines[:, None] * channels)
