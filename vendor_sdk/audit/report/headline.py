"""A recommendation in words that need no glossary."""

from semiopen.formats.package.manifest import MEASURED, Measure
from semiopen.vendor_sdk.audit.report.verdict import unmeasured
from semiopen.vendor_sdk.audit.results import Recommendation


def headline(
    advice: Recommendation, total_layers: int, shipped: int | None, measure: Measure, limit: float
) -> list[str]:
    """The pass or fail, and then the depth to seal. `shipped` is an earlier package's depth."""
    recovery = {depth.layers: depth.recovery for depth in advice.depths}
    # A thief can run the open layers, and so make any attack that works on a deeper seal.
    stolen = [share for depth, share in recovery.items() if depth >= advice.judged]
    if None in stolen:
        return [f"Fail. {unmeasured(measure)}"]
    result = (
        f"{'Pass' if advice.passes else 'Fail'}. With {advice.judged} of {total_layers} layers "
        f"sealed, a thief rebuilt {max(filter(None, stolen), default=0):z.1%} of "
        f"{MEASURED[measure]}, and your limit is {100 * limit:g}%."
    )
    if advice.layers is not None:
        return [
            result,
            f"Seal {advice.layers} of the {total_layers} layers. That is the fewest tried at which "
            f"these attacks stayed within your limit: they rebuilt {recovery[advice.layers]:z.1%}.",
        ]
    deepest = advice.depths[-1]
    if not advice.is_deepest:
        return [result, "No depth that was tried will do. Leave out --layers to try deeper ones."]
    if shipped and shipped < total_layers:
        reason = (
            f"These weights were packed at depth {shipped}, so sealing more cannot help. "
            "If that package never left you, pass --ignore-packed."
        )
    else:
        reason = f"Even with every layer sealed, the thief rebuilt {deepest.recovery:z.1%}."
    return [result, f"No depth will do. {reason}"]
