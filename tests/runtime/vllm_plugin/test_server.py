"""`vllm serve PACKAGE` as a customer runs it: compiled, with two licensed enclaves and a broker."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import semiopen
from support.deployment import deployed
from support.processes import wait_until
from support.tiny import make_tokenizer
from support.under_vllm.models import greedy, prompt
from support.under_vllm.releases import NEWEST
from support.under_vllm.server import VllmServer

pytestmark = pytest.mark.system


class Site:
    def __init__(self, deployment, server, license, enclaves):
        self.deployment, self.server, self.license = deployment, server, license
        self.enclaves, self.client = enclaves, server.client

    def restart(self, index, license=None):
        old = self.enclaves[index]
        old.kill()
        new = self.deployment.start_enclave(license or self.license, file=old.file)
        self.enclaves[index] = new.ready()

    def used(self):
        return [semiopen.enclave_status(each.file).tokens_used for each in self.enclaves]

    def complete(self, ids, count, **options):
        return self.client.completions.create(
            model=str(self.deployment.package),
            prompt=ids,
            max_tokens=count,
            temperature=0,
            extra_body={"return_token_ids": True, "ignore_eos": True},
            **options,
        )

    def chat(self, messages, **options):
        model = str(self.deployment.package)
        return self.client.chat.completions.create(model=model, messages=messages, **options)


@pytest.fixture(scope="module")
def site(wide_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with deployed(folder, wide_llama[0]) as deployment:
        deployment.start_broker()
        _, license = deployment.issue(lease_tokens=10_000)
        enclaves = [deployment.start_enclave(license) for _ in range(2)]
        settings = {
            "SEMIOPEN_ENCLAVE": ":".join(str(each.ready().file) for each in enclaves),
            "SEMIOPEN_HOME": deployment.customer_home,
            "VLLM_CPU_KVCACHE_SPACE": 1,
        }
        options = {"dtype": "float32", "max_num_seqs": 8}
        server = VllmServer(NEWEST, deployment.package, folder / "vllm.log", settings, options)
        with contextlib.closing(server):
            site = Site(deployment, server.ready(), license, enclaves)
            assert site.used() == [0, 0]
            yield site


def test_many_users_get_the_stock_tokens_from_both_enclaves(site, wide_stock):
    prompts = [prompt(length) for length in range(3, 27, 3)]
    with ThreadPoolExecutor(len(prompts)) as users:
        replies = list(users.map(lambda ids: site.complete(ids, 6), prompts))
    found = [reply.choices[0].token_ids for reply in replies]
    assert found == [greedy(wide_stock, ids, 6) for ids in prompts]
    assert all(site.used())


def test_the_api_key_and_response_format_are_vllms_own(site):
    with pytest.raises(openai.AuthenticationError):
        site.client.with_options(api_key="another").models.list()
    schema = {"enum": ["yes", "no"]}
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    reply = site.chat([{"role": "user", "content": "Well?"}], response_format=shape, max_tokens=16)
    assert json.loads(reply.choices[0].message.content) in schema["enum"]


def test_a_chat_is_charged_once_for_each_token(site):
    before, messages = sum(site.used()), []
    # Bytes that are not text would come back as other tokens.
    letters = make_tokenizer().encode("abcdefghijklmnopqrstuvwxyz")
    for turn in range(6):
        messages.append({"role": "user", "content": f"This is question {turn}."})
        reply = site.chat(messages, max_tokens=3, extra_body={"allowed_token_ids": letters})
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    assert 0.95 < (sum(site.used()) - before) / reply.usage.total_tokens <= 1


def test_a_stream_rides_out_the_restart_of_every_enclave(site, wide_stock):
    found = []
    for chunk in site.complete(prompt(11), 60, stream=True):
        if not found:
            for enclave in site.enclaves:
                enclave.kill()
            site.restart(0)
            site.restart(1)
        found += chunk.choices[0].token_ids
    assert found == greedy(wide_stock, prompt(11), 60)
    assert sum(site.used()) > 11  # So it had not finished before they were killed.


def test_clients_are_told_of_a_missing_enclave_and_a_spent_licence(site, wide_stock):
    for enclave in site.enclaves:
        enclave.kill()
    with pytest.raises(openai.InternalServerError, match="enclave cannot be reached") as raised:
        site.complete(prompt(13), 4)
    assert raised.value.status_code == 503

    site.restart(0, site.deployment.issue(tokens=20, lease_tokens=20)[1])
    with pytest.raises(openai.APIError, match=r"licence"):
        list(site.complete(prompt(14), 30, stream=True))

    site.restart(0)

    def answer():
        with contextlib.suppress(openai.InternalServerError):
            return site.complete(prompt(14), 12).choices[0].token_ids

    assert wait_until(answer) == greedy(wide_stock, prompt(14), 12)
