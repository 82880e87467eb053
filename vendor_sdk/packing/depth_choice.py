"""The three ways in which `pack` gets its depth: as given, from SOLID, or from an audit."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.package.manifest import Audit, NoDepthError, Selection
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.audit.attacks.donors import untried_bases
from semiopen.vendor_sdk.audit.settings import AuditOptions, AuditSettings
from semiopen.vendor_sdk.jobs.progress import Progress
from semiopen.vendor_sdk.packing.lineage import Floor
from semiopen.vendor_sdk.packing.selecting import CheckedSelection, with_table
from semiopen.vendor_sdk.solid.selection import SolidSettings, select_depth
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint


@dataclass(frozen=True)
class Fixed:
    layers: int


@dataclass(frozen=True)
class Solid:
    settings: SolidSettings


@dataclass(frozen=True)
class Audited:
    settings: AuditSettings
    limit: float
    only: int | None  # The one depth to try.


Depth = Fixed | Solid | Audited


@dataclass(frozen=True)
class ChosenDepth:
    layers: int
    selection: Selection | None = None
    audit: Audit | None = None
    checked: CheckedSelection | None = None


def read_depth(
    layers: int | None,
    epsilon: float | None,
    exact: bool,
    max_samples: int | None,
    options: AuditOptions,
) -> Depth:
    """Check the options, and read their files, before any model is fetched."""
    asks_for_solid = epsilon is not None or exact or max_samples is not None
    if options.max_recovery is not None:
        if asks_for_solid:
            raise SemiOpenError(
                "max_recovery chooses the depth, so epsilon, exact and max_samples would do "
                "nothing.",
                "Give one or the other.",
            )
        settings = AuditSettings(options)
        if settings.ranks.count > 1:
            raise SemiOpenError(
                "pack runs in one process.",
                "Run `semiopen audit` in several, into OUTPUT-audit, and pack will reuse it.",
            )
        return Audited(settings, options.max_recovery, layers)
    if layers is None:
        return Solid(SolidSettings.read(epsilon, options.data, exact, max_samples, options.device))
    if asks_for_solid or options.data:
        raise SemiOpenError(
            "layers fixes the depth, so epsilon, data, exact and max_samples would do nothing.",
            "Give one or the other.",
        )
    return Fixed(layers)


def choose_depth(
    depth: Depth, checkpoint: Checkpoint, package: Path, floor: Floor, hub: Hub, progress: Progress
) -> ChosenDepth:
    if isinstance(depth, Audited):
        # Imported late, since packing without an audit has no use for them.
        from semiopen.vendor_sdk.audit.running.campaign import Campaign
        from semiopen.vendor_sdk.audit.running.context import open_context
        from semiopen.vendor_sdk.audit.studies.depth_search import audited_depth

        folder = package.with_name(f"{package.name}-audit")
        with open_context(checkpoint, depth.settings, folder, hub, progress) as context:
            layers, audit = audited_depth(Campaign(context), depth.limit, depth.only, floor.layers)
        return ChosenDepth(layers, audit=audit)
    for warning in untried_bases(checkpoint, []):
        warnings.warn(warning, SemiOpenWarning, stacklevel=3)
    if isinstance(depth, Fixed):
        return ChosenDepth(depth.layers)
    selection = select_depth(checkpoint, depth.settings, progress)
    if selection.layers is None:
        deepest = len(selection.depths)
        raise NoDepthError(with_table(selection, checkpoint, depth.settings, deepest, progress))
    layers = floor.lift(selection.layers)
    checked = with_table(selection, checkpoint, depth.settings, layers, progress)
    return ChosenDepth(layers, selection, checked=checked)
