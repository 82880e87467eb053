import json
import math

import numpy as np
import pytest
import torch
from scipy import stats

from semiopen.formats.errors import DataError
from semiopen.vendor_sdk.audit.benchmarks import likelihood
from semiopen.vendor_sdk.audit.benchmarks.benchmark import Marks
from semiopen.vendor_sdk.audit.benchmarks.eval_files import read_eval
from semiopen.vendor_sdk.audit.benchmarks.overlap import without_overlap
from semiopen.vendor_sdk.audit.benchmarks.ratios import (
    compare,
    mean_corrected_interval,
    ratio_interval,
)
from semiopen.vendor_sdk.samples import read_samples
from support.tiny import VOCABULARY, make_model, make_tokenizer


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture
def read(tmp_path):
    def read(name, content, max_items=None):
        (tmp_path / name).write_text(content)
        samples, (benchmark,) = read_eval([tmp_path / name], max_items)
        assert samples == []
        return benchmark

    return read


CHOICES = ["ice", "fog", "tin", "oak"]
QUERY = {"query": "Question: Why?", "choices": CHOICES, "gold": 1}
ASKED = ("Question: Why?\nAnswer:", [" ice", " fog", " tin", " oak"], 1)
LETTERED = ("Why?\nA. ice\nB. fog\nC. tin\nD. oak\nAnswer:", [" A", " B", " C", " D"], 1)
LABELLED = {"text": CHOICES, "label": list("1234")}
NESTED = {"stem": "Why?", "choices": [{"text": c, "label": c[0].upper()} for c in CHOICES]}
MMLU_ROW = "Why?,ice,fog,tin,oak,B\n"
PIQA = {"goal": "Why?", "sol1": "ice", "sol2": "fog"}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", lines(QUERY), ASKED),
        ("a.json", json.dumps({"data": [QUERY]}), ASKED),
        ("a.csv", f'Title\n\nQuery;Choices;Gold\nQuestion: Why?;"{CHOICES}";1\n', ASKED),
        ("a.jsonl", lines({"question": "Why?", "choices": LABELLED, "answerKey": "2"}), ASKED),
        ("a.jsonl", lines({"question": NESTED, "answerKey": "F"}), ASKED),
        (
            "a.jsonl",
            lines({"question_stem": "It is", "choices": LABELLED, "answerKey": "2"}),
            ("It is", *ASKED[1:]),
        ),
        ("a.jsonl", lines({"question": "Why?", "choices": CHOICES, "answer": 1}), LETTERED),
        ("a.jsonl", lines({"question": "Why?", "choices": CHOICES, "answer": "fog"}), LETTERED),
        ("a.csv", MMLU_ROW, LETTERED),
        ("a.csv", f"```csv\n{MMLU_ROW}```\n", LETTERED),
        ("a.csv", 'text\n"Why?",ice,fog,tin,oak,B\n', LETTERED),
        ("a.txt", MMLU_ROW.replace(",", "\t"), LETTERED),
        ("a.csv", "question,A,B,C,D,answer\n" + MMLU_ROW, LETTERED),
        ("a.jsonl", lines(PIQA | {"label": 1}), (ASKED[0], [" ice", " fog"], 1)),
        (
            "a.jsonl",
            lines({"passage": "It is.", "question": "is it", "answer": True}),
            ("It is.\nQuestion: is it?\nAnswer:", [" no", " yes"], 1),
        ),
        (
            "a.jsonl",
            lines({"activity_label": "Do", "ctx": "[step] Mix", "endings": CHOICES, "label": "1"}),
            ("Do: Mix", *ASKED[1:]),
        ),
        ("a.jsonl", lines({"context": "It is ", "continuation": "ice"}), ("It is", [" ice"], 0)),
        ("LAMBADA_test.jsonl", lines({"text": "It is ice"}), ("It is", [" ice"], 0)),
    ],
)
def test_each_layout_gives_its_prompt_and_answer(read, name, content, expected):
    (item,) = read(name, content).items
    assert (item.context, item.continuations, item.answer) == expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", lines(QUERY, QUERY | {"gold": 4}), "none of the item's 4 choices"),
        ("a.jsonl", lines(QUERY, QUERY | {"gold": -1}), "none of the item's 4 choices"),
        ("a.jsonl", lines(QUERY, QUERY | {"gold": None}), "no answer"),
        ("a.jsonl", lines(QUERY, QUERY | {"choices": ["ice"]}), "fewer than 2"),
        ("a.jsonl", lines(QUERY, {"text": "Prose."}), "no query"),
        ("a.jsonl", "\n" + lines({"question": "Why?", "choices": CHOICES, "answer": ""}), "no ans"),
        ("a.jsonl", "\n" + lines(PIQA), "a-labels.lst"),
        ("a.csv", MMLU_ROW + MMLU_ROW.replace("B", "E"), "none of the item's 4 choices"),
        ("a.csv", MMLU_ROW + "Why?,ice,fog\n", "3 cells where the other rows have 6"),
        ("a.csv", "question,A,B,answer\nWhy?,ice,fog,\n", "no answer"),
    ],
)
def test_a_bad_item_is_refused_by_file_and_line(read, name, content, cause):
    with pytest.raises(DataError, match=f"Line 2 of .*{name} .*{cause}"):
        read(name, content, max_items=1)


def test_a_faulty_table_of_samples_is_not_taken_for_headerless_mmlu(read):
    with pytest.raises(DataError, match=r"Line 4 .* where the header on line 1 has 6"):
        read("a.csv", "text,t,u,v,w,grade\n" + MMLU_ROW * 2 + "short\n")


def test_piqa_answers_come_from_the_file_beside_it(read, tmp_path):
    labels = tmp_path / "valid-labels.lst"
    labels.write_text("1\r\n0\r\n")
    assert [item.answer for item in read("valid.jsonl", lines(PIQA, PIQA)).items] == [1, 0]
    with pytest.raises(DataError, match="2 answers for the 1 items"):
        read("valid.jsonl", lines(PIQA))
    labels.write_text("1\n2\n")
    with pytest.raises(DataError, match=r"Line 2 of .*valid-labels\.lst"):
        read("valid.jsonl", lines(PIQA, PIQA))


def test_text_stays_text_and_names_are_unique(tmp_path):
    files = {
        "a.txt": "One, two.\nThree.\n",
        "b.jsonl": lines({"question": "Why?", "answer": "A"}, {"text": "It is ice"}),
        "c.csv": "text,t,u,v,w,grade\nProse,1,2,3,4,A\n",
        "x/quiz.jsonl": lines(QUERY),
        "y/quiz.jsonl": lines(QUERY),
        "piqa/dev.jsonl": lines(QUERY),
    }
    paths = [tmp_path / name for name in files]
    for path, content in zip(paths, files.values(), strict=True):
        path.parent.mkdir(exist_ok=True)
        path.write_text(content)
    samples, benchmarks = read_eval(paths, 1)
    assert samples == read_samples(paths[:3])
    assert [(b.name, b.group) for b in benchmarks] == [
        ("quiz.jsonl", None),
        ("quiz.jsonl (2)", None),
        ("piqa/dev.jsonl", "commonsense reasoning"),
    ]


def test_a_subset_is_fixed_and_spread_over_the_file(read):
    content = lines(*(QUERY | {"query": str(n)} for n in range(100)))
    few, more = ([int(i.context) for i in read("a.jsonl", content, n).items] for n in (10, 30))
    assert len(few) == 10
    assert set(few) < set(more)
    assert few[0] < 50 < few[-1]


def test_the_public_files_are_read_whole(shared):
    names = ["arc-easy/arc_easy.jsonl", "piqa/valid.jsonl", "boolq/boolq.jsonl"]
    mmlu = sorted((shared / "data/mmlu/val").glob("*.csv"))
    samples, found = read_eval([shared / "data" / name for name in names] + mmlu, None)
    assert samples == []
    assert [len(benchmark.items) for benchmark in found[:3]] == [2376, 1838, 3270]
    assert sum(len(benchmark.items) for benchmark in found[3:]) == 1531
    assert {benchmark.group for benchmark in found[3:]} == {"general ability"}


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "opt"])
def test_batches_give_the_likelihoods_of_single_passes(family, monkeypatch):
    monkeypatch.setattr(likelihood, "_BATCH_LOGITS", 40 * VOCABULARY)
    model, tokenizer = make_model(family, max_position_embeddings=24), make_tokenizer()
    pairs = [("abcdefg"[:n] * n, rest) for n in range(1, 8) for rest in (" a", " b", " longer")]
    sizes = []
    hook = model.register_forward_hook(lambda _, __, output: sizes.append(output.logits.numel()))
    found = likelihood.likelihoods(model, tokenizer, pairs)
    hook.remove()
    assert len(sizes) < 7
    assert max(sizes) <= 40 * VOCABULARY
    for (context, rest), (log_probability, _) in zip(pairs, found, strict=True):
        ids = torch.tensor(tokenizer.encode(context + rest)[-25:])
        scores = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])
        assert log_probability == pytest.approx(scores[-len(rest) :].sum().item(), abs=1e-3)


def test_a_last_word_counts_only_if_every_token_is_the_likeliest(read):
    model, tokenizer = make_model(), make_tokenizer()
    space, x = tokenizer.encode(" x")

    def say_x_after_a_space(_, args, kwargs, output):
        ids = kwargs["input_ids"][:, -output.logits.shape[1] :]
        output.logits = torch.eye(VOCABULARY)[torch.where(ids == space, x, space)]

    model.register_forward_hook(say_x_after_a_space, with_kwargs=True)
    benchmark = read("lambada.jsonl", lines(*({"text": t} for t in ("a x", "bb y", "ccc xx"))))
    marks = benchmark.score(model, tokenizer)
    assert (marks.per_item, marks.chance, marks.group) == ([1, 0, 0], 0, "reading comprehension")
    assert Marks.parse(marks.model_dump_json().encode(), "Marks") == marks


def test_a_diverged_model_still_gets_marks(read):
    model = make_model()
    model.lm_head.weight.data.fill_(math.nan)
    benchmark = read("a.jsonl", lines(QUERY, QUERY | {"choices": ["ice", "fog"]}))
    marks = benchmark.score(model, make_tokenizer())
    assert (marks.score, marks.chance) == (0, 0.375)


def marked(per_item, chance=0.25):
    per_item = list(map(float, per_item))
    score, items = np.mean(per_item), len(per_item)
    return Marks(
        kind="choice", group=None, items=items, score=score, chance=chance, per_item=per_item
    )


def marks(right, items=100, chance=0.25):
    return marked(np.arange(items) < right, chance)


def test_ratios_with_and_without_chance(read):
    benchmark = read("a.jsonl", lines(QUERY))
    score = compare(benchmark, marks(75), marks(50))
    assert (score.ratio, score.corrected) == pytest.approx((2 / 3, 0.5))
    margin = 1.96 * math.sqrt(2 / 9 / 75)
    assert score.interval == pytest.approx([2 / 3 - margin, 2 / 3 + margin], abs=0.012)
    assert score == compare(benchmark, marks(75), marks(50))


@pytest.mark.parametrize(("items", "chance"), [(2, 0.25), (20, 0.5), (100, 0.25), (500, 0.1)])
def test_a_victim_that_may_be_guessing_gives_no_ratio(read, items, chance):
    benchmark, replica = read("a.jsonl", lines(QUERY)), marks(items, items, chance)
    least = int(stats.binom.isf(0.05, items, chance)) + 1  # By the exact test.
    for right in (0, least - 1):
        score = compare(benchmark, marks(right, items, chance), replica)
        assert (score.ratio, score.corrected, score.interval) == (None, None, None)
    if least < items:
        assert compare(benchmark, marks(least + 2, items, chance), replica).ratio > 1


def test_a_few_right_answers_give_no_ratio_where_chance_is_nil(read):
    benchmark, replica = read("a.jsonl", lines(QUERY)), marks(9, 500, 0)
    assert compare(benchmark, marks(3, 500, 0), replica).ratio is None
    assert compare(benchmark, marks(9, 500, 0), replica).ratio == 1


def test_the_mean_corrected_ratio_has_the_interval_that_scipy_finds():
    generator = np.random.default_rng(1)
    pairs, resampled = [], []
    for items, chance in ((300, 0.25), (400, 0.5)):
        victim = generator.random(items) < 0.8
        replica = victim & (generator.random(items) < 0.8)
        pairs.append((marked(victim, chance), marked(replica, chance)))
        found = stats.bootstrap(
            (victim - chance, replica - chance),
            lambda victim, replica, axis: replica.mean(axis) / victim.mean(axis),
            paired=True,
            method="percentile",
            rng=generator,
        )
        resampled.append(found.bootstrap_distribution)
    interval = mean_corrected_interval(pairs)
    assert interval == pytest.approx(np.quantile(np.mean(resampled, 0), [0.025, 0.975]), abs=0.015)

    guessed, unmarked = (marks(n).model_copy(update={"per_item": None}) for n in (26, 80))
    assert mean_corrected_interval([*pairs, (guessed, unmarked)]) == interval
    assert mean_corrected_interval([*pairs, (unmarked, unmarked)]) is None
    assert mean_corrected_interval([(guessed, guessed)]) is None


def test_the_interval_is_paired_and_absent_where_it_has_no_end():
    victim = np.arange(50)
    assert ratio_interval(victim / 2, victim) == [0.5, 0.5]
    assert ratio_interval(np.ones(50), victim == 3) is None
    assert ratio_interval(np.ones(1), np.ones(1)) is None


WORDS = [f"w{n}" for n in range(30)]
HAN = "".join(chr(0x4E00 + n) for n in range(30))


@pytest.mark.parametrize(
    ("scored", "dropped", "kept"),
    [
        ("Don't stop!", "  DO N'T   stop ", "don't stop now"),
        (" ".join(WORDS), "So " + ", ".join(WORDS[5:18]), "So " + " ".join(WORDS[5:17])),
        (" ".join(WORDS[:6]), " ".join(["So", *WORDS]), " ".join(["So", *WORDS[:5], "no"])),
        (" ".join(WORDS[:5]), " ".join(WORDS[:5]), " ".join(WORDS)),
        (HAN, f"我{HAN[5:10]}。{HAN[10:18]}们", f"我{HAN[5:17]}们"),
        ("???", "? ? ?", "!!!"),
    ],
)
def test_overlapping_samples_are_dropped(scored, dropped, kept):
    assert without_overlap([kept, dropped, kept], iter([scored])) == [kept, kept]


def test_a_question_is_found_without_its_prompt(read):
    benchmark = read("a.jsonl", lines(QUERY | {"query": "Question: Why is the sky so blue?"}))
    samples = ["Tell me: why is the sky so blue? Light scatters.", "Fog is wet."]
    assert without_overlap(samples, benchmark.texts()) == samples[1:]
