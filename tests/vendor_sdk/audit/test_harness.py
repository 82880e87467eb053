import json
import os
import random
import sys

import pytest

from semiopen.formats.errors import SemiOpenError
from semiopen.vendor_sdk.audit.benchmarks import harness as _harness
from semiopen.vendor_sdk.audit.benchmarks.eval_files import read_eval
from semiopen.vendor_sdk.audit.benchmarks.harness import harness_benchmarks
from semiopen.vendor_sdk.audit.benchmarks.paper import PAPER_TASKS, paper_group
from semiopen.vendor_sdk.audit.benchmarks.ratios import compare
from support.tiny import make_model, make_tokenizer

ITEMS = 24


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    # Otherwise datasets reports each load to its makers, even that of a local file.
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    generator = random.Random(0)

    def word(length):
        return "".join(generator.choices("abcdefgh", k=length))

    records = [
        {
            # The longest questions exceed the model's limit.
            "query": f"Question: {word(3 + 2 * n)}?",
            "choices": [word(3) for _ in range(2 + n % 2)],
            "gold": generator.randrange(2),
        }
        for n in range(ITEMS)
    ]
    path = tmp_path_factory.mktemp("harness") / "rows.jsonl"
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture
def task_file(rows, tmp_path):
    def write(name="quiz", data=rows, **fields):
        task = {
            "task": name,
            "output_type": "multiple_choice",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": f"{rows}.cache"},
            "test_split": "test",
            "doc_to_text": "{{query}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "gold",
        }
        path = tmp_path / f"{name}.yaml"
        path.write_text(json.dumps({k: v for k, v in (task | fields).items() if v is not None}))
        return str(path)

    return write


def group_file(folder, *members):
    (folder / "both.yaml").write_text(json.dumps({"group": "both", "task": members}))
    return str(folder / "both.yaml")


@pytest.mark.parametrize("max_items", [None, 15])
def test_a_file_is_marked_as_the_harness_marks_it(rows, task_file, max_items):
    (theirs,) = harness_benchmarks([task_file()], max_items, allow_code=False)
    (ours,) = read_eval([rows], max_items)[1]
    tokenizer, seen = make_tokenizer(), []
    for seed in (0, 1):
        model = make_model(seed=seed, max_position_embeddings=48)
        expected, found = theirs.score(model, tokenizer), ours.score(model, tokenizer)
        assert found.per_item == expected.per_item
        assert (found.score, found.chance) == pytest.approx((expected.score, expected.chance))
        assert expected.items == (max_items or ITEMS)
        seen.append(expected)
    assert seen[0].per_item != seen[1].per_item
    assert all(item.context in theirs.texts() for item in ours.items)


def test_a_group_is_one_benchmark_with_one_limit(task_file, tmp_path):
    task_file("quiz")
    task_file(
        "essay",
        output_type="generate_until",
        doc_to_choice=None,
        doc_to_target="query",
        generation_kwargs={"until": ["\n"], "max_gen_toks": 2, "do_sample": False},
    )
    (benchmark,) = harness_benchmarks([group_file(tmp_path, "quiz", "essay")], 12, False)
    marks = benchmark.score(make_model(), make_tokenizer())
    assert (benchmark.name, marks.items, len(marks.per_item)) == ("both", 12, 12)
    assert 0 < marks.chance < 1 / 3


def test_a_score_that_is_no_mean_has_no_interval(task_file):
    metric = {"metric": "acc", "aggregation": "median", "higher_is_better": True}
    (benchmark,) = harness_benchmarks([task_file(metric_list=[metric])], None, False)
    marks = benchmark.score(make_model(), make_tokenizer())
    assert marks.per_item is None
    perfect = marks.model_copy(update={"score": 1.0})
    score = compare(benchmark, perfect, perfect)
    assert (score.ratio, score.interval) == (1, None)


def test_code_is_refused_before_anything_is_loaded(task_file, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_ALLOW_CODE_EVAL", raising=False)
    path = task_file("coding", unsafe_code=True)
    (allowed,) = harness_benchmarks([path], 2, allow_code=True)
    assert allowed.score(make_model(), make_tokenizer()).items == 2
    assert "HF_ALLOW_CODE_EVAL" not in os.environ

    monkeypatch.setattr("lm_eval.tasks.TaskManager.load", lambda *_: pytest.fail("loaded"))
    monkeypatch.setattr(_harness, "_all_tasks", lambda: pytest.fail("not in its folder"))
    for task in (path, group_file(tmp_path, "coding")):
        with pytest.raises(SemiOpenError, match="--allow-code-execution"):
            harness_benchmarks([task], None, allow_code=False)
    with pytest.raises(SemiOpenError, match="Scoring humaneval and mbpp runs code"):
        harness_benchmarks(["paper"], None, allow_code=False)


def test_the_paper_has_sixteen_tasks_in_six_groups():
    groups = [paper_group(name) for name in PAPER_TASKS]
    assert groups == [task.group for task in PAPER_TASKS.values()]
    assert (len(groups), len(set(groups))) == (16, 6)
    assert [paper_group(name) for name in ("mmlu_pro", "search_easy", "sciq")] == [None] * 3


def test_bad_tasks_fail_when_they_are_loaded(task_file, tmp_path, monkeypatch):
    task_file("quiz")
    monkeypatch.setattr(_harness, "_all_tasks", lambda: _harness._manager(tmp_path, False))
    (tmp_path / "broken.yml").write_text("task: [")
    perplexity = task_file("ppl", output_type="loglikelihood_rolling", doc_to_choice=None)
    for task, cause in {
        "quizz": "no task named quizz. Did you mean quiz",
        str(tmp_path / "absent.yaml"): "does not exist",
        str(tmp_path / "broken.yml"): "cannot be read as a harness task",
        task_file("lost", data=tmp_path / "lost.jsonl"): "or its data cannot be loaded",
        perplexity: "no score on which higher is better",
    }.items():
        with pytest.raises(SemiOpenError, match=cause):
            harness_benchmarks([task], None, allow_code=False)


def test_a_missing_harness_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    assert harness_benchmarks([], None, allow_code=False) == []
    with pytest.raises(SemiOpenError, match=r"semiopen\[lm-eval\]"):
        harness_benchmarks(["piqa"], None, allow_code=False)
