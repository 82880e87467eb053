"""Random checkpoints as wide as Llama-2-7B, written without holding one in memory."""

import json
import shutil
from pathlib import Path

WIDTH, MLP_WIDTH, HEADS, VOCABULARY = 4096, 11008, 32, 32000

# The name in transformers, the name in Meta's layout, and the shape.
ENDS = [
    ("model.embed_tokens", "tok_embeddings", (VOCABULARY, WIDTH)),
    ("model.norm", "norm", (WIDTH,)),
    ("lm_head", "output", (VOCABULARY, WIDTH)),
]
LAYER = [
    *((f"self_attn.{x}_proj", f"attention.w{x}", (WIDTH, WIDTH)) for x in "qkvo"),
    ("mlp.gate_proj", "feed_forward.w1", (MLP_WIDTH, WIDTH)),
    ("mlp.down_proj", "feed_forward.w2", (WIDTH, MLP_WIDTH)),
    ("mlp.up_proj", "feed_forward.w3", (MLP_WIDTH, WIDTH)),
    ("input_layernorm", "attention_norm", (WIDTH,)),
    ("post_attention_layernorm", "ffn_norm", (WIDTH,)),
]


def shards(layers: int) -> list[list[tuple[str, str, tuple[int, ...]]]]:
    each = [
        [
            (f"model.layers.{n}.{ours}", f"layers.{n}.{theirs}", shape)
            for ours, theirs, shape in LAYER
        ]
        for n in range(layers)
    ]
    return [ENDS, *([t for layer in each[n : n + 8] for t in layer] for n in range(0, layers, 8))]


def write_safetensors(folder: Path, layers: int) -> None:
    import sentencepiece
    import torch
    from safetensors.torch import save_file
    from transformers import LlamaConfig

    from semiopen.vendor_sdk.samples import default_samples

    LlamaConfig(num_hidden_layers=layers, dtype="bfloat16").save_pretrained(folder)
    with (folder / "tokenizer.model").open("wb") as file:
        # As large a vocabulary as the samples allow, so that they are about as long as in Llama's.
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(default_samples()),
            model_writer=file,
            model_type="bpe",
            vocab_size=8000,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')

    torch.manual_seed(0)
    pool = (torch.randn(VOCABULARY * WIDTH + 2**24) * 0.02).bfloat16()

    def draw(shape: tuple[int, ...]) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return pool[int(torch.randint(2**24, ())) :][: shape[0] * shape[1]].view(shape).clone()

    weight_map = {}
    for number, shard in enumerate(shards(layers), 1):
        name = f"model-{number:05d}.safetensors"
        save_file({f"{ours}.weight": draw(shape) for ours, _, shape in shard}, folder / name)
        weight_map |= {f"{ours}.weight": name for ours, _, _ in shard}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_meta_layout(source: Path, folder: Path) -> None:
    """The same random values under Meta's names, saved from a mapping of the source's files."""
    import numpy as np
    import torch

    tensors = {"rope.freqs": torch.ones(WIDTH // HEADS // 2, dtype=torch.bfloat16)}
    for number, shard in enumerate(shards(32), 1):
        data = np.memmap(source / f"model-{number:05d}.safetensors", mode="c")
        length = int.from_bytes(data[:8].tobytes(), "little")
        header = json.loads(data[8 : 8 + length].tobytes())
        for ours, theirs, shape in shard:
            start, end = (8 + length + at for at in header[f"{ours}.weight"]["data_offsets"])
            flat = torch.frombuffer(data[start:end], dtype=torch.bfloat16)
            tensors[f"{theirs}.weight"] = flat.view(shape)
    folder.mkdir()
    torch.save(tensors, folder / "consolidated.00.pth")
    params = {"dim": WIDTH, "multiple_of": 256, "n_heads": HEADS, "n_layers": 32, "norm_eps": 1e-5}
    (folder / "params.json").write_text(json.dumps({**params, "vocab_size": VOCABULARY}))
    shutil.copy(source / "tokenizer.model", folder)


def memorise(folder: Path, text: Path, tokens: int) -> None:
    """Write a text, and fit the head to it. No recovery is measured of a model that scores 0."""
    import torch
    from safetensors.torch import load_file, save_file

    from semiopen.runtime.hub.options import Hub
    from semiopen.vendor_sdk.audit.attacks import token_rows
    from semiopen.vendor_sdk.audit.attacks.models import Victim
    from semiopen.vendor_sdk.samples import default_samples
    from semiopen.vendor_sdk.sources.checkpoint import find_model

    samples, states = default_samples()[:100], []
    text.write_text("".join(json.dumps({"text": sample}) + "\n" for sample in samples))
    with find_model(folder, Hub()) as found, found.open() as checkpoint, torch.no_grad():
        encoder = token_rows.Encoder(checkpoint.tokenizer(), VOCABULARY, 128)
        pieces = token_rows.shuffled_pieces(samples)
        rows, _ = token_rows.hold_out(encoder, pieces, tokens, from_queries=False)
        victim = Victim(checkpoint, torch.device("cpu"))
        victim.model.lm_head.register_forward_pre_hook(lambda _, args: states.append(args[0]))
        victim.logits(rows[:, :-1])
    inverse = torch.linalg.pinv(states[0].flatten(0, 1), rtol=1e-3).T  # [tokens, width]
    head = torch.zeros(VOCABULARY, WIDTH).index_add_(0, rows[:, 1:].flatten(), inverse)
    ends, fitted = folder / "model-00001.safetensors", folder / "fitted"
    save_file(load_file(ends) | {"lm_head.weight": head.bfloat16()}, fitted)
    fitted.replace(ends)
