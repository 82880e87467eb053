"""The table attack, against the stock model, numpy and a real enclave's count."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.audit.attacks import precision
from semiopen.vendor_sdk.audit.attacks.models import Victim
from semiopen.vendor_sdk.audit.attacks.stand_ins import StandIn
from semiopen.vendor_sdk.audit.attacks.token_rows import Encoder
from semiopen.vendor_sdk.audit.table.fits import Linear, Means
from semiopen.vendor_sdk.audit.table.questions import plan_questions
from semiopen.vendor_sdk.audit.table.survey import Survey
from semiopen.vendor_sdk.audit.table.token_table import Table
from semiopen.vendor_sdk.jobs.progress import silent
from semiopen.vendor_sdk.sources.checkpoint import find_model
from support.deployment import Server
from support.tiny import (
    FAMILIES,
    VOCABULARY,
    generated,
    left_padded,
    make_tokenizer,
    prompts,
    save_model,
)
from support.victim import sentences

pytestmark = pytest.mark.slow

EVERY_TOKEN = torch.arange(VOCABULARY)


def questions_for(budget):
    encoder = Encoder(make_tokenizer(), VOCABULARY, 32)
    return plan_questions(encoder, list(map(encoder.encode, sentences(200, seed=1))), budget)


@contextlib.contextmanager
def survey_of(source, budget):
    with find_model(source, Hub()) as found, found.open() as checkpoint:
        victim = Victim(checkpoint, torch.device("cpu"))
        survey = Survey(victim, questions_for(budget), (), None, silent)
        with contextlib.closing(survey):
            yield survey


def replica_of(survey, depth):
    return StandIn(range(depth), Table(survey, depth, EVERY_TOKEN)).install(survey.victim.copy())


@pytest.mark.parametrize("budget", [0, 5, 9, 60, 300, 700, 5000, 10**6])
def test_the_questions_fit_the_budget_and_take_the_commonest_tokens_first(budget):
    questions = questions_for(budget)
    assert questions.tokens <= budget
    if 60 <= budget <= 5000:
        assert questions.tokens > budget - 9
    text = make_tokenizer().encode("\n".join(sentences(200, seed=1)) + "\n")
    times = questions.times_asked().tolist()
    assert sum(times) == questions.asked
    ranked = [times[token] for token in sorted(EVERY_TOKEN.tolist(), key=lambda t: -text.count(t))]
    assert ranked == sorted(ranked, reverse=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_row_is_what_the_stock_layers_add_after_each_context(tmp_path, family):
    source = save_model(tmp_path, family)
    stock = AutoModelForCausalLM.from_pretrained(source)
    with survey_of(source, 1300) as survey:
        tokens = survey.questions.order[[0, 1, -1]]
        assert survey.times_asked[tokens].tolist() == [3, 3, 2]
        for token, row in zip(tokens, survey.rows(2, tokens), strict=True):
            contexts = survey.questions.contexts[: survey.times_asked[token]]
            ids = torch.hstack([contexts, token.expand(len(contexts), 1)])
            states = stock(ids, output_hidden_states=True).hidden_states
            entry, output = states[0][:, -1].detach(), states[2][:, -1].detach()
            expected = np.average(output - entry, 0, weights=1 / output.square().mean(-1))
            np.testing.assert_allclose(row, expected, atol=2e-3, rtol=2e-3)


def test_a_real_enclave_charges_what_the_audit_counts(world, tmp_path, new_home, request):
    questions, file = questions_for(120), tmp_path / "enclave.json"
    package = semiopen.pack(world / "victim", tmp_path / "package", layers=1).output
    serve = ("enclave", "serve", package, "--connection-file", file, "--listen", "127.0.0.1:0")
    enclave = Server(tmp_path, new_home, serve)
    request.addfinalizer(enclave.kill)
    enclave.ready()
    model = semiopen.SemiOpenModel.from_pretrained(package, enclave=file)
    with torch.no_grad():
        model(questions.text, use_cache=False)
        cache = model(questions.contexts, use_cache=True).cache
        for token in questions.order[: questions.asked]:
            model(token.view(1, 1), cache=copy.deepcopy(cache))
    assert semiopen.enclave_status(file).tokens_used == questions.tokens == 120


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_layers_that_ignore_other_tokens_are_rebuilt_exactly(tmp_path, family):
    stock = AutoModelForCausalLM.from_pretrained(save_model(tmp_path, family)).requires_grad_(False)
    for name, parameter in stock.named_parameters():
        if "wpe" in name or (".0." in name and ("o_proj" in name or "attn.c_proj" in name)):
            parameter.zero_()
    stock.save_pretrained(tmp_path)
    with survey_of(tmp_path, 700) as survey:
        actual = replica_of(survey, 1).logits(prompts(3, 20))
    torch.testing.assert_close(actual, stock(prompts(3, 20)).logits, atol=5e-3, rtol=0)


def test_a_replica_uses_no_sealed_weight_and_generates_as_it_scores(world):
    with survey_of(world / "victim", 3000) as survey:
        survey.victim.hold()
        replica = replica_of(survey, 2)
        expected = generated(replica.model, left_padded(), use_cache=False)
        before = replica.logits(prompts(2))
        for parameter in replica.stack.layers[:2].parameters():
            parameter.data = torch.randn_like(parameter)
        assert replica.logits(prompts(2)).equal(before)
        assert generated(replica.model, left_padded()) == expected
        alone = generated(replica.model, left_padded()["input_ids"][:1, 4:])
    assert alone == [expected[0][4:]]


def test_the_linear_fit_is_weighted_ridge_regression():
    torch.manual_seed(0)
    inputs, targets, weights = torch.randn(90, 5), torch.randn(90, 3) + 2, torch.rand(90, 1)
    fit = Linear(zip(inputs.split(40), targets.split(40), weights.split(40), strict=True), 2.0)
    padded = np.hstack([inputs, np.full((90, 1), 10)])
    root, penalty = weights.sqrt().numpy(), np.eye(6) * np.sqrt(12 * weights.mean().item())
    sides = (
        np.vstack([padded * root, penalty]),
        np.vstack([targets.numpy() * root, 0 * targets[:6]]),
    )
    np.testing.assert_allclose(fit(inputs), padded @ np.linalg.lstsq(*sides)[0], atol=1e-3)


def test_a_mean_is_weighted_and_shrunk_and_an_unseen_key_gets_zero():
    keys, targets = torch.tensor([7, 3, 7]), torch.tensor([[1.0], [6.0], [5.0]])
    means = Means(keys, [(keys, targets, torch.tensor([[3.0], [1.0], [1.0]]))], 1, doubt=2)
    assert means(torch.tensor([7, 3, 5, 9])).flatten().tolist() == pytest.approx([1, 2, 0, 0])


def test_more_queries_rebuild_more_and_training_adds_to_the_table(audit):
    report = audit(layers=3, attacks="table", queries=[0, 30, "8k"])
    none, few, many = report.runs
    assert [run.query_tokens for run in report.runs] == [0, 30, 8000]
    assert none.ratio + 0.2 < many.ratio > few.ratio + 0.1
    assert {run.train_tokens for run in report.runs} == {0}
    from_table, from_random = audit(layers=3, attacks="sem", queries="4k", train_from=()).runs
    assert (from_table.start, from_random.start) == ("table", "random")
    assert from_table.curve[0].ratio > from_random.curve[0].ratio + 0.3
    assert from_table.curve[-1].loss < from_table.curve[0].loss
    assert 0 < from_table.curve[0].query_tokens < from_table.query_tokens <= 4000


def test_a_large_model_is_streamed_to_the_same_scores(audit, world, tmp_path, monkeypatch):
    options = {"layers": [1, 3], "attacks": ["skip", "table"], "donors": world / "base"}
    held = audit(**options)
    monkeypatch.setattr("semiopen.vendor_sdk.audit.attacks.models._SMALL_PARAMETERS", 0)
    monkeypatch.setattr(Victim, "hold", lambda _: pytest.fail("The whole model was loaded."))
    streamed = audit(output=tmp_path / "streamed", max_recovery=0.5, **options)
    expected = [run.perplexity for run in held.runs]
    assert [run.perplexity for run in streamed.runs] == pytest.approx(expected, rel=1e-4)
    assert len(set(expected)) == 6
    assert "Fine-tuning was not measured" in " ".join(streamed.caveats)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "opt"])
def test_a_thief_in_bf16_gets_about_as_far(audit, tmp_path, monkeypatch, family):
    options = {"layers": 2, "attacks": ["table", "sem", "ft-all"], "train_from": "table"}
    options |= {"source": save_model(tmp_path / family, family), "queries": 900}
    exact = audit(learning_rate=1e-3, eval_tokens=256, **options).runs
    monkeypatch.setattr(precision, "uses_bf16", lambda _: True)
    rough = audit(output=tmp_path / "rough", learning_rate=1e-3, eval_tokens=256, **options).runs
    expected, actual = ([run.curve[-1].loss for run in runs] for runs in (exact, rough))
    assert expected != actual == pytest.approx(expected, rel=0.05)
