"""`python -m semiopen.serve`, driven by the `openai` client."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.runtime.endpoint.loader import PackageLoader
from support.adapters import edit_json, save_adapter
from support.deployment import deployed
from support.endpoint import command, serving
from support.processes import wait_until
from support.tiny import generated, make_tokenizer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::semiopen.SemiOpenWarning")]

PROMPTS = ["The seal", "A prompt that is longer than the others", "Why?"]
OPEN_LAYERS = {"layers_to_transform": [2, 3]}


def chat(prompt):
    return [{"role": "user", "content": prompt}]


def continuation(stock, text, stream=False):
    tokenizer = make_tokenizer()
    ids = tokenizer(text, return_tensors="pt").input_ids
    (tokens,) = generated(stock, ids, do_sample=False)
    answer = tokenizer.decode(tokens[ids.shape[1] :], skip_special_tokens=True)
    # A stream never sends the bytes of an unfinished last character.
    return answer.rstrip("\N{REPLACEMENT CHARACTER}") if stream else answer


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("site"), source) as site:
        site.license_id, site.license = site.issue(tokens=1000, lease_tokens=1000)
        site.start_broker()
        site.enclave = site.start_enclave(site.license).ready()
        yield site


@pytest.fixture(scope="module")
def endpoint(site):
    with serving(site.package, site.folder, SEMIOPEN_ENCLAVE=str(site.enclave.file)) as endpoint:
        yield endpoint


def status(site):
    return semiopen.enclave_status(site.enclave.file)


def test_chats_sent_at_once_get_the_stock_answers(endpoint, stock):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(lambda prompt: endpoint.chat(chat(prompt)), PROMPTS))
    expected = [continuation(stock, f"[user]{prompt}[assistant]") for prompt in PROMPTS]
    assert len(set(expected)) > 1
    assert replies == expected


@pytest.mark.parametrize("prompt", PROMPTS)
def test_a_stream_is_the_stock_answer(endpoint, stock, prompt):
    text = endpoint.chat(chat(prompt), stream=True)
    assert text
    assert text == continuation(stock, f"[user]{prompt}[assistant]", stream=True)


@pytest.mark.parametrize("stream", [False, True])
def test_plain_text_is_continued_as_the_stock_model_does(endpoint, stock, stream):
    text = endpoint.complete(PROMPTS[1], stream)
    assert text
    assert text == continuation(stock, PROMPTS[1], stream)


def test_later_turns_cost_only_their_new_tokens(endpoint, site, stock):
    messages, text, before = [], "", status(site).tokens_used
    for turn in range(4):
        messages += chat(f"Turn {turn}")
        text += f"[user]Turn {turn}[assistant]"
        assert endpoint.chat(messages) == continuation(stock, text)
        # A random model's bytes are not text, so they would not come back as the same tokens.
        messages.append({"role": "assistant", "content": "~"})
        text += "~"
    assert status(site).tokens_used - before <= len(text) + 4 * 11


def test_a_spent_licence_is_told_in_words_until_it_is_topped_up(endpoint, site, stock):
    assert endpoint.health() == (200, {"status": "ok"})
    spender = site.load(enclave=site.enclave.file)
    ids = make_tokenizer()("x", return_tensors="pt").input_ids
    spender(ids.expand(status(site).tokens_left - 3, 1))

    with pytest.raises(openai.InternalServerError, match="top up the licence") as refusal:
        endpoint.chat(chat("One more"))
    assert (refusal.value.status_code, refusal.value.code) == (503, "license")
    code, body = endpoint.health()
    assert code == 503
    assert "top up the licence" in body["reason"]
    with pytest.raises(openai.APIError, match="top up the licence"):
        endpoint.chat(chat("One more"), stream=True)
    with pytest.raises(openai.APIError, match="tokens are spent"):
        endpoint.complete("Go", stream=True)  # It fails after its first tokens.

    site.builder.renew(site.license_id, add_tokens=1000)
    site.transfer()
    wait_until(lambda: endpoint.health()[0] == 200)
    assert endpoint.complete("Again") == continuation(stock, "Again")
    assert "Traceback" not in endpoint.log.read_text()


def test_health_follows_a_restart_and_a_request_outlasts_it(endpoint, site, stock):
    site.enclave.stop()
    code, body = endpoint.health()
    assert code == 503
    assert "cannot be reached" in body["reason"]
    site.enclave = site.start_enclave(site.license, file=site.enclave.file)
    assert endpoint.complete("Back") == continuation(stock, "Back")
    assert endpoint.health()[0] == 200


@pytest.mark.system
def test_several_api_servers_serve_an_adapter_with_a_child_enclave(source, package, tmp_path):
    adapter = tmp_path / "adapter"
    tuned = save_adapter(adapter, source, **OPEN_LAYERS)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(package))
    with serving(adapter, tmp_path, "--api-server-count", "2") as endpoint:
        assert endpoint.health()[0] == 200
        answer = endpoint.complete(PROMPTS[1])
    assert answer == continuation(tuned, PROMPTS[1])
    assert answer != continuation(AutoModelForCausalLM.from_pretrained(source), PROMPTS[1])


@pytest.mark.system
def test_an_adapter_of_sealed_layers_stops_the_server_in_a_line(source, package, tmp_path):
    save_adapter(tmp_path, source)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(package))
    ended = subprocess.run(
        command(tmp_path),
        capture_output=True,
        text=True,
        timeout=300,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
    )
    assert ended.returncode == 1
    assert "Error: Sealed layers cannot be adapted" in ended.stderr
    assert "Traceback" not in ended.stderr


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('{"base_model_name_or_path": "/moved/away"}', "which is not here"),
        ('{"base_model_name_or_path": null}', "does not name its package"),
        ("[", "does not name its package"),
    ],
)
def test_an_adapter_without_its_package_says_what_to_set(tmp_path, config, words):
    (tmp_path / "adapter_config.json").write_text(config)
    with pytest.raises(semiopen.SourceError, match=f"{words}.*base_model_name_or_path"):
        PackageLoader(object(), tmp_path).load_model_and_processor(str(tmp_path))
