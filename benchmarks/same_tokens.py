"""Pack a real chat model and compare its greedy tokens with the original's.

python benchmarks/same_tokens.py [MODEL]
"""

import os
import sys
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import semiopen

QUESTIONS = ["What is the capital of France?", "Why is the sky blue?", "Write a haiku about rain."]
NEW_TOKENS = 24


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEMIOPEN_HOME"] = f"{folder}/home"
        package = semiopen.pack(name, f"{folder}/package", layers=1).output
        tokenizer = AutoTokenizer.from_pretrained(package, padding_side="left")
        inputs = tokenizer.apply_chat_template(
            [[{"role": "user", "content": question}] for question in QUESTIONS],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        for dtype in (torch.bfloat16, torch.float32):
            ours, theirs = (
                loader.from_pretrained(path, dtype=dtype).generate(
                    **inputs, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False
                )[:, -NEW_TOKENS:]
                for loader, path in (
                    (semiopen.SemiOpenModel, package),
                    (AutoModelForCausalLM, name),
                )
            )
            print(f"{dtype}: {int((ours == theirs).sum())} of {ours.numel()} tokens are the same")
        print(tokenizer.batch_decode(ours))


if __name__ == "__main__":
    main()
