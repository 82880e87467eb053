"""What becomes of leaked weights of the Llama layout. Changes return a new dict of tensors."""

import os
import shutil
import subprocess

import gguf
import torch

_GGUF_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 100)
_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}
_WRITERS = ("self_attn.o_proj", "mlp.down_proj")


def is_matrix(name, weight):
    return ".layers." in name and weight.ndim == 2


def each_matrix(weights, change):
    return {n: change(w) if is_matrix(n, w) else w for n, w in weights.items()}


def mean_of(copies):
    return {name: sum(each[name] for each in copies) / len(copies) for name in copies[0]}


def against_the_majority(copies):
    """The least and the greatest of each weight, less its median: of three, the odd one out."""
    stacks = ((name, torch.stack([each[name] for each in copies])) for name in copies[0])
    return {name: s.amin(0) + s.amax(0) - s.median(0).values for name, s in stacks}


def pruned(weights, share=0.5):
    """The smallest weights of each matrix become zero."""

    def prune(weight):
        return weight * (
            weight.abs() > weight.abs().flatten().kthvalue(int(share * weight.numel()))[0]
        )

    return each_matrix(weights, prune)


def noised(weights, share):
    return each_matrix(
        weights, lambda w: w + share * w.square().mean().sqrt() * torch.randn_like(w)
    )


class _Layer:
    def __init__(self, weights, number):
        self.weights, self.prefix = weights, f"model.layers.{number}."

    def __getitem__(self, name):
        return self.weights[f"{self.prefix}{name}.weight"]

    def __setitem__(self, name, value):
        self.weights[f"{self.prefix}{name}.weight"] = value


def _layers(weights, config):
    return [_Layer(weights, number) for number in range(config.num_hidden_layers)]


def shuffled(weights, config):
    """The same function, with neurons, groups of heads and the heads of each group reordered."""
    weights, groups = dict(weights), config.num_key_value_heads
    each, width = config.num_attention_heads // groups, config.head_dim
    for layer in _layers(weights, config):
        neurons, order = torch.randperm(config.intermediate_size), torch.randperm(groups)
        heads = torch.cat([group * each + torch.randperm(each) for group in order])
        queries, keys = (
            (h[:, None] * width + torch.arange(width)).flatten() for h in (heads, order)
        )
        orders = {"mlp.gate_proj": neurons, "mlp.up_proj": neurons, "self_attn.q_proj": queries}
        for name, rows in (orders | {"self_attn.k_proj": keys, "self_attn.v_proj": keys}).items():
            layer[name] = layer[name][rows]
        for name, columns in zip(_WRITERS, (queries, neurons), strict=True):
            layer[name] = layer[name][:, columns]
    return weights


def _scales(count):
    """From a quarter to four, of either sign."""
    return 4 ** (2 * torch.rand(count) - 1) * torch.randn(count).sign()


def rescaled(weights, config):
    """The same function, with a new scale for each channel of each norm and for each neuron."""
    weights = dict(weights)
    for layer in _layers(weights, config):
        for norm, readers in _READERS.items():
            scales = _scales(config.hidden_size)
            layer[norm] = layer[norm] / scales
            for name in readers:
                layer[name] = layer[name] * scales
        scales = _scales(config.intermediate_size)
        layer["mlp.up_proj"] = layer["mlp.up_proj"] * scales[:, None]
        layer["mlp.down_proj"] = layer["mlp.down_proj"] / scales
    return weights


def rotation(width):
    return torch.linalg.qr(torch.randn(width, width))[0]


def turned(weights, config, turn):
    """The same function, with the norms folded in and the residual stream times `turn`."""
    weights = dict(weights)
    embedding, norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
    weights["lm_head.weight"] = weights.get("lm_head.weight", embedding) * norm @ turn
    weights["model.embed_tokens.weight"] = embedding @ turn
    weights["model.norm.weight"] = torch.ones_like(norm)
    for layer in _layers(weights, config):
        for norm, readers in _READERS.items():
            for name in readers:
                layer[name] = layer[name] * layer[norm] @ turn
            layer[norm] = torch.ones_like(layer[norm])
        for name in _WRITERS:
            layer[name] = turn.T @ layer[name]
    return weights


def values_rotated(weights, config):
    """The same function, with each head's values rotated, and rotated back by its output."""
    weights, groups = dict(weights), config.num_key_value_heads
    for layer in _layers(weights, config):
        turns = [rotation(config.head_dim) for _ in range(groups)]
        back = [turn.T for turn in turns for _ in range(config.num_attention_heads // groups)]
        layer["self_attn.v_proj"] = torch.block_diag(*turns) @ layer["self_attn.v_proj"]
        layer["self_attn.o_proj"] = layer["self_attn.o_proj"] @ torch.block_diag(*back)
    return weights


def write_gguf(path, weights, config, tokenizer=None, **options):
    """In F16, with the names and the order of rows that llama.cpp's converter gives.

    llama.cpp can run it if it has a `tokenizer`, which is what SmolLM's tokenizer.json holds.
    """
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if tokenizer:
        vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    else:
        writer.add_token_list([f"t{number}" for number in range(config.vocab_size)])
    writer.add_token_types([1] * config.vocab_size)
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = weight.unflatten(0, (-1, 2, config.head_dim // 2))
            weight = halves.transpose(1, 2).reshape(weight.shape)
        stored = weight.half() if weight.ndim == 2 else weight.float()
        writer.add_tensor(_GGUF_NAMES.get_name(name, (".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama_cpp(program, *arguments):
    """Run one of llama.cpp's programs, from the folder in TEST_LLAMA_CPP or else from PATH."""
    found = shutil.which(program, path=os.environ.get("TEST_LLAMA_CPP"))
    assert found, f"{program} is needed, in the folder TEST_LLAMA_CPP or on PATH"
    result = subprocess.run([found, *map(str, arguments)], capture_output=True, errors="replace")
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout
