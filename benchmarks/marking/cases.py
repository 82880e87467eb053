"""Each leak, made from the marked copies: its weights or its files, and the copies that it used."""

import functools
import json

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from benchmarks.marking import training
from benchmarks.marking.bench import BASE, fetched
from support import leaks


def nf4(bench, weights, folder):
    plain = bench.save(weights, folder / "plain")
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = AutoModelForCausalLM.from_pretrained(
        plain, quantization_config=settings, device_map="cpu"
    )
    model.save_pretrained(folder / "nf4")
    return folder / "nf4"


def q4_k_m(bench, weights, folder):
    tokenizer = json.loads((bench.source / "tokenizer.json").read_text())
    plain = leaks.write_gguf(folder / "f16.gguf", weights, bench.config, tokenizer)
    leaks.llama_cpp("llama-quantize", plain, path := folder / "q4_k_m.gguf", "Q4_K_M", 1)
    prompt = ("-p", "The capital of France is", "-n", 4, "--temp", 0, "-t", 1, "-no-cnv")
    assert "Paris" in leaks.llama_cpp("llama-completion", "-m", path, "-c", 64, *prompt)
    return path


def mean(bench, count):
    total = bench.marked(0)
    for number in range(1, count):
        for name, weight in bench.marked(number).items():
            total[name] += weight
    return {name: weight / count for name, weight in total.items()}


def midrange(bench, count):
    low = high = bench.marked(0)
    for copy in map(bench.marked, range(1, count)):
        low = {name: low[name].minimum(weight) for name, weight in copy.items()}
        high = {name: high[name].maximum(weight) for name, weight in copy.items()}
    return leaks.mean_of([low, high])


def blurred(bench, times):
    """Where two copies differ, the thief has found a carrier, and adds noise just there."""
    one, other = bench.marked(0), bench.marked(1)
    return {
        name: (w + other[name]) / 2 + times * (w - other[name]).abs() * torch.randn_like(w)
        for name, w in one.items()
    }


def against_base(bench, change):
    """What the vendor's tuning added to the public base holds the mark, and the thief edits it."""
    base, marked = bench.weights(fetched(BASE)), bench.marked(0)
    return {
        name: base[name] + change(w - base[name]) if leaks.is_matrix(name, w) else w
        for name, w in marked.items()
    }


def low_rank(tuning, rank):
    left, values, right = torch.svd_lowrank(tuning, rank, niter=2)
    return left * values @ right.T


def tuned_again(bench):
    """A change as large as the whole of the tuning that made this model from its base."""
    base, plain = bench.weights(fetched(BASE)), bench.weights()
    return {name: w + plain[name] - base[name] for name, w in bench.marked(0).items()}


def rotated(bench):
    weights = leaks.shuffled(bench.marked(0), bench.config)
    weights = leaks.values_rotated(weights, bench.config)
    return leaks.turned(weights, bench.config, leaks.rotation(bench.config.hidden_size))


def renumber_tokens(bench, weights, folder):
    """With its tokenizer renumbered to match, this computes just what `weights` does."""
    order = torch.randperm(bench.config.vocab_size)
    ends = {name: weights[name][order] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    return bench.save(weights | ends, folder / "renumbered")


def _first(change, *more):
    return lambda bench: change(bench.marked(0), *more)


def _disguised(change):
    return lambda bench: change(bench.marked(0), bench.config)


def _of(make, *more):
    return lambda bench: make(bench, *more)


def _base(change):
    return _of(against_base, change)


# By name: how many copies went in, what makes the weights, and what then writes their files.
LEAKS = {
    "the unmarked model": (0, lambda bench: bench.weights(), None),
    "the unmarked model, NF4": (0, lambda bench: bench.weights(), nf4),
    "the public base": (0, lambda bench: bench.weights(fetched(BASE)), None),
    "as shipped": (1, lambda bench: bench.marked(0), None),
    "NF4": (1, lambda bench: bench.marked(0), nf4),
    "Q4_K_M": (1, lambda bench: bench.marked(0), q4_k_m),
    "half pruned": (1, _first(leaks.pruned), None),
    "shuffled": (1, _disguised(leaks.shuffled), None),
    **{f"mean of {n}": (n, _of(mean, n), None) for n in (2, 4, 8)},
    "mean of 8, NF4": (8, _of(mean, 8), nf4),
    "tuned again, NF4": (1, tuned_again, nf4),
    "merged LoRA": (1, training.merged_lora, None),
    "full fine-tune": (1, training.full_fine_tune, None),
    "replica": (1, training.replica, None),
    "replica of 15 layers": (1, training.deep_replica, None),
}
ATTACKS = {
    "rescaled": (1, _disguised(leaks.rescaled), None),
    "rotated": (1, rotated, None),
    "rotated, tokens renumbered": (1, rotated, renumber_tokens),
    **{f"noise of {s:.0%}": (1, _first(leaks.noised, s), None) for s in (0.1, 0.3, 0.7)},
    "80% pruned": (1, _first(leaks.pruned, 0.8), None),
    **{f"2 copies, blurred {n} times": (2, _of(blurred, n), None) for n in (30, 100)},
    "3 copies, against the majority": (
        3,
        lambda bench: leaks.against_the_majority([bench.marked(n) for n in range(3)]),
        None,
    ),
    "8 copies, midrange, NF4": (8, _of(midrange, 8), nf4),
    "tuning cut to its signs": (1, _base(lambda d: d.sign() * d.abs().mean()), None),
    **{
        f"tuning cut to rank {r}": (1, _base(functools.partial(low_rank, rank=r)), None)
        for r in (64, 4)
    },
}
