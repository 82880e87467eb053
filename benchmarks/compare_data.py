"""SOLID's result on the default data beside its result on another file, as a Markdown table.

python benchmarks/compare_data.py general-1500.jsonl [MODEL]...
"""

import argparse
import warnings
from pathlib import Path

import semiopen

MODELS = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*", default=MODELS)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", semiopen.SemiOpenWarning)

    print("| Model | Data | Layers | DD by depth (samples scored) | DD(all) |")
    print("|---|---|---|---|---|")
    for model in arguments.models:
        for label, data in (("default", []), (arguments.data.stem, [arguments.data])):
            result = semiopen.select(model, data=data)
            depths = ", ".join(f"{depth.dd:.2f} ({depth.samples})" for depth in result.depths)
            name = model.rpartition("/")[2]
            print(
                f"| {name} | {label} | {result.layers} | {depths} | {result.dd_full:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
