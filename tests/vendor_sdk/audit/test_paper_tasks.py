"""`--task paper` on the harness's own definitions, with made-up records and a scripted model."""

import re
from types import SimpleNamespace

import datasets
import pytest
import torch
from lm_eval.api.model import LM

from semiopen.vendor_sdk.audit.benchmarks import squad
from semiopen.vendor_sdk.audit.benchmarks.harness import harness_benchmarks

pytestmark = pytest.mark.slow

TABLE_7 = {
    "piqa": 0,
    "winogrande": 0,
    "arc_easy": 0,
    "arc_challenge": 0,
    "hellaswag": 0,
    "lambada_openai": 0,
    "boolq": 0,
    "squadv2 (HasAns_EM)": 2,
    "squadv2 (HasAns_F1)": 2,
    "openbookqa": 0,
    "nq_open": 5,
    "triviaqa": 5,
    "humaneval": 0,
    "mbpp": 1,
    "gsm8k": 8,
    "mmlu": 5,
    "bbh": 3,
}
ASKED = "Riddle"
# These bring their own examples, and each example or question begins so.
OPENINGS = {"mbpp": "You are an expert Python programmer", "bbh": "(?m)^Q: "}


def record(path, n):
    text, four = f"{ASKED} {n}", ["w", "x", "y", "z"]
    asked = "goal question question_stem text input prompt ctx_a"
    others = "sol1 sol2 option1 option2 ctx_b activity_label passage title context target test code"
    shared = dict.fromkeys(asked.split(), text) | dict.fromkeys(others.split(), "x")
    shared |= {"entry_point": "x"}
    shared |= {"label": 0, "answerKey": "A", "endings": four, "test_list": four, "answer": "1"}
    shared |= {"sentence": f"{text} _ x", "choices": {"text": four, "label": [*"ABCD"]}}
    own = {
        "mmlu": {"choices": four, "answer": 0},
        "nq_open": {"answer": ["x"]},
        "trivia_qa": {"answer": {"aliases": ["x"]}},
        "squad_v2": {"answers": {"text": [[], ["red fox"], ["fox"]][n % 3]}},
    }
    return shared | own.get(path.rpartition("/")[2], {})


class Scripted(LM):
    def __init__(self, pretrained, **_):
        super().__init__()
        self.model = pretrained

    def loglikelihood(self, requests):
        return [(-1.0, False) for _ in self.generate_until(requests)]

    def generate_until(self, requests):
        self.model.prompts += [request.args[0] for request in requests]
        return [self.model.says] * len(requests)

    loglikelihood_rolling = None


def score(benchmark, says):
    model = SimpleNamespace(device=torch.device("cpu"), says=says, prompts=[])
    return benchmark.score(model, None), model.prompts


@pytest.fixture(autouse=True)
def local(monkeypatch):
    def load_dataset(path, **_):
        if path not in loaded:
            sizes = {"train": 9, "dev": 6, "validation": 6, "test": 2}
            records = [record(path, n) for n in range(30)]
            loaded[path] = {
                split: datasets.Dataset.from_list([records.pop() for _ in range(size)])
                for split, size in sizes.items()
            }
        return loaded[path]

    def load_metric(name):
        assert name == "code_eval"
        return SimpleNamespace(compute=lambda **_: ({"pass@1": 0.0}, None))

    loaded = {}
    monkeypatch.setattr("datasets.load_dataset", load_dataset)
    monkeypatch.setattr("evaluate.load", load_metric)
    monkeypatch.setattr("lm_eval.models.huggingface.HFLM", Scripted)


def test_the_paper_has_seventeen_rows_with_the_shots_of_its_table():
    shots = {}
    for benchmark in harness_benchmarks(["paper"], 2, allow_code=True):
        marks, prompts = score(benchmark, " x")
        assert marks.group
        assert len(marks.per_item) == 2
        opening = OPENINGS.get(benchmark.name, ASKED)
        (shots[benchmark.name],) = {len(re.findall(opening, prompt)) - 1 for prompt in prompts}
        if "squad" in benchmark.name:
            assert len(re.findall(r"Answer: (unanswerable|red fox|fox)\n\n", prompts[0])) == 2
    assert shots == TABLE_7


def test_a_task_that_is_named_alone_keeps_its_own_shots():
    (benchmark,) = harness_benchmarks(["gsm8k"], 1, allow_code=False)
    assert score(benchmark, "1")[1][0].count(ASKED) == 5 + 1


def test_squad_counts_only_questions_that_have_answers():
    exact, f1 = harness_benchmarks(["squadv2"], None, allow_code=False)
    assert exact.fingerprint() != f1.fingerprint()
    assert sorted(score(exact, " The fox.")[0].per_item) == [0, 0, 1, 1]
    assert sorted(score(f1, " The fox.")[0].per_item) == pytest.approx([2 / 3, 2 / 3, 1, 1])
    assert score(f1, "")[0].score == 0


@pytest.mark.parametrize(
    ("said", "answers", "expected"),
    [
        ("in the U.S.", ["Canada", "In US"], (1, 1)),
        ("fox fox fox den", ["a fox", "fox fox"], (0, 2 / 3)),
        ("", ["the", "fox"], (0, 0)),
        ("theatre", ["atre"], (0, 0)),
    ],
)
def test_squad_answers_are_compared_by_their_words(said, answers, expected):
    assert tuple(squad.marks(said, answers).values()) == pytest.approx(expected)
