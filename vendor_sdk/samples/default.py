"""The samples that are scored when the user brings none."""

import json
from importlib import resources


def default_samples() -> list[str]:
    """Return the text samples that semiopen scores when it is given no `--data`.

    The list holds 300 short, model-written, general-domain samples, always in the same order.
    Three fifths are multiple-choice questions, instructions and arithmetic problems, each with
    its answer. The kinds are interleaved, so a prefix of the list is a mix too.
    """
    data = resources.files("semiopen.vendor_sdk.samples") / "model-written.jsonl"
    return [json.loads(line)["text"] for line in data.read_bytes().splitlines()]
