"""SOLID, the thief's table and the refusals, on layers that are not plain attention."""

import contextlib
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import semiopen
from semiopen.runtime.architecture.stack import find_stack
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.audit.attacks.token_rows import Encoder
from semiopen.vendor_sdk.audit.table.questions import plan_questions
from semiopen.vendor_sdk.audit.table.survey import Survey
from semiopen.vendor_sdk.jobs.progress import silent
from semiopen.vendor_sdk.solid.scoring import SEEDS
from semiopen.vendor_sdk.sources.checkpoint import find_model
from support.released_shapes import RELEASED
from support.tiny import VOCABULARY, make_tokenizer, save_model
from support.victim import sentences

pytestmark = pytest.mark.slow

CASES = ["gemma4_text/small"]
MORE_CASES = [
    "qwen3_5_text",
    "granitemoehybrid",
    "lfm2",
    "llama4_text",
    "falcon_h1",
    "nemotron_h",
    "deepseek_v4",
]
TEXTS = sentences(5, seed=0)


def save_released(folder, name, **settings):
    return save_model(folder, name.partition("/")[0], **RELEASED[name] | settings)


@pytest.fixture(
    scope="module",
    params=[*CASES, *(pytest.param(case, marks=pytest.mark.system) for case in MORE_CASES)],
)
def source(request, tmp_path_factory):
    return save_released(tmp_path_factory.mktemp("source"), request.param)


@contextlib.contextmanager
def victim_of(source):
    with find_model(source, Hub()) as found, found.open() as checkpoint:
        yield Victim(checkpoint, torch.device("cpu"))


def test_solid_scores_what_the_stock_model_does_with_the_same_random_layer(source, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(TEXTS))
    result = semiopen.select(source, data=tmp_path / "data.txt", exact=True, epsilon=0.99)
    stock, expected = AutoModelForCausalLM.from_pretrained(source), []
    samples = [torch.tensor([make_tokenizer().encode(text)]) for text in TEXTS]
    with victim_of(source) as victim, torch.no_grad():
        for seed in SEEDS:
            stock.load_state_dict(victim.random(victim.names_in([0]), seed), strict=False)
            losses = [stock(ids, labels=ids).loss for ids in samples]
            expected.append(np.average(losses, weights=[ids.numel() - 1 for ids in samples]))
    assert result.depths[0].dd_by_seed == pytest.approx(expected, abs=1e-3)


def test_a_tables_row_is_what_the_stock_layers_add_after_each_context(source):
    stock = AutoModelForCausalLM.from_pretrained(source)
    encoder = Encoder(make_tokenizer(), VOCABULARY, 32)
    questions = plan_questions(encoder, list(map(encoder.encode, sentences(200, seed=1))), 1300)
    with (
        victim_of(source) as victim,
        contextlib.closing(Survey(victim, questions, (), None, silent)) as survey,
    ):
        survey.tokens_at_once = 3  # Each token in a pass of its own, from the same contexts.
        tokens = questions.order[:3]
        rows = survey.rows(2, tokens)
    seen = []
    stack = find_stack(stock).layers
    stack[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][:, -1].detach()))
    stack[2].register_forward_pre_hook(lambda _, args: seen.append(args[0][:, -1].detach()))
    for token, row in zip(tokens, rows, strict=True):
        stock(torch.hstack([questions.contexts, token.expand(len(questions.contexts), 1)]))
        entry, output = (states.flatten(1) for states in seen[-2:])
        expected = np.average(output - entry, 0, weights=1 / output.square().mean(-1))
        np.testing.assert_allclose(row, expected, atol=5e-3, rtol=5e-3)


def test_layers_whose_keys_are_reused_stay_open(tmp_path):
    source = save_released(tmp_path / "source", "gemma4_text/small")
    (source / "model.safetensors").write_bytes(b"")  # The config alone must show it.
    with pytest.raises(semiopen.UnsupportedModelError, match="keys and values of layer 2") as info:
        semiopen.plan_pack(source, tmp_path / "package", layers=3)
    assert info.value.hint == "Seal at most 2 layers."


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("gemma3n_text", "several residual streams"),
        ("zamba2", "its layers share weights"),
    ],
)
def test_a_dry_run_refuses_a_default_config_with_no_weights_at_hand(family, reason, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path / "source")
    (tmp_path / "source/model.safetensors").write_bytes(b"")
    with pytest.raises(semiopen.UnsupportedModelError, match=reason):
        semiopen.plan_pack(tmp_path / "source", tmp_path / "package")


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("minimax", {"num_key_value_heads": 2, "intermediate_size": 16}, "in no stock cache"),
        ("youtu", RELEASED["deepseek_v3"], "changes its embedding of the padding token"),
        ("zaya", {"head_dim": 8, "num_experts": 2}, "layer 2 takes more than the hidden states"),
    ],
)
def test_a_model_that_does_not_split_is_refused_with_the_cause(family, settings, reason, tmp_path):
    source = save_model(tmp_path / "source", family, **settings)
    with pytest.raises(semiopen.UnsupportedModelError, match=reason):
        semiopen.pack(source, tmp_path / "package", layers=2)


@pytest.mark.system
def test_an_audit_finds_that_the_true_layer_agrees_where_a_table_does_not(source, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences(300, seed=1)))
    sizes = {"queries": "2k", "length": 16, "eval_tokens": 256, "learning_rate": 1e-3}
    report = semiopen.audit(
        source,
        tmp_path / "out",
        layers=1,
        attacks=["table", "sem", "donor"],
        donors=shutil.copytree(source, tmp_path / "twin"),
        data=tmp_path / "text.txt",
        **sizes,
    )
    agreement = {run.attack: run.agreement for run in report.runs}
    assert agreement.keys() == {"table", "sem", "donor"}
    assert agreement["table"] < 0.9 < 0.98 < agreement["donor"]
