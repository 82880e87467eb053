"""A new setting of peft's must be looked at, or every adapter that has it on is refused."""

import json

from peft import LoraConfig

from semiopen.vendor_sdk.compat.peft import PASSIVE_SETTINGS, SETTINGS_FILE
from semiopen.vendor_sdk.sources.adapters.settings import LoraSettings, read_settings


def test_pefts_defaults_are_accepted_and_are_ours(tmp_path):
    LoraConfig().save_pretrained(tmp_path)
    assert read_settings(json.loads((tmp_path / SETTINGS_FILE).read_text()), "") == LoraSettings()


def test_each_setting_that_is_read_or_passed_over_is_pefts():
    known = PASSIVE_SETTINGS | LoraSettings.model_fields.keys()
    assert known - vars(LoraConfig()).keys() == {"merge_weights"}
