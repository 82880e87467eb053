"""The opt-in cache of the enclave's outputs."""

import stat

import pytest
import torch

import semiopen
from semiopen import SemiOpenModel
from support.tiny import generated, left_padded, prompts
from support.training import Counting, assert_same_weights, examples, logits, losses, padded


@pytest.fixture
def cached(package, model):
    def load(size="1MB", **options):
        loaded = SemiOpenModel.from_pretrained(package, output_cache=size, **options)
        return loaded, Counting(loaded)

    return load


@pytest.fixture(params=["memory", "folder"])
def place(request, tmp_path):
    return {"output_cache_dir": tmp_path / "cache"} if request.param == "folder" else {}


def test_later_epochs_skip_the_enclave_and_train_the_same(cached, place, theirs, tmp_path):
    ours, sent = cached(**place)
    epochs = {"max_steps": 12}
    assert losses(ours, tmp_path, **epochs) == pytest.approx(losses(theirs, tmp_path, **epochs))
    assert_same_weights(ours, theirs)
    assert sent.calls == 4


def test_only_new_rows_are_sent(cached, stock):
    ours, sent = cached()
    for rows in (slice(0, 3), slice(1, 4)):
        batch = padded(examples()[rows])
        torch.testing.assert_close(ours(**batch).loss, stock(**batch).loss)
    assert sent.tokens == 3 * 7 + 8


def test_no_entry_answers_for_a_call_that_differs(cached, stock):
    ours, sent = cached()
    ids, steps = prompts(3), torch.arange(10)[None]
    calls = [
        {"input_ids": ids},
        {"input_ids": ids, "attention_mask": left_padded()["attention_mask"]},
        {"input_ids": ids, "position_ids": steps * 2},
        {"input_ids": ids, "position_ids": steps % 5},
        {"input_ids": ids, "position_ids": steps % 5, "attention_mask": torch.ones_like(ids)},
    ]
    for _ in "12":
        before = sent.calls
        for call in calls:
            for lowered in (False, True):
                with torch.autocast("cpu", enabled=lowered):
                    got, expected = (m(**call, use_cache=False).logits for m in (ours, stock))
                torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)
    assert sent.calls == before


def test_a_pass_that_was_answered_from_the_cache_can_be_continued(cached, stock):
    ours, _ = cached()
    ids = prompts(2)
    ours(ids[:, :-1])
    continued = ours(ids[:, -1:], cache=ours(ids[:, :-1]).cache).logits
    torch.testing.assert_close(continued, stock(ids).logits[:, -1:], atol=1e-4, rtol=0)


def test_generation_is_untouched(cached, stock):
    ours, sent = cached()
    assert generated(ours, prompts()) == generated(stock, prompts())
    assert sent.tokens == 10 + 11


def test_a_full_cache_keeps_what_it_has(cached, place, stock):
    ours, sent = cached(100_000, **place)
    rows = prompts(12, 100)[:, None]  # 12,800 bytes each.
    with pytest.warns(semiopen.SemiOpenWarning, match="is full"):  # noqa: PT031
        for row in (*rows, *rows):
            torch.testing.assert_close(ours(row).logits, stock(row).logits, atol=1e-4, rtol=0)
    assert 5 <= 24 - sent.calls <= 7
    if place:
        assert sum(p.stat().st_size for p in place["output_cache_dir"].iterdir()) <= 100_000


def test_a_folder_is_private_and_serves_later_runs(cached, tmp_path):
    folder = tmp_path / "cache"
    expected = cached(output_cache_dir=folder)[0](prompts()).logits
    later, sent = cached(output_cache_dir=folder)
    assert later(prompts()).logits.equal(expected)
    assert sent.calls == 0
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_a_folder_makes_room_for_a_new_run_and_shrinks_to_a_new_size(cached, tmp_path):
    folder = tmp_path / "cache"
    cached(output_cache_dir=folder)[0](prompts(40, 100))
    for seed in (2, 3):
        later, sent = cached("100KB", output_cache_dir=folder)
        for _ in "12":
            later(prompts(4, 100, seed))
        assert sent.calls == 1
        assert (folder / "outputs.sqlite3").stat().st_size <= 100_000


def test_packages_do_not_share_entries(cached, tied, tmp_path):
    folder = tmp_path / "cache"
    cached(output_cache_dir=folder)[0](prompts())
    other = SemiOpenModel.from_pretrained(tied[1], output_cache="1MB", output_cache_dir=folder)
    expected = SemiOpenModel.from_pretrained(tied[1])(prompts()).logits
    torch.testing.assert_close(other(prompts()).logits, expected)


def test_a_cache_that_breaks_does_not_end_the_run(cached, model, tmp_path):
    ours, _ = cached(output_cache_dir=tmp_path / "cache")
    (tmp_path / "cache/outputs.sqlite3").write_bytes(b"damaged" * 1000)
    with pytest.warns(semiopen.SemiOpenWarning, match="passed over"):
        assert ours(prompts(2)).logits.equal(logits(model))
    with pytest.raises(semiopen.FormatError, match="Delete it"):
        cached(output_cache_dir=tmp_path / "cache")


def test_a_folder_that_others_can_open_is_refused(cached, tmp_path):
    tmp_path.chmod(0o750)
    with pytest.raises(semiopen.SemiOpenError, match="chmod 700"):
        cached(output_cache_dir=tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("size", [0, -1, True, 1.5, "lots", "2G B", "1,5GB", None])
def test_a_size_is_required(cached, tmp_path, size):
    with pytest.raises(semiopen.SemiOpenError, match="size"):
        cached(size, output_cache_dir=tmp_path / "cache")
