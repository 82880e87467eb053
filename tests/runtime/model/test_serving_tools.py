"""pipeline, lm-evaluation-harness and `transformers serve` answer as with the stock model."""

import contextlib
import json
import os
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer, pipeline

from semiopen import SealedError, SemiOpenModel
from support.deployment import free_port
from support.processes import wait_until
from support.tiny import generated, make_tokenizer, prompts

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


@pytest.fixture(scope="module")
def post(package, tmp_path_factory):
    """Sends a request to a real server, and gives the choices in its one reply or many events."""
    log = tmp_path_factory.mktemp("serve") / "log"
    port = free_port()
    with log.open("w") as output:
        server = subprocess.Popen(
            [
                *(sys.executable, "-P", "-m", "semiopen.serve", package),
                *("--host", "127.0.0.1", "--port", str(port), "--device", "cpu"),
            ],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**os.environ, "HF_HUB_OFFLINE": "1"},
        )
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def send(route, **fields):
        body = {"model": str(package), "max_tokens": 12, "temperature": 0, **fields}
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/v1/{route}",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with opener.open(request, timeout=120) as response:
            lines = [line.removeprefix(b"data: ").strip() for line in response]
        events = [json.loads(line) for line in lines if line not in (b"", b"[DONE]")]
        return [choice for event in events for choice in event["choices"]]

    with contextlib.ExitStack() as stack:
        stack.callback(server.wait, 120)
        stack.callback(server.terminate)
        wait_until(lambda: server.poll() is not None or "running on" in log.read_text(), 300)
        assert server.poll() is None, log.read_text()
        yield send


def continuation(stock, text, stream=False):
    tokenizer = make_tokenizer()
    ids = tokenizer(text, return_tensors="pt").input_ids
    (tokens,) = generated(stock, ids, do_sample=False)
    answer = tokenizer.decode(tokens[ids.shape[1] :], skip_special_tokens=True)
    # A stream never sends the bytes of an unfinished last character.
    return answer.rstrip("\N{REPLACEMENT CHARACTER}") if stream else answer


def test_the_server_answers_chats_sent_at_once_as_the_stock_model_does(post, stock):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(lambda p: post("chat/completions", messages=chat(p)), PROMPTS))
    expected = [continuation(stock, f"[user]{prompt}[assistant]") for prompt in PROMPTS]
    assert len(set(expected)) > 1
    assert [choice["message"]["content"] for (choice,) in replies] == expected


@pytest.mark.parametrize("prompt", PROMPTS)
def test_the_server_streams_the_stock_answer(post, stock, prompt):
    choices = post("chat/completions", messages=chat(prompt), stream=True)
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    assert text
    assert text == continuation(stock, f"[user]{prompt}[assistant]", stream=True)


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_continues_plain_text_as_the_stock_model_does(post, stock, stream):
    choices = post("completions", prompt=PROMPTS[1], stream=stream)
    text = "".join(choice["text"] for choice in choices)
    assert text
    assert text == continuation(stock, PROMPTS[1], stream)
