import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import semiopen
from support.tiny import generated

pytestmark = [pytest.mark.slow, pytest.mark.real_model]

PROMPTS = ["The capital of France is", "One, two, three, one, two, three, one,"]


@pytest.mark.parametrize(
    ("name", "half"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16), ("openai-community/gpt2", None)],
)
def test_a_real_model_gives_the_stock_logits_and_tokens(name, half, tmp_path):
    result = semiopen.pack(name, tmp_path / "package", layers=2)
    assert (result.manifest.name, len(result.manifest.version)) == (name, 40)
    tokenizer = AutoTokenizer.from_pretrained(result.output, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    single = tokenizer(PROMPTS[1], return_tensors="pt")

    for dtype in filter(None, (torch.float32, half)):
        stock = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        stitched = semiopen.SemiOpenModel.from_pretrained(result.output, dtype=dtype)
        if dtype == torch.float32:
            real = batch["attention_mask"].bool()
            expected = stock(**batch).logits[real]
            torch.testing.assert_close(stitched(**batch).logits[real], expected, atol=1e-4, rtol=0)
        modes = [
            (batch, {"do_sample": True}),
            (batch, {}),
            (batch, {"num_beams": 2}),
            (batch, {"cache_implementation": "static"}),
            (single, {"prompt_lookup_num_tokens": 3}),
        ]
        # In half precision a static cache rounds differently, and some CPUs are very slow.
        for inputs, options in modes if dtype == torch.float32 else modes[:2]:
            options = {**options, "max_new_tokens": 5}
            assert generated(stitched, inputs, **options) == generated(stock, inputs, **options)


def test_solid_on_public_data_agrees_with_the_reference_range(shared):
    result = semiopen.select(
        "distilbert/distilgpt2", data=shared / "data/general-1500.jsonl", max_samples=4, epsilon=0.5
    )
    # A random model is close to uniform over 50,257 tokens; the intact one scores about 3.5.
    assert result.dd_full == pytest.approx(10.83, abs=0.05)
    assert 6 < result.dd[0] < 13
    assert (result.samples_read, result.samples_used) == (1500, 4)


def test_a_table_rebuilds_a_real_model_at_solids_depth(shared, tmp_path, new_home):
    with pytest.warns(semiopen.SemiOpenWarning, match="not tried as a donor"):
        report = semiopen.audit(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            tmp_path,
            layers=1,
            attacks="table",
            eval=shared / "data/self-instruct/seed_tasks.jsonl",
            eval_tokens=1024,
        )
    assert report.runs[0].query_tokens <= 128_000
    assert report.runs[0].ratio >= 0.9
