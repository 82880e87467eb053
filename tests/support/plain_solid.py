"""SOLID the slow and obvious way: a whole stock model per depth and seed, a sample at a time."""

import hashlib

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SEEDS = (20, 42, 1234)


def sample_losses(source, texts, depth, seed):
    """Each text's summed loss and count of predicted tokens. Depth None is all of the model."""
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            indexes = [int(part) for part in name.split(".") if part.isdigit()]
            if depth is None or (indexes and indexes[0] < depth):
                _reinitialise(name, parameter, seed, model.config.model_type)
        results = []
        for text in texts:
            ids = tokenizer(text, return_tensors="pt").input_ids
            loss = model(ids, labels=ids).loss.item()
            results.append((loss * (ids.numel() - 1), ids.numel() - 1))
    return results


def _reinitialise(name, parameter, seed, family):
    if parameter.ndim == 1:
        parameter.fill_(0 if name.endswith("bias") or family.startswith("gemma") else 1)
        return
    digest = hashlib.sha256(f"{seed}:{name}".encode()).hexdigest()
    generator = torch.Generator().manual_seed(int(digest[:8], 16))
    for matrix in parameter if parameter.ndim == 3 else [parameter]:
        torch.nn.init.xavier_uniform_(matrix, generator=generator)


def dd_by_seed(source, texts, depth):
    values = []
    for seed in SEEDS:
        losses, counts = zip(*sample_losses(source, texts, depth, seed), strict=True)
        values.append(sum(losses) / sum(counts))
    return values


def in_scoring_order(texts):
    return sorted(texts, key=lambda text: hashlib.sha256(f"1:{text}".encode()).digest())
