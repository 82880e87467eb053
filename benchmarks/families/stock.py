"""A family's tiny checkpoint, and the stock model's answers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from benchmarks.families.catalogue import WRAPPER, kind_of, type_of
from benchmarks.families.shrinking import MARKERS, tiny_config

PROMPT_LENGTH, NEW_TOKENS = 10, 6
MODES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "beam": {"num_beams": 2},
    "uncached": {"use_cache": False},
}
_MAX_PARAMETERS = 30_000_000


def build(family: str, folder: Path) -> dict[str, Any]:
    """Save the checkpoint, and return its answer in each mode that the stock model has."""
    config, auto_class = tiny_config(family), _auto_class(family)
    with torch.device("meta"):
        if (count := auto_class.from_config(config).num_parameters()) > _MAX_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config)
    # Distinct values everywhere, in norms and routers' biases too, so that every weight matters.
    for tensor in model.state_dict(keep_vars=True).values():
        if tensor.is_floating_point() and (tensor.requires_grad or tensor.ndim == 1):
            tensor.data += torch.randn_like(tensor) * 0.1
    model.generation_config = GenerationConfig(pad_token_id=0)
    model.save_pretrained(folder)

    model = auto_class.from_pretrained(folder)
    answers, errors = {}, []
    for mode in MODES:
        try:
            answers[mode] = answer(model, mode)
        except Exception as error:
            errors.append(error)
    if not answers:
        raise errors[0]
    if not all(torch.tensor(one["logits"]).isfinite().all() for one in answers.values()):
        raise ValueError("its logits are not finite")
    return answers


def answer(model: transformers.PreTrainedModel, mode: str) -> dict[str, Any]:
    """Two prompts that outgrow every window, of which the first is padded on the left."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, MARKERS.start, (2, PROMPT_LENGTH), generator=generator)
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    torch.manual_seed(0)
    output = model.generate(
        input_ids=ids * mask,
        attention_mask=mask,
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        suppress_tokens=[0, *MARKERS],
        return_dict_in_generate=True,
        output_logits=True,
        **MODES[mode],
    )
    return {"tokens": output.sequences.tolist(), "logits": torch.stack(output.logits).tolist()}


def import_model(family: str) -> None:
    """Import the family's code before the forks, each of which would otherwise do so."""
    _auto_class(family)._model_mapping[transformers.CONFIG_MAPPING[type_of(family)]]


def _auto_class(family: str) -> Any:
    """For a wrapper, the causal class would often drop the towers that its releases hold."""
    if kind_of(family) == WRAPPER and type_of(family) in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return AutoModelForMultimodalLM
    return AutoModelForCausalLM
