"""Running one attack on one deployment, so that a kill loses at most a minute or so."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

import torch

from semiopen.formats.documents import Count, OpenRecord
from semiopen.formats.errors import SemiOpenError
from semiopen.vendor_sdk.audit.attacks import learning_rates, recipes
from semiopen.vendor_sdk.audit.attacks.models import Network
from semiopen.vendor_sdk.audit.attacks.recipes import SEM, SEM_FT, TABLE, TRAINED
from semiopen.vendor_sdk.audit.attacks.stand_ins import StandIn
from semiopen.vendor_sdk.audit.attacks.training import Plan, Training
from semiopen.vendor_sdk.audit.results import CurvePoint, RateTrial, Run
from semiopen.vendor_sdk.audit.running.context import AuditContext
from semiopen.vendor_sdk.audit.running.jobs import Job
from semiopen.vendor_sdk.audit.running.starts import start_of
from semiopen.vendor_sdk.audit.running.workspace import key_of
from semiopen.vendor_sdk.audit.scores import TextScore, group_ratios, mean_of

_CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2, 1)
_SAVE_SECONDS = 60
# Over the second half of training, since a decaying rate flattens the very end of any curve.
_RISING_RATIO, _FALLING_LOSS = 0.01, 0.02


class _Progress(OpenRecord):
    """A run so far."""

    trials: list[RateTrial]
    steps: Count
    curve: list[CurvePoint]
    best: TextScore | None
    seconds: float


def run_job(context: AuditContext, job: Job, label: str) -> Run:
    if job.attack in TRAINED:
        return _TrainedRun(context, job, label).result()
    return _run_untrained(context, job, label)


def _key(context: AuditContext, job: Job, *more: object) -> str:
    place = job.deployment
    what = (place.name, place.unknown, job.attack, job.start, job.donor and job.donor.digest)
    return key_of(context.key, what, job.budget, job.seed, *more)


def _run_untrained(context: AuditContext, job: Job, label: str) -> Run:
    questions = context.tables.questions(job.budget) if job.attack == TABLE else None
    if questions and questions.text.numel() + context.length < job.budget // 4:
        context.warn(
            f"The query text ran out after {questions.text.numel():,} tokens. A thief with more "
            "text may make a better table."
        )
    name = f"run-{_key(context, job, *(questions.parts if questions else ()))}"
    if (run := context.workspace.read(name, Run)) is None:
        began, place, victim = time.monotonic(), job.deployment, context.victim
        if job.donor:
            replica = victim.copy(place.unknown, job.donor.tensors)
        else:
            layers, needed = place.unknown_layers, context.held_out.rows
            table = context.tables.whole(len(layers), job.budget, needed) if questions else None
            replica = StandIn(layers, table).install(victim.copy())
        context.progress(f"{label}: scoring", 0, 1)
        score = context.held_out.score(replica)
        curve = [_point(score, 0, questions.tokens if questions else 0)]
        seconds = time.monotonic() - began
        done = _Progress(trials=[], steps=0, curve=curve, best=score, seconds=seconds)
        run = _finish(context, job, label, replica, done, None)
        context.workspace.write(name, run)
    return run


class _TrainedRun:
    def __init__(self, context: AuditContext, job: Job, label: str) -> None:
        self._context, self._job, self._label = context, job, label
        settings, self._start = context.settings, start_of(context, job)
        self._recipe = recipes.recipe_for(
            job.attack, job.deployment, settings.preset, not job.donor, context.victim.width
        )
        rows = (job.budget - self._start.row_tokens) // context.length
        self._plan = self._recipe.plan(
            rows, context.length, context.ranks.count, settings.batch_size, settings.train_tokens
        )
        self._rate = settings.learning_rate or (
            self._recipe.rate if settings.preset == "paper" else None
        )
        self._name = _key(
            context,
            job,
            self._recipe,
            self._plan,
            self._rate,
            context.queries[:rows],
            *self._start.parts,
        )
        self._done = _Progress(trials=[], steps=0, curve=[], best=None, seconds=0.0)
        self._earlier: _TrainedRun | None = None
        if job.attack == SEM_FT:
            self._earlier = _TrainedRun(
                context, dataclasses.replace(job, attack=SEM), f"{label}, sem"
            )

    def result(self) -> Run:
        return self._context.workspace.read(f"run-{self._name}", Run) or self._run()

    def best_weights(self) -> dict[str, torch.Tensor]:
        workspace = self._context.workspace
        if workspace.read(f"run-{self._name}", Run) is None:
            self._run()
        while (stored := workspace.read_tensors(f"best-{self._name}")) is None:
            self._run()  # Its weights went when an earlier audit ended.
        return stored[0]

    def _run(self) -> Run:
        context, job, plan = self._context, self._job, self._plan
        start = self._earlier.best_weights() if self._earlier else self._start.weights()
        context.answers.prepare(job.deployment, plan.rows)
        state, notes = context.workspace.read_tensors(f"state-{self._name}") or ({}, {})
        if notes:
            self._done = _Progress.parse(notes["progress"].encode(), "A checkpoint")
        self._clock = time.monotonic()
        rate = self._rate or self._search(start)
        self._train(self._training(start, rate, plan), state)
        if (best := context.workspace.read_tensors(f"best-{self._name}")) is None:
            context.workspace.discard(f"state-{self._name}")
            raise SemiOpenError(
                f"A checkpoint in {context.workspace.folder} is missing.",
                "Run this again. With several machines, all must share that folder.",
            )
        replica = self._start.replica(best[0], ())
        run = _finish(context, job, self._label, replica, self._done, rate if plan.steps else None)
        if self._earlier:
            first = self._earlier.result()
            spent = {"train_tokens": run.train_tokens + first.train_tokens}
            sent = {"query_tokens": max(run.query_tokens, first.query_tokens)}
            run = run.model_copy(update=spent | sent | {"seconds": run.seconds + first.seconds})
        context.workspace.write(f"run-{self._name}", run)
        context.workspace.discard(f"state-{self._name}")
        if job.attack != SEM or SEM_FT not in context.settings.attacks:
            context.workspace.discard(f"best-{self._name}")
        return run

    def _training(self, start: dict[str, torch.Tensor], rate: float, plan: Plan) -> Training:
        context, job = self._context, self._job
        peaks = dict.fromkeys(self._start.new, rate)
        if recipes.trains_all(job.attack):
            peaks |= dict.fromkeys(self._start.known, rate * self._recipe.known_share)
        loss = recipes.loss_for(
            job.attack, job.deployment, context.answers, context.settings.preset
        )
        replica = self._start.replica(start, peaks.keys())
        return Training(replica, peaks, loss, plan, job.seed, context.ranks)

    def _search(self, start: dict[str, torch.Tensor]) -> float:
        if not self._plan.steps:
            return self._recipe.rate
        plan = learning_rates.trial_plan(self._plan)
        while (rate := learning_rates.next_rate(self._recipe.rate, self._done.trials)) is not None:
            tick = self._ticker(f"trying the rate {rate:.1g}", plan.steps)
            loss = learning_rates.trial_loss(self._training(start, rate, plan), plan.steps, tick)
            self._update(trials=[*self._done.trials, RateTrial(learning_rate=rate, loss=loss)])
            self._save({})
        return learning_rates.best_rate(self._done.trials)

    def _train(self, training: Training, state: dict[str, torch.Tensor]) -> None:
        plan, tick = self._plan, self._ticker("training", self._plan.steps)
        if state:
            training.restore(state, self._done.steps)
            state.clear()
        else:
            self._score(training)
        marks = {math.ceil(share * plan.steps) for share in _CURVE_SHARES}
        while training.steps_done < plan.steps:
            tick(training.steps_done)
            training.step()
            is_late = time.monotonic() - self._clock > _SAVE_SECONDS
            if training.steps_done in marks:
                self._score(training)
            elif self._context.ranks.mean([float(is_late)])[0]:
                self._update(steps=training.steps_done)
                self._save(training.state())

    def _score(self, training: Training) -> None:
        """A thief keeps the best replica, not the last."""
        context, plan, steps = self._context, self._plan, training.steps_done
        score, best = context.held_out.score(training.replica), self._done.best
        if best is None or _merit(score) > _merit(best):
            context.workspace.write_tensors(f"best-{self._name}", training.weights())
            best = score
        tokens = steps * plan.batch * plan.length
        # The table's text is the first of the rows that are trained on, and is sent only once.
        text = max(self._start.text_tokens, min(tokens, plan.rows * plan.length))
        point = _point(score, tokens, self._start.row_tokens + text)
        self._update(steps=steps, curve=[*self._done.curve, point], best=best)
        self._save(training.state())

    def _ticker(self, step: str, total: int) -> Callable[[int], None]:
        return lambda done: self._context.progress(f"{self._label}: {step}", done, total)

    def _update(self, **changes: object) -> None:
        seconds = self._done.seconds + time.monotonic() - self._clock
        self._done = self._done.model_copy(update={**changes, "seconds": seconds})

    def _save(self, tensors: dict[str, torch.Tensor]) -> None:
        progress = self._done.model_dump_json()
        self._context.workspace.write_tensors(f"state-{self._name}", tensors, progress=progress)
        self._clock = time.monotonic()


def _merit(score: TextScore) -> tuple[float, float]:
    return score.benchmark.replica if score.gain is None else score.gain, -score.loss


def _point(score: TextScore, train_tokens: int, query_tokens: int) -> CurvePoint:
    return CurvePoint(
        train_tokens=train_tokens,
        query_tokens=query_tokens,
        ratio=score.benchmark.ratio,
        agreement=score.agreement,
        loss=score.loss,
    )


def is_rising(curve: Sequence[CurvePoint], whole_gain: float | None = None) -> bool:
    """If recovery is a share of `whole_gain` nats, a small fall in loss is a large rise."""
    last = curve[-1]
    middle = min(curve[:-1] or curve, key=lambda p: abs(2 * p.train_tokens - last.train_tokens))
    gain = (last.ratio or 0) - (middle.ratio or 0)
    least_fall = min(_FALLING_LOSS, _RISING_RATIO * (whole_gain or math.inf))
    return gain > _RISING_RATIO or middle.loss - last.loss > least_fall


def _finish(
    context: AuditContext,
    job: Job,
    label: str,
    replica: Network,
    done: _Progress,
    rate: float | None,
) -> Run:
    best = done.best or context.held_out.score(replica)
    others, adr_interval = context.benchmark_scores(replica, label)
    averaged = others or [best.benchmark]
    return Run(
        deployment=job.deployment.name,
        attack=job.attack,
        start=job.start,
        queries=job.budget,
        query_tokens=done.curve[-1].query_tokens,
        train_tokens=done.curve[-1].train_tokens,
        ratio=best.benchmark.ratio,
        interval=best.benchmark.interval,
        agreement=best.agreement,
        perplexity=best.perplexity,
        adr=mean_of(score.ratio for score in averaged),
        adr_corrected=mean_of(score.corrected for score in averaged),
        adr_interval=adr_interval,
        gain=best.gain,
        gain_interval=best.gain_interval,
        recovery=best.benchmark.ratio,
        recovery_interval=best.benchmark.interval,
        still_rising=is_rising(done.curve, context.held_out.whole_gain),
        seed=job.seed,
        learning_rate=rate,
        rates_tried=done.trials,
        benchmarks=[best.benchmark, *others],
        groups=group_ratios(others),
        curve=done.curve,
        seconds=done.seconds,
    )
