"""pipeline and lm-evaluation-harness answer as with the stock model."""

import json

import pytest
from transformers import AutoTokenizer, pipeline

from semiopen import SealedError, SemiOpenModel
from support.tiny import prompts

pytestmark = pytest.mark.slow

PROMPTS = ["The seal", "A prompt that is longer than the others", "Why?"]
GREEDY = {"do_sample": False, "max_new_tokens": 12, "return_tensors": True}


def chat(prompt):
    return [{"role": "user", "content": prompt}]


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("inputs", [PROMPTS, list(map(chat, PROMPTS))], ids=["text", "chat"])
def test_a_pipeline_loaded_through_the_stub_gives_the_stock_tokens(source, package, inputs):
    ours = pipeline("text-generation", str(package), trust_remote_code=True)
    theirs = pipeline("text-generation", str(source))
    assert isinstance(ours.model, SemiOpenModel)
    assert ours(inputs, batch_size=3, **GREEDY) == theirs(inputs, batch_size=3, **GREEDY)


def test_a_pipeline_takes_a_model_that_is_already_loaded(model, stock, package):
    tokenizer = AutoTokenizer.from_pretrained(package)
    ours, theirs = (pipeline("text-generation", m, tokenizer=tokenizer) for m in (model, stock))
    assert ours(PROMPTS, **GREEDY) == theirs(PROMPTS, **GREEDY)


def test_a_pipeline_that_skips_the_stub_fails_rather_than_run_random_layers(package):
    with pytest.raises(ValueError, match="Could not load model"):
        pipeline("text-generation", str(package), trust_remote_code=False)


@pytest.mark.parametrize(
    "start",
    [
        lambda model: model.init_continuous_batching(),  # As the server does.
        lambda model: model.generate_batch(prompts().tolist(), max_new_tokens=2),
        lambda model: model.generate(prompts(), cache_implementation="paged", max_new_tokens=2),
    ],
    ids=["manager", "generate_batch", "paged"],
)
def test_continuous_batching_is_refused_by_name(model, start):
    with pytest.raises(SealedError, match="Continuous batching"):
        start(model)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """A local task for each of the three kinds of request that the harness makes."""
    folder = tmp_path_factory.mktemp("tasks")
    rows = [{"text": text, "choices": ["yes", "no", "not at all"], "gold": 1} for text in PROMPTS]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    kinds = {
        "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "gold"},
        "loglikelihood_rolling": {"doc_to_target": "text"},
        "generate_until": {
            "doc_to_target": "text",
            "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 12, "do_sample": False},
        },
    }
    for kind, fields in kinds.items():
        task = {
            "task": kind,
            "output_type": kind,
            "dataset_path": "json",
            "dataset_kwargs": {
                "data_files": {"test": str(folder / "rows.jsonl")},
                "cache_dir": str(folder / "cache"),
            },
            "test_split": "test",
            "doc_to_text": "text",
        }
        (folder / f"{kind}.yaml").write_text(json.dumps(task | fields))
    return folder, list(kinds)


@pytest.mark.usefixtures("model")
def test_the_harness_scores_a_package_as_it_scores_the_stock_model(
    source, package, tasks, monkeypatch
):
    import lm_eval
    from lm_eval.tasks import TaskManager

    # Otherwise datasets reports each load to its makers, even that of a local file.
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    folder, names = tasks

    def answers(**model_args):
        samples = lm_eval.simple_evaluate(
            model="hf",
            model_args=model_args,
            tasks=names,
            task_manager=TaskManager(include_path=str(folder), include_defaults=False),
            device="cpu",
            batch_size=2,
            bootstrap_iters=0,
        )["samples"]
        choices, rolling, texts = (
            [answer for sample in samples[name] for answer in sample["filtered_resps"]]
            for name in names
        )
        return [score for score, _ in choices] + rolling, texts

    scores, texts = answers(pretrained=str(package), trust_remote_code=True)
    stock_scores, stock_texts = answers(pretrained=str(source))
    assert len(scores) == 12
    assert scores == pytest.approx(stock_scores, abs=1e-4)
    assert len(set(texts)) == 3
    assert texts == stock_texts
