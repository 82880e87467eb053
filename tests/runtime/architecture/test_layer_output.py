import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from semiopen.runtime.architecture.layer_output import expects_tuple
from semiopen.runtime.architecture.stack import find_stack
from support.tiny import FAMILIES

SMALL = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
OLDER = {"bloom": {}, "falcon": {}, "mpt": {}}


@pytest.mark.parametrize("family", FAMILIES | OLDER)
def test_it_is_what_the_stock_layer_really_returns(family):
    config = AutoConfig.for_model(family, **SMALL, **(FAMILIES | OLDER)[family], pad_token_id=0)
    model, outputs = AutoModelForCausalLM.from_config(config), []
    find_stack(model).layers[0].register_forward_hook(lambda *call: outputs.append(call[-1]))
    model(torch.ones(1, 3, dtype=torch.long))
    random_state = torch.get_rng_state()
    assert expects_tuple(config) == isinstance(outputs[0], tuple) == (family in OLDER)
    assert torch.get_rng_state().equal(random_state)
