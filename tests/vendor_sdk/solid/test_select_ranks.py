"""Two CPU ranks under torchrun share `select`'s samples out, and answer as one process does."""

import json
import random

import pytest

from semiopen.vendor_sdk.solid.rounds import deal
from support.select_ranks import run
from support.tiny import make_model, make_tokenizer
from support.torchrun import two_ranks

pytestmark = pytest.mark.slow

CASES = ("early", "no depth")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("select-ranks")
    model = make_model(num_hidden_layers=3)
    model.lm_head.weight.data *= 0.3  # Keeps DD just under a random model's at every depth.
    model.save_pretrained(folder / "source")
    make_tokenizer().save_pretrained(folder / "source")
    generator = random.Random(3)
    texts = [f"{n} " + "".join(generator.choices("abcdefgh", k=4 + n % 23)) for n in range(49)]
    for name, lines in {"all": texts, "0": texts[:1], "1": texts[1:2]}.items():
        (folder / f"{name}.txt").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module")
def commands(folder):
    def select(data, *options):
        return ["select", f"{folder}/source", "--json", "--data", f"{folder}/{data}.txt", *options]

    return {
        "early": select("all", "--epsilon", "0.5"),
        # Its last round has one sample, so a rank sits that one out.
        "no depth": select("all", "--epsilon", "0", "--exact"),
        "other data": select("{rank}"),
        "pack": ["pack", f"{folder}/source", "--layers", "1", "-o", f"{folder}/package"],
    }


@pytest.fixture(scope="module")
def ranks(folder, commands):
    """What each rank did. Starting ranks is slow, so one launch holds every scenario."""
    (folder / "commands.json").write_text(json.dumps(commands))
    log = folder / "torchrun.log"
    with two_ranks(log, "select_ranks", folder) as launcher:
        assert launcher.wait(600) == 0, log.read_text()
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def alone(commands):
    return {case: run(commands[case]) for case in CASES}


def test_one_case_stops_early_and_the_other_tries_every_depth(alone):
    early, none = (json.loads(alone[case]["stdout"]) for case in CASES)
    assert (early["layers"], early["samples_used"]) == (1, 32)
    assert (none["layers"], len(none["depths"]), none["samples_used"]) == (None, 2, 49)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_one_process_its_answer(ranks, alone, case):
    def roughly(text):
        return pytest.approx(float(text), abs=1e-5)

    assert ranks[0][case]["status"] == alone[case]["status"]
    expected = json.loads(alone[case]["stdout"], parse_float=roughly)
    assert json.loads(ranks[0][case]["stdout"]) == expected


@pytest.mark.parametrize("case", CASES)
def test_each_sample_is_scored_by_one_rank_and_the_shares_are_even(ranks, alone, case):
    first, second = (rank[case]["scored"] for rank in ranks)
    assert sorted(first + second) == sorted(alone[case]["scored"])
    assert abs(sum(map(len, first)) - sum(map(len, second))) <= 2 * max(map(len, first))


@pytest.mark.parametrize("case", CASES)
def test_only_rank_0_prints(ranks, case):
    first, second = (rank[case] for rank in ranks)
    assert "Scoring depth 1" in first["stderr"]
    assert "under 1B parameters" in first["stderr"]
    assert (second["status"], second["stdout"], second["stderr"]) == (0, "", "")


@pytest.mark.parametrize("case", CASES)
def test_every_rank_gets_the_same_selection_to_the_bit(ranks, case):
    assert ranks[0][case]["chosen"] == ranks[1][case]["chosen"] != []


def test_ranks_with_different_data_all_refuse(ranks):
    for rank in ranks:
        assert (rank["other data"]["status"], rank["other data"]["scored"]) == (1, [])
        assert "were given different data" in rank["other data"]["stderr"]


def test_pack_refuses_several_processes(ranks, folder):
    for rank in ranks:
        assert rank["pack"]["status"] == 1
        assert "pack runs in one process" in rank["pack"]["stderr"]
    assert not list(folder.glob("*package*"))


def test_samples_are_dealt_by_length_and_keep_their_order():
    assert deal([1, 9, 2, 3, 3], 2) == [[1], [0, 2, 3, 4]]
    assert deal([4], 3) == [[0], [], []]
