"""Settings that look like bookkeeping, but that some family's layers are built from."""

import pytest
from transformers import AutoConfig

import semiopen
from semiopen.runtime.packages.config_rules import with_checked_config

pytestmark = pytest.mark.slow


def test_a_token_id_is_sealed_only_where_a_layer_takes_it():
    def config_with(**settings):
        indexer = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
        indexer |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
        return AutoConfig.for_model(
            "qwen4_exp_text", num_hidden_layers=4, eos_token_id=2, **indexer, **settings
        )

    assert with_checked_config(config_with(), {"eos_token_id": 7})["config"].eos_token_id == 7
    with pytest.raises(semiopen.SealedError, match="eos_token_id cannot be changed"):
        with_checked_config(config_with(ple_layer_ids=[1]), {"eos_token_id": 7})
    with pytest.raises(semiopen.SealedError, match="output_gate_type cannot be changed"):
        with_checked_config(config_with(), {"output_gate_type": "sigmoid"})


def test_the_output_cache_is_refused_to_a_head_that_reads_padding(package):
    with pytest.raises(semiopen.SealedError, match="states at padding"):
        semiopen.SemiOpenModel.from_pretrained(
            package, head="question-answering", output_cache="1MB"
        )
