"""`select`: SOLID's depth, with what a thief's table makes of it."""

import shlex
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Unpack

from semiopen.formats.errors import SemiOpenWarning, SourceError
from semiopen.formats.files import StrPath
from semiopen.formats.package.manifest import MEASURED, Selection
from semiopen.runtime.hub.options import Hub, HubOptions
from semiopen.vendor_sdk.audit.attacks.donors import base_warning
from semiopen.vendor_sdk.audit.table.quick_check import table_ratios
from semiopen.vendor_sdk.home.audits import MOST
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.jobs.ranks import Ranks
from semiopen.vendor_sdk.sealing.opening import open_if_sealable
from semiopen.vendor_sdk.solid.selection import DEFAULT_EPSILON, SolidSettings, select_depth
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint
from semiopen.vendor_sdk.sources.finding import find_source


class CheckedSelection(Selection):
    """For the vendor alone. A manifest holds the plain selection, since customers read it."""

    table_ratio: list[float | None]  # From one layer up. None where there is no share to give.
    table_queries: int

    def __eq__(self, other: object) -> bool:
        """It equals the plain selection in the manifest of the same choice."""
        if type(other) is Selection:
            return dict(other).items() <= dict(self).items()
        return super().__eq__(other)


def select(
    source: StrPath,
    *,
    epsilon: float = DEFAULT_EPSILON,
    data: StrPath | Sequence[StrPath] = (),
    exact: bool = False,
    max_samples: int | None = None,
    device: str | None = None,
    base: StrPath | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **hub_options: Unpack[HubOptions],
) -> CheckedSelection:
    """Choose by SOLID how many of a model's bottom layers to seal. This writes nothing.

    SOLID draws the bottom layers at random and measures the model's loss on text, which it calls
    distillation difficulty (DD). It takes the fewest layers whose DD nears the loss of a wholly
    random model. DD is only a proxy for protection, so a thief's table is scored beside it, and
    there is a warning if that keeps most of the model. Under torchrun, every process must call
    this, and each gets the answer.

    Args:
        source: This is the plaintext model's folder, or its repo id on a hub.
        epsilon: DD may stay below the random model's loss by this share, from 0 up to 1.
            The default is 0.05.
        data: These files hold the text to score. By default model-written samples are scored.
        exact: If true, every sample is scored. Otherwise scoring stops once a depth is settled.
        max_samples: A depth that is still unsettled after this many samples is passed over. The
            default is 512.
        device: Torch computes here, such as on `"cuda:0"`. The default is a GPU, if there is one.
        base: If the source is a LoRA adapter, it is merged into this model, in place of the one
            that it names. This is a folder or a repo id, which `@REVISION` may follow.
        trust_remote_code: If true, a tokenizer that is the source's own code is run.
        progress: This is called with a step's description, the units done and the units in all.
        **hub_options: These say how a repo is fetched. They are `revision`, `token`, `endpoint`,
            `cache_dir`, `local_files_only` and `force_download`, as in transformers.

    Returns:
        The result has each depth's score. Its `layers` is the choice, or None if none qualifies.
        Its `table_ratio` lists, like `dd`, the share of next-token accuracy that the table keeps at
        each depth, and `table_queries` is what that table costs in query tokens.
    """
    settings = SolidSettings.read(epsilon, data, exact, max_samples, device)
    ranks = Ranks(device)
    settings = replace(settings, device=ranks.device, ranks=ranks)
    quiet = warnings.catch_warnings(action="ignore", category=SemiOpenWarning)
    with (
        nullcontext() if ranks.is_main else quiet,
        find_source(source, Hub(**hub_options), trust_remote_code, base) as found,
        open_if_sealable(found) as checkpoint,
    ):
        progress = progress if ranks.is_main else silent
        chosen = select_depth(checkpoint, settings, progress)
        checked = with_table(chosen, checkpoint, settings, len(chosen.depths), progress)
        if chosen.layers:
            warn_of_table(checked, source)
            warn_of_base(checkpoint, chosen.layers)
        return checked


def warn_of_base(checkpoint: Checkpoint, depth: int) -> None:
    if warning := base_warning(checkpoint, depth):
        warnings.warn(warning, SemiOpenWarning, stacklevel=3)


def with_table(
    chosen: Selection,
    checkpoint: Checkpoint,
    settings: SolidSettings,
    deepest: int,
    progress: Progress,
) -> CheckedSelection:
    try:
        ratios, queries = table_ratios(checkpoint, settings, range(1, deepest + 1), progress)
    except SourceError as error:  # The table's text can hold tokens that SOLID's did not.
        warnings.warn(f"A thief's table was not scored. {error}", SemiOpenWarning, stacklevel=3)
        ratios, queries = [None] * deepest, 0
    return CheckedSelection(**dict(chosen), table_ratio=ratios, table_queries=queries)


def warn_of_table(
    checked: CheckedSelection, source: StrPath, first: str = "", options: Sequence[str] = ()
) -> None:
    """If it keeps most of the model at the last depth scored. `options` complete the command."""
    depth, ratio = len(checked.table_ratio), checked.table_ratio[-1]
    if ratio is not None and ratio > MOST:
        words = ["semiopen", "pack", str(source), "--max-recovery", str(MOST), "--attack", "table"]
        warnings.warn(
            f"Sealing {depth} layer{'s' * (depth > 1)} does not protect this model: with a lookup "
            f"table, {checked.table_queries:,} query tokens and no training, a thief keeps "
            f"{ratio:.0%} of {MEASURED['ratio']}. To seal by measurement instead, {first}"
            f"add any other options of yours to this and run: {shlex.join([*words, *options])}",
            SemiOpenWarning,
            stacklevel=3,
        )
