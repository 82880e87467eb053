from importlib import resources

from semiopen.vendor_sdk.samples import default_samples, read_samples


def test_there_are_300_different_samples():
    samples = default_samples()
    assert len(samples) == len(set(samples)) == 300


def test_every_sample_has_25_to_55_words():
    assert [text for text in default_samples() if not 25 <= len(text.split()) <= 55] == []


def test_a_fifth_are_multiple_choice_and_a_fifth_are_arithmetic():
    assert sum("\nD. " in text for text in default_samples()) == 60
    assert sum("\n#### " in text for text in default_samples()) == 60


def test_multiple_choice_answers_repeat_the_option_they_name():
    questions = [text.split("\n") for text in default_samples() if "\nD. " in text]
    assert [lines for lines in questions if lines[-1].replace(":", ".", 1) not in lines] == []


def test_the_default_file_reads_the_same_as_user_data():
    data = resources.files("semiopen.vendor_sdk.samples") / "model-written.jsonl"
    with resources.as_file(data) as path:
        assert read_samples([path]) == default_samples()
