"""peft still behaves in the two undocumented ways that we rely on."""

import copy

from peft import LoraConfig, PeftConfig, get_peft_model

from semiopen.runtime.compat.peft import CONFIGS_ATTRIBUTE, add_when_saved


def test_a_model_holds_the_live_configs_for_as_long_as_it_has_adapters(stock):
    wrapped = get_peft_model(model := copy.deepcopy(stock), LoraConfig())
    configs = vars(model)[CONFIGS_ATTRIBUTE]
    wrapped.add_adapter("second", LoraConfig())
    assert list(configs) == ["default", "second"]
    assert not hasattr(wrapped.unload(), CONFIGS_ATTRIBUTE)


def test_added_entries_reach_the_file_and_not_the_config(stock, tmp_path):
    wrapped = get_peft_model(copy.deepcopy(stock), LoraConfig())
    add_when_saved(config := wrapped.peft_config["default"], {"mark": 1})
    wrapped.save_pretrained(tmp_path)
    assert PeftConfig.from_pretrained(tmp_path).auto_mapping["mark"] == 1
    assert config.auto_mapping is None
