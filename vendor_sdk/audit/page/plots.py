"""What each plot shows. The template draws it, so no markup is built from a name here."""

from collections.abc import Sequence
from dataclasses import dataclass

from semiopen.vendor_sdk.audit.page import wording
from semiopen.vendor_sdk.audit.page.axes import Axis, linear_axis, log_axis, ratio_axis
from semiopen.vendor_sdk.audit.results import AuditReport, Recommendation, Run, Study, Summary


@dataclass(frozen=True)
class Bar:
    group: str
    label: str
    value: float | None
    text: str
    interval: Sequence[float] | None = None
    over: bool = False
    rising: bool = False


@dataclass(frozen=True)
class BarPlot:
    axis: Axis
    bars: list[Bar]
    limit: float | None = None


@dataclass(frozen=True)
class Series:
    name: str
    lines: list[list[tuple[float, float]]]


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis
    x_name: str
    series: list[Series]
    joined: bool = True
    limit: float | None = None
    left_out: int = 0


def recovery_bars(summaries: Sequence[Summary], limit: float | None) -> BarPlot:
    bars = [
        Bar(
            group=summary.deployment,
            label=f"{summary.label}, {wording.budget(summary)}",
            value=summary.recovery,
            text=wording.with_interval(summary.recovery, summary.recovery_interval),
            interval=summary.recovery_interval,
            over=limit is not None and (summary.recovery or 0) > limit,
            rising=summary.still_rising,
        )
        for summary in summaries
    ]
    ends = [end for bar in bars for end in (bar.value, *(bar.interval or ()))]
    return BarPlot(ratio_axis([limit, *ends]), bars, limit)


def training_curves(runs: Sequence[Run], report: AuditReport) -> Plot | None:
    """One attack's seeds, on a vertical scale that every attack in the report shares."""
    curves = [run.curve for run in runs if run.curve and run.train_tokens]
    if not curves:
        return None
    ratios = [[(p.train_tokens, p.ratio) for p in curve] for curve in curves]
    limit = report.max_recovery if report.measure == "ratio" else None
    return Plot(
        x=linear_axis([0, *(point.train_tokens for curve in curves for point in curve)]),
        y=ratio_axis([limit, *(p.ratio for run in report.runs for p in run.curve)]),
        x_name="Training tokens",
        series=[
            Series("Ratio", [[(x, y) for x, y in line if y is not None] for line in ratios]),
            Series("Agreement", [[(p.train_tokens, p.agreement) for p in c] for c in curves]),
        ],
        limit=limit,
    )


def trade_off(advice: Recommendation, limit: float | None) -> Plot:
    shares: dict[str, list[float | None]] = {
        "What a thief rebuilds": [depth.recovery for depth in advice.depths],
        "What a customer's fine-tuning keeps": [depth.tuning_kept for depth in advice.depths],
        "The enclave's share of the compute": [depth.enclave_share for depth in advice.depths],
    }
    layers = [depth.layers for depth in advice.depths]
    lines = {
        name: [(x, y) for x, y in zip(layers, values, strict=True) if y is not None]
        for name, values in shares.items()
    }
    return Plot(
        x=linear_axis([0, *layers, 2]),
        y=ratio_axis(value for values in shares.values() for value in values),
        x_name="Layers sealed",
        series=[
            Series(name + " (not measured)" * (not line), [[*line]]) for name, line in lines.items()
        ],
        limit=limit,
    )


def study_plot(study: Study) -> Plot | BarPlot | None:
    rows = [dict(zip(study.columns, row, strict=False)) for row in study.rows]
    if study.x is None:
        return None
    pairs = {
        name: [(row.get(study.x), y) for row in rows if isinstance(y := row.get(name), int | float)]
        for name in study.y
    }
    xs = [x for line in pairs.values() for x, _ in line if x is not None]
    if not xs:
        return None
    if any(isinstance(x, str) for x in xs):  # Names have no order to draw a line along.
        bars = [
            Bar(name, wording.number(x), y, wording.number(y))
            for name, line in pairs.items()
            for x, y in line
        ]
        return BarPlot(linear_axis([0, *(bar.value or 0 for bar in bars)]), bars)

    log = study.plot == "log-x" and any(float(x) > 0 for x in xs)
    lines = {
        name: sorted((x, y) for x, y in line if isinstance(x, int | float) and (x > 0 or not log))
        for name, line in pairs.items()
    }
    drawn = [point for line in lines.values() for point in line]
    joined = study.plot != "scatter"
    # A line plot that starts above zero makes a small change look like a cliff.
    floor = [0.0] if joined else []
    return Plot(
        x=(log_axis if log else linear_axis)(x for x, _ in drawn),
        y=linear_axis([*floor, *(y for _, y in drawn)]),
        x_name=f"{study.x} (log scale)" if log else study.x,
        series=[Series(name, [line]) for name, line in lines.items()],
        joined=joined,
        left_out=len(rows) * len(lines) - len(drawn),
    )
