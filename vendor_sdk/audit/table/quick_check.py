"""The plain table, which is cheap enough to score wherever SOLID runs."""

from collections.abc import Sequence
from contextlib import closing

from semiopen.vendor_sdk.audit.attacks import token_rows
from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.audit.attacks.stand_ins import StandIn
from semiopen.vendor_sdk.audit.scores import HeldOut
from semiopen.vendor_sdk.audit.table.questions import plan_questions
from semiopen.vendor_sdk.audit.table.survey import Survey
from semiopen.vendor_sdk.audit.table.token_table import Table
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.jobs.ranks import Ranks
from semiopen.vendor_sdk.samples import default_samples
from semiopen.vendor_sdk.solid.selection import SolidSettings
from semiopen.vendor_sdk.solid.stopping import FIRST_LOOK
from semiopen.vendor_sdk.sources.checkpoint import Checkpoint

_ROW_LENGTH = 128
_MOST_SCORED_TOKENS = 2048
_CONTEXTS = 2


def table_ratios(
    checkpoint: Checkpoint, settings: SolidSettings, depths: Sequence[int], progress: Progress
) -> tuple[list[float | None], int]:
    """The ratio at each depth, and the query tokens that the whole table costs.

    A ratio is None unless the model itself is clearly above chance.

    It scores no more samples than SOLID does at its first look, and once for each three of SOLID's
    passes. There is no text to fit corrections to, so it is weaker than `audit`'s table.
    """
    config, ranks = checkpoint.config, settings.ranks or Ranks(str(settings.device), alone=True)
    length = min(_ROW_LENGTH, getattr(config, "max_position_embeddings", None) or _ROW_LENGTH)
    encoder = token_rows.Encoder(checkpoint.tokenizer(), config.vocab_size, length)
    usual = token_rows.shuffled_pieces(default_samples())
    pieces = (token_rows.shuffled_pieces(settings.samples) or usual)[:FIRST_LOOK]
    rows, _ = token_rows.hold_out(encoder, pieces, _MOST_SCORED_TOKENS, from_queries=False)
    # Contexts are only a few words each, but even those are kept from what is scored.
    text = [encoder.encode(piece) for piece in usual[FIRST_LOOK : 2 * FIRST_LOOK]]
    budget = _CONTEXTS * (config.vocab_size + length)
    questions = plan_questions(encoder, text, budget, most_text=0, most_contexts=_CONTEXTS)

    progress("Scoring a thief's table", 0, len(depths) + 1)
    victim = Victim(checkpoint, settings.device)
    held_out, ratios = HeldOut(rows, victim, ranks), []
    with closing(Survey(victim, questions, depths, None, silent)) as survey:
        for done, depth in enumerate(depths, 1):
            progress("Scoring a thief's table", done, len(depths) + 1)
            replica = StandIn(range(depth), Table(survey, depth, rows)).install(victim.copy())
            score = held_out.score(replica).benchmark
            ratios.append(None if score.corrected is None else score.ratio)
    return ratios, questions.tokens
