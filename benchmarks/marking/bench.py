"""The model, its marked copies and the measure of quality, in a folder that a later run reuses."""

import functools
import json
import os
import shutil
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import semiopen

MODEL, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
ROWS, LENGTH = 4, 256


def fetched(repo):
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


class Bench:
    def __init__(self, folder, data, repo=MODEL):
        self.folder, self.data, self.source = folder, data, fetched(repo)
        os.environ["SEMIOPEN_HOME"] = str(folder / "home")
        self.tokenizer = AutoTokenizer.from_pretrained(self.source)
        self.config = AutoConfig.from_pretrained(self.source)
        self.package = folder / "package"
        if not self.package.exists():
            semiopen.pack(repo, self.package, layers=1)

    def copy(self, number):
        folder = self.folder / f"copy-{number}"
        if not folder.exists():
            semiopen.mark(self.package, folder, customer=f"customer-{number}")
        return folder

    def weights(self, package=None):
        """In fp32. The sealed layer is the source's, as if the thief had rebuilt it perfectly."""
        weights = load_file(self.source / "model.safetensors")
        for path in package.glob("model*.safetensors") if package else ():
            weights |= load_file(path)
        return {name: weight.float() for name, weight in weights.items()}

    def marked(self, number):
        return self.weights(self.copy(number))

    def model(self, weights, dtype=torch.float32):
        model = AutoModelForCausalLM.from_pretrained(self.source, dtype=dtype)
        if "lm_head.weight" in weights:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        assert not model.load_state_dict(weights, strict=False).unexpected_keys
        return model

    def save(self, weights, folder):
        """In bf16, as the model was released."""
        partial = folder.with_name(f"{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        for path in self.source.glob("*.json"):
            shutil.copyfile(path, partial / path.name)
        stored = {name: each.detach().bfloat16().contiguous() for name, each in weights.items()}
        save_file(stored, partial / "model.safetensors", {"format": "pt"})
        return partial.rename(folder)

    def rows(self, text, count):
        ids = self.tokenizer(text[: count * LENGTH * 8], verbose=False).input_ids
        return torch.tensor(ids[: count * LENGTH]).view(count, LENGTH)

    def problems(self, count):
        lines = (self.data / "gsm8k/test.jsonl").read_text().splitlines()
        pairs = map(json.loads, lines)
        return self.rows("\n\n".join(f"{p['question']}\n{p['answer']}" for p in pairs), count)

    @functools.cached_property
    def held_out(self):
        return self.rows((self.data / "wikitext-2/test.txt").read_text(), ROWS)

    @torch.no_grad()
    def predictions(self, model):
        return torch.stack(
            [model(row[None]).logits[0, :-1].float().log_softmax(-1) for row in self.held_out]
        )

    @functools.cached_property
    def expected(self):
        return self.predictions(self.model(self.weights()))

    def quality(self, model):
        """Against the unmarked model in fp32."""
        expected, found = self.expected, self.predictions(model)
        loss = -found.gather(-1, self.held_out[:, 1:, None]).mean()
        return {
            "kl": (expected.exp() * (expected - found)).sum(-1).mean().item(),
            "agreement": (found.argmax(-1) == expected.argmax(-1)).float().mean().item(),
            "perplexity": loss.exp().item(),
        }
