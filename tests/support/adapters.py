"""Adapters as PEFT saves them, with every trainable value moved from its start."""

import json

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def save_adapter(
    folder, base, *, loader=AutoModelForCausalLM, tokens=None, saving=None, **settings
):
    """Returns the PEFT model. `tokens` is a new size for the vocabulary."""
    torch.manual_seed(1)
    model = loader.from_pretrained(base)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]}
    model = get_peft_model(model, LoraConfig(**usual | settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder, **saving or {})
    return model


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
