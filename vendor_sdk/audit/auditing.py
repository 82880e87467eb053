"""`audit` and `study`: attacking a vendor's own plaintext model."""

import contextlib
import dataclasses
import numbers
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from semiopen.formats.arguments import as_list
from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.package.manifest import NoDepthError
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.audit.attacks.deployments import SOLID, Spec, read_spec
from semiopen.vendor_sdk.audit.attacks.donors import exact_copy_warning
from semiopen.vendor_sdk.audit.results import AuditReport, Recommendation
from semiopen.vendor_sdk.audit.running.campaign import Campaign
from semiopen.vendor_sdk.audit.running.context import open_context
from semiopen.vendor_sdk.audit.settings import AuditOptions, AuditSettings
from semiopen.vendor_sdk.audit.studies import paper_studies
from semiopen.vendor_sdk.audit.studies.recommendation import deepest_useful, recommend, search
from semiopen.vendor_sdk.jobs.progress import Progress, silent
from semiopen.vendor_sdk.sealing.opening import open_if_sealable
from semiopen.vendor_sdk.solid.selection import checked_epsilon
from semiopen.vendor_sdk.sources.finding import find_source


def audit(
    source: StrPath,
    output: StrPath | None = None,
    *,
    layers: int | Sequence[int] = (),
    deployments: str | Sequence[str] = (),
    epsilon: float | None = None,
    base: StrPath | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> AuditReport:
    """Measure how much of a model a thief could rebuild with its bottom layers sealed.

    The audit attacks your own plaintext model as a customer could, and scores the replicas against
    it. Every figure is a lower bound. If a run is killed, the same call goes on where it stopped.

    Args:
        source: This is the plaintext model's folder, or its repo id on a hub.
        output: This folder gets `audit.json`, `audit.html` and the work in progress. It defaults
            to `<source's name>-audit` in the working folder.
        layers: The model is attacked with this many bottom layers sealed. Give one depth or
            several. With neither `layers` nor `deployments`, SOLID chooses the depth.
        deployments: These other ways of sealing are attacked as well: `solid`, `darknetz`,
            `sap-dp`, `full`, or chosen parts, as in `layers:3-5,9` or
            `matrices:0.self_attn.q_proj`.
        epsilon: This is SOLID's tolerance for the `solid` deployment, as in `select`.
        base: An adapter is merged into this model, in place of the one that it names.
        trust_remote_code: If true, a tokenizer that is the source's own code is run.
        progress: This is called with a step's description, the units done and the units in all.
        **options: These are the keywords below, and the hub's keywords that `select` takes.

    Keyword Args:
        attacks (str | Sequence[str]): Only these attacks run, of `skip`, `donor`, `table`, `sem`,
            `sem+ft`, `ft-closed` and `ft-all`. By default all do.
        train_from (str | Sequence[str]): The trained attacks begin only from these, of `donor`,
            `table` and `random`. By default they run from each.
        donors (StrPath | Sequence[StrPath]): The thief may fill the sealed layers from these
            models, such as a public base or an earlier release. Each is a folder or a repo id,
            which `@REVISION` may follow. An adapter's base is a donor without being given.
        private_base (bool): If true, no thief has the adapter's base, so that is no donor.
        queries (int | str | Sequence[int | str]): The thief sends at most this many tokens to the
            sealed part. The default is `"128k"`, and each of several budgets is tried in turn.
        train_tokens (int | str): Each attack trains on this many tokens. By default it trains for
            up to two epochs of the stored answers.
        data (StrPath | Sequence[StrPath]): These files hold the text to query with. By default the
            audit uses model-written samples, and text that the model itself writes.
        eval (StrPath | Sequence[StrPath]): These files hold text or benchmarks on which to score.
            Without such text, a part of the query text is held out.
        eval_tokens (int | str): This many tokens of held-out text are scored, 4,096 by default.
        eval_items (int): This many items of each benchmark are scored, 500 by default.
        tasks (str | Sequence[str]): These tasks of lm-evaluation-harness are scored too. The name
            `paper` stands for the paper's sixteen.
        allow_code_execution (bool): If true, a task may run the code that a model generates.
        seeds (int): Each attack is trained this many times, from different seeds.
        preset (str): The default, `"tuned"`, searches for a learning rate. `"paper"` trains by the
            paper's recipe.
        learning_rate (float): This rate is used in place of the preset's.
        batch_size (int): Each step trains on this many rows, counted over all processes.
        length (int): A row holds this many tokens. The default is 128, or 512 for `"paper"`.
        max_recovery (float): The report opens with a pass or a fail against this limit, and with a
            depth to seal. If SOLID's depth fails and no other was named, deeper ones are tried.
        measure (str): Recovery is a share of this. `"ratio"`, the default, is next-token accuracy.
            `"adr"` is the benchmark scores above chance. `"gain"` is the model's improvement over
            its donor, on your text.
        ignore_packed (bool): If true, layers that an earlier package of these weights left open do
            not count as known to the thief.
        device (str): Torch computes here, such as on `"cuda:0"`. The default is a GPU, if any.

    Returns:
        The result is the report that `audit.json` holds.
    """
    hub, given = Hub.take(options), AuditOptions(**options)
    specs = _specs(layers, deployments) or [SOLID]
    if epsilon is not None and SOLID not in specs:
        raise SemiOpenError("epsilon is only for the solid deployment, which is not among these.")
    checked_epsilon(epsilon)
    folder = report_folder(source, output, "audit")
    with _campaign(source, base, hub, trust_remote_code, given, folder, progress) as campaign:
        try:
            places = [campaign.deployment(spec, epsilon) for spec in specs]
        except NoDepthError:
            if given.max_recovery is None or specs != [SOLID]:
                raise
            places = [campaign.deployment(1)]  # The search then goes on from there.
        for depth in filter(None, (place.depth for place in places)):
            checkpoint, context = campaign.victim.checkpoint, campaign.context
            if context.settings.uses_base and (caveat := exact_copy_warning(checkpoint, depth)):
                context.warn(caveat)
        campaign.attack_each(places)
        advice = _advice(campaign, may_search=specs == [SOLID])
        report = campaign.report(recommendation=advice)
        campaign.note_in_home()
        return report


def _advice(campaign: Campaign, *, may_search: bool) -> Recommendation | None:
    limit, tried = campaign.context.settings.max_recovery, campaign.strongest_by_depth()
    if limit is None or not tried:
        return None
    if len(tried) > 1:
        return recommend(campaign, limit)
    ((depth, best),) = tried.items()
    if may_search and best.recovery is not None and best.recovery > limit:
        search(campaign, range(depth + 1, deepest_useful(campaign) + 1), limit)
    return recommend(campaign, limit, judged=depth)


def study(
    name: str,
    source: StrPath,
    output: StrPath | None = None,
    *,
    layers: int | Sequence[int] = (),
    deployments: str | Sequence[str] = (),
    epsilons: float | Sequence[float] = (),
    window: int | None = None,
    base: StrPath | None = None,
    trust_remote_code: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> AuditReport:
    """Run one of the paper's studies on a model, and report it as `audit` would.

    Args:
        name: This names the study. `depth`, `epsilon` and `queries` show recovery as that setting
            changes, and `window` shows it as a sealed window slides upward. `dd` compares SOLID's
            score with recovery. `amplification` follows an error up through the layers. `tuning`
            shows how much of fine-tuning's gain each deployment keeps.
        source: This is the plaintext model's folder, or its repo id on a hub.
        output: This folder gets the report. It defaults to `<source's name>-<name>`.
        layers: These numbers of bottom layers replace the study's own list of what to seal.
        deployments: These deployments, named as for `audit`, also replace that list.
        epsilons: The `epsilon` study runs SOLID with each of these tolerances.
        window: The `window` study seals this many layers at a time, or else one.
        base: An adapter is merged into this model, in place of the one that it names.
        trust_remote_code: If true, a tokenizer that is the source's own code is run.
        progress: This is called with a step's description, the units done and the units in all.
        **options: These are the further keywords of `audit`. Unless `attacks` is given, `dd`
            attacks with `ft-all`, and the other studies that attack use `sem`.

    Returns:
        The result is a report whose `study` holds the table and the finding.
    """
    chosen: list[float] = as_list(epsilons)
    scope = paper_studies.Scope(
        _specs(layers, deployments), list(map(checked_epsilon, chosen)), window
    )
    run, defaults = paper_studies.find(name, scope)
    hub, folder = Hub.take(options), report_folder(source, output, name)
    given = dataclasses.replace(defaults, **{k: v for k, v in options.items() if v not in ((), [])})
    with _campaign(source, base, hub, trust_remote_code, given, folder, progress) as campaign:
        return campaign.report(run(campaign, scope))


def report_folder(source: StrPath, output: StrPath | None, kind: str) -> Path:
    return user_path(output or f"{user_path(source).resolve().name}-{kind}").absolute()


def _specs(layers: int | Sequence[int], deployments: str | Sequence[str]) -> list[Spec]:
    depths: list[int] = as_list(layers)
    if not all(isinstance(depth, numbers.Integral) and depth >= 1 for depth in depths):
        raise SemiOpenError("layers must be at least 1, and whole.")
    named = [deployments] if isinstance(deployments, str) else deployments
    return list(dict.fromkeys([*map(int, depths), *map(read_spec, named)]))


@contextlib.contextmanager
def _campaign(
    source: StrPath,
    base: StrPath | None,
    hub: Hub,
    trust_remote_code: bool,
    given: AuditOptions,
    folder: Path,
    progress: Progress,
) -> Iterator[Campaign]:
    settings = AuditSettings(given)
    try:
        with find_source(source, hub, trust_remote_code, base) as found:
            settings.note_source(is_adapter=found.base is not None)
            with (
                open_if_sealable(found) as checkpoint,
                open_context(checkpoint, settings, folder, hub, progress) as context,
            ):
                yield Campaign(context)
    except OSError as error:
        raise SemiOpenError(
            f"The audit stopped at {error.filename or folder}: {error.strerror or error}.",
            "Mend that and run it again, and it goes on from its last checkpoint.",
        ) from error
