"""A small Llama in Meta's own conventions, sharing no code with semiopen or transformers."""

import json

import sentencepiece
import torch

from semiopen.vendor_sdk.samples import default_samples

VOCABULARY = 600
PARAMS = {
    "dim": 32,
    "n_layers": 3,
    "n_heads": 4,
    "n_kv_heads": 2,
    "multiple_of": 16,
    "ffn_dim_multiplier": 1.3,
    "norm_eps": 1e-5,
    "vocab_size": -1,
}
HEAD, MLP = 8, 112  # int(1.3 * 85) = 110, rounded up to a multiple of 16.

# Each tensor's shape, and the axis along which model-parallel ranks split it.
_ENDS = {
    "tok_embeddings": ((VOCABULARY, 32), 1),
    "norm": ((32,), None),
    "output": ((VOCABULARY, 32), 0),
}
_LAYER = {
    "attention.wq": ((32, 32), 0),
    "attention.wk": ((16, 32), 0),
    "attention.wv": ((16, 32), 0),
    "attention.wo": ((32, 32), 1),
    "feed_forward.w1": ((MLP, 32), 0),
    "feed_forward.w2": ((32, MLP), 1),
    "feed_forward.w3": ((MLP, 32), 0),
    "attention_norm": ((32,), None),
    "ffn_norm": ((32,), None),
}
_ALL = _ENDS | {f"layers.{n}.{name}": each for n in range(3) for name, each in _LAYER.items()}


def make_weights():
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator) * 0.25 + (axis is None)
        for name, (shape, axis) in _ALL.items()
    }


def save(folder, weights, parts):
    folder.mkdir()
    for rank in range(parts):
        # Views, as in Meta's files: they share storage, and some are not contiguous.
        shard = {
            f"{name}.weight": weights[name]
            if axis is None
            else weights[name].chunk(parts, axis)[rank]
            for name, (_, axis) in _ALL.items()
        }
        torch.save(shard | {"rope.freqs": torch.ones(4)}, folder / f"consolidated.{rank:02d}.pth")
    (folder / "params.json").write_text(json.dumps(PARAMS))
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(default_samples()),
            model_writer=file,
            model_type="bpe",
            vocab_size=VOCABULARY,
            byte_fallback=True,
            split_digits=True,
            allow_whitespace_only_pieces=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    return folder


def logits(weights, ids):
    """For one sequence. Neighbouring values of a head are the parts of one complex number."""
    length = len(ids)
    angles = torch.outer(torch.arange(length), 10_000 ** (-torch.arange(0, HEAD, 2) / HEAD))
    turn = torch.exp(1j * angles)[:, None]

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weights[name]

    def rotated(x):
        return torch.view_as_real(
            torch.view_as_complex(x.view(length, -1, HEAD // 2, 2)) * turn
        ).flatten(2)

    x = weights["tok_embeddings"][ids]
    for n in range(3):
        w = {name: weights[f"layers.{n}.{name}"].T for name in _LAYER if "norm" not in name}
        h = norm(x, f"layers.{n}.attention_norm")
        q, k = rotated(h @ w["attention.wq"]), rotated(h @ w["attention.wk"])
        v = (h @ w["attention.wv"]).view(length, 2, HEAD)
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) / HEAD**0.5
        scores += torch.full((length, length), -torch.inf).triu(1)
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, 1))
        x = x + mixed.flatten(1) @ w["attention.wo"]
        h = norm(x, f"layers.{n}.ffn_norm")
        gate = h @ w["feed_forward.w1"]
        x = x + (gate * gate.sigmoid() * (h @ w["feed_forward.w3"])) @ w["feed_forward.w2"]
    return norm(x, "norm") @ weights["output"].T
