"""Tiny random models of every tested family, with a tokenizer."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, StoppingCriteria

VOCABULARY = 259
WINDOW = 6

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
_MIXED_ATTENTION = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
}

FAMILIES = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": WINDOW},
    "phi": {"intermediate_size": 48},
    "phi3": _GROUPED,
    "qwen2": {**_GROUPED, "tie_word_embeddings": True},
    "qwen3": {**_GROUPED, "head_dim": 8},
    "gemma2": {**_GROUPED, **_MIXED_ATTENTION},
    "gemma3_text": {
        **_GROUPED,
        **_MIXED_ATTENTION,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    },
    "mixtral": {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {"intermediate_size": 48},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
}

_CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def make_tokenizer():
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_CHAT_TEMPLATE,
    )


def make_model(family="llama", seed=0, **settings):
    config = AutoConfig.for_model(family, **{**_COMMON, **FAMILIES.get(family, {}), **settings})
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config).eval()
    # Large, distinct values everywhere, norms and biases too, so that any wrong input or weight
    # changes the tokens.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.generation_config.eos_token_id = None
    return model


def save_model(folder, family="llama", dtype=torch.float32, max_shard_size="1GB", **settings):
    model = make_model(family, **settings).to(dtype)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    make_tokenizer().save_pretrained(folder)
    return folder


def prompts(batch=1, length=10, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator)


def left_padded(length=10):
    ids = prompts(3, length)
    mask = torch.ones_like(ids)
    mask[0, :4] = mask[2, :1] = 0
    return {"input_ids": ids * mask, "attention_mask": mask}


def generated(model, inputs, seed=7, **options):
    if isinstance(inputs, torch.Tensor):
        inputs = {"input_ids": inputs, "attention_mask": torch.ones_like(inputs)}
    torch.manual_seed(seed)
    return model.generate(**inputs, **{"max_new_tokens": 12, **options}).tolist()


class AtStep(StoppingCriteria):
    """Does something after given steps of a generation, and never stops it."""

    def __init__(self, steps, action):
        self.steps, self.action, self.step = steps, action, 0

    def __call__(self, input_ids, scores, **kwargs):
        self.step += 1
        if self.step in self.steps:
            self.action()
        return torch.zeros(len(input_ids), dtype=torch.bool)
