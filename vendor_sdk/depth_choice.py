"""The three ways in which `pack` gets its depth: as given, from SOLID, or from an audit."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath
from semiopen.formats.manifest import Audit, NoDepthError, Selection
from semiopen.vendor_sdk.audit import settings as audit_settings
from semiopen.vendor_sdk.audit.donors import untried_bases
from semiopen.vendor_sdk.lineage import Floor
from semiopen.vendor_sdk.progress import Progress
from semiopen.vendor_sdk.solid import selection
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint


@dataclass(frozen=True)
class Depth:
    layers: int
    selection: Selection | None = None
    audit: Audit | None = None


class DepthChoice:
    """Checks its options, and reads their files, before any model is fetched."""

    def __init__(
        self,
        *,
        layers: int | None,
        epsilon: float | None,
        data: StrPath | Sequence[StrPath],
        exact: bool,
        max_samples: int | None,
        max_recovery: float | None,
        device: str | None,
        audit_options: Mapping[str, Any],
    ) -> None:
        self._layers, self._limit = layers, max_recovery
        self._audit: audit_settings.Settings | None = None
        self._solid: selection.Settings | None = None
        asks_for_solid = epsilon is not None or exact or max_samples is not None
        if max_recovery is not None:
            if asks_for_solid:
                raise SemiOpenError(
                    "max_recovery chooses the depth, so epsilon, exact and max_samples would do "
                    "nothing.",
                    "Give one or the other.",
                )
            self._audit = audit_settings.Settings.read(
                data=data, device=device, max_recovery=max_recovery, **audit_options
            )
            if self._audit.ranks.count > 1:
                raise SemiOpenError(
                    "pack runs in one process.",
                    "Run `semiopen audit` in several, into OUTPUT-audit, and pack will reuse it.",
                )
        elif audit_options:
            raise SemiOpenError(
                f"{min(audit_options)} is for an audit, and would do nothing without max_recovery."
            )
        elif layers is None:
            self._solid = selection.Settings.read(epsilon, data, exact, max_samples, device)
        elif asks_for_solid or data:
            raise SemiOpenError(
                "layers fixes the depth, so epsilon, data, exact and max_samples would do nothing.",
                "Give one or the other.",
            )

    def decide(
        self,
        checkpoint: Checkpoint,
        package: Path,
        floor: Floor,
        hub_options: Mapping[str, Any],
        progress: Progress,
    ) -> Depth:
        if self._audit and self._limit is not None:
            from semiopen.vendor_sdk.audit.bench import open_bench
            from semiopen.vendor_sdk.audit.campaign import Campaign
            from semiopen.vendor_sdk.audit.depth import audited_depth

            folder = package.with_name(f"{package.name}-audit")
            with open_bench(checkpoint, self._audit, folder, hub_options, progress) as bench:
                layers, audit = audited_depth(
                    Campaign(bench), self._limit, self._layers, floor.layers
                )
            return Depth(layers, audit=audit)
        for warning in untried_bases(checkpoint, []):
            warnings.warn(warning, SemiOpenWarning, stacklevel=3)
        if self._solid is None:
            return Depth(self._layers or 0)
        chosen = selection.select_depth(checkpoint, self._solid, progress)
        if chosen.layers is None:
            raise NoDepthError(chosen)
        return Depth(floor.lift(chosen.layers), chosen)
