"""One TCP enclave, under a memory cap, with many clients and rude ones."""

import contextlib
import copy
import json
import random
import resource
import socket
import ssl
import struct
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import semiopen
from semiopen.formats.wire.connection_file import parse_address
from semiopen.formats.wire.frames import Past, Tokens
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.connection import Connection
from semiopen.runtime.client.remote_enclaves import _endpoints, read_connection_file
from semiopen.runtime.client.steps import make_step
from support.deployment import deployed
from support.processes import wait_until
from support.tiny import AtStep, generated, prompts
from support.training import Counting

pytestmark = pytest.mark.slow

MAX_CLIENTS = 20


def endpoint_in(path):
    (endpoint,) = _endpoints(path, read_connection_file(path))
    return endpoint


@pytest.fixture(scope="module")
def served(source, tmp_path_factory):
    def cap_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))

    with deployed(tmp_path_factory.mktemp("served"), source) as site:
        site.start_broker()
        limits = ("--cache-mib", 1, "--step-mib", 256, "--max-clients", MAX_CLIENTS)
        _, path = site.issue(tokens="10M", lease_tokens=20_000)
        site.enclave = site.start_enclave(
            path, "--metrics", "127.0.0.1:0", *limits, preexec_fn=cap_memory
        ).ready()
        site.monitor = site.enclave.await_log(r"metrics are at (\S+)/\.")[1]
        site.endpoint = endpoint_in(site.enclave.file)
        site.model = site.load(enclave=site.enclave.file)
        yield site
        assert site.enclave.stop() == 0


@pytest.fixture
def connection(served):
    with contextlib.closing(Connection(served.endpoint)) as connection:
        yield connection


def metrics(served):
    with urllib.request.urlopen(f"{served.monitor}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        sample.name.removeprefix("semiopen_enclave_"): sample.value
        for family in families
        for sample in family.samples
    }


def call(connection, ids, past=None, attended=None):
    step, body = make_step(Tokens(ids, None, attended), "float32", past, True, [])
    return connection.step(step, body, 1 << 30)[0]


def test_16_client_processes_at_once_all_get_the_stock_tokens(served, stock):
    script = """
import json, multiprocessing, sys, torch, semiopen
from support.tiny import AtStep, generated, prompts
torch.set_num_threads(1)
model = semiopen.SemiOpenModel.from_pretrained(sys.argv[1], enclave=sys.argv[2])
together = multiprocessing.Barrier(16)
def work(seed):
    wait = [AtStep({1, 6}, lambda: together.wait(120))]
    ids = prompts(2, 5 + seed, seed)
    return generated(model, ids, num_beams=1 + seed % 2, stopping_criteria=wait)
with multiprocessing.get_context("fork").Pool(16) as pool:
    open("tokens.json", "w").write(json.dumps(pool.map(work, range(16), 1)))
raise SystemExit
"""
    client = served.start(served.customer_home, served.package, served.enclave.file, prelude=script)
    assert client.wait() == 0
    assert json.loads((served.folder / "tokens.json").read_text()) == [
        generated(stock, prompts(2, 5 + seed, seed), num_beams=1 + seed % 2) for seed in range(16)
    ]


def test_a_cache_evicted_by_another_client_is_replayed_and_memory_stays_bounded(
    served, stock, connection
):
    def crowd_out():
        for _ in range(3):
            assert call(connection, np.ones((8, 256), int)).problem is None
            assert metrics(served)["cache_bytes"] <= 2**20

    before = metrics(served)
    with pytest.warns(semiopen.SemiOpenWarning, match="sent, and counted, again"):
        actual = generated(served.model, prompts(), stopping_criteria=[AtStep({4}, crowd_out)])
    assert actual == generated(stock, prompts())
    after = metrics(served)
    assert after["refused_steps_total"] == before["refused_steps_total"] + 1
    assert after["tokens_total"] == before["tokens_total"] + 21 + 3 * 2048 + 13
    assert after["replays_total"] == before["replays_total"] + 1
    assert after["replayed_tokens_total"] == before["replayed_tokens_total"] + 13


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
def test_clients_whose_caches_nearly_fill_the_limit_pay_for_each_token_once(served, stock, options):
    """Five clients step in turn. At their longest, their caches take 90% of the limit."""
    length = int(0.9 * 2**20 / 5 / 256 / options.get("num_beams", 1)) - 12
    texts = [prompts(1, length, seed) for seed in range(5)]
    models, turn = [copy.deepcopy(served.model) for _ in texts], threading.Barrier(5)
    for model in models:
        model._stitch.boundary = EnclaveClient(served.model._stitch.boundary.locator)
    sent, before = [Counting(model) for model in models], metrics(served)

    def work(model, ids):
        in_step = [AtStep({1, 2, 3}, lambda: turn.wait(120))]
        return generated(model, ids, stopping_criteria=in_step, **options)

    with ThreadPoolExecutor(5) as pool:
        actual = list(pool.map(work, models, texts))
    after = metrics(served)
    for counted in sent:
        counted._boundary.close()
    assert actual == [generated(stock, ids, **options) for ids in texts]
    assert after["replays_total"] == before["replays_total"]
    assert after["tokens_total"] - before["tokens_total"] == sum(each.tokens for each in sent)
    assert max(each.tokens for each in sent) < 1.1 * (length + 12) * options.get("num_beams", 1)


def test_calls_past_the_memory_limit_are_refused_uncounted(served, connection):
    state = call(connection, np.ones((1, 2000), int)).state
    before = metrics(served)["tokens_total"]
    for reply in (
        call(connection, np.ones((1000, 1000), int)),
        call(connection, np.ones((1, 500_000), int), attended=np.ones((1, 500_000), bool)),
        call(connection, np.ones((4096, 1), int), Past(state=state, rows=[0] * 4096, length=2000)),
    ):
        assert "the enclave allows 256" in reply.problem.message
    refusal = call(connection, np.ones((1, 4097), int)).problem
    assert "cache of 1,048,832 bytes is past the enclave's limit of 1,048,576" in refusal.message
    assert metrics(served)["tokens_total"] == before


def test_clients_past_the_limit_are_refused_until_one_leaves(served):
    wait_until(lambda: metrics(served)["clients"] <= 1)
    with contextlib.ExitStack() as stack:
        while metrics(served)["clients"] < MAX_CLIENTS:
            stack.callback(Connection(served.endpoint).close)
        with pytest.raises(semiopen.EnclaveError, match="limit of 20 clients"):
            Connection(served.endpoint)
    wait_until(lambda: metrics(served)["clients"] <= 1)
    assert semiopen.enclave_status(served.enclave.file).tee == "simulated"


def test_garbage_and_stalled_peers_shut_nobody_out(served, stock, connection):
    generator = random.Random(0)
    with contextlib.ExitStack() as stack:
        for address in (served.endpoint.address, served.monitor.removeprefix("http://")):
            for n in range(200):
                peer = stack.enter_context(socket.create_connection(parse_address(address)))
                peer.sendall(generator.randbytes(200) if n % 10 == 0 else b"\x16")
        connection._socket.sendall(struct.pack(">IQ", 100, 100) + b"{")
        for _ in range(30):
            with contextlib.closing(Connection(served.endpoint)) as rude:
                header = generator.randbytes(generator.randrange(60))
                rude._socket.sendall(struct.pack(">IQ", len(header), 0) + header)
                assert rude._receive(0, 30)[0].problem.code == "format"
        served.model._stitch.boundary._disconnect()
        assert generated(served.model, prompts()) == generated(stock, prompts())
        with urllib.request.urlopen(f"{served.monitor}/health") as response:
            assert response.read() == b"ok\n"


def test_no_token_id_reaches_a_log_or_a_metric(served, connection):
    assert "vocabulary" in call(connection, np.array([[5, 987_654_321]])).problem.message
    logs = "".join(path.read_text() for path in served.folder.glob("log-*"))
    assert "987654321" not in (logs + str(metrics(served))).replace(",", "")
    assert json.loads(served.enclave.file.read_text())["access_token"] not in logs


def test_only_tls_1_3_is_spoken(served):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with (
        socket.create_connection(parse_address(served.endpoint.address)) as plain,
        pytest.raises(OSError, match=r"(?i)protocol.version|reset|eof"),
    ):
        context.wrap_socket(plain)


def test_a_connection_file_serves_only_its_own_package(served, package):
    with pytest.raises(semiopen.SignerError, match="the root key in"):
        semiopen.SemiOpenModel.from_pretrained(package, enclave=served.enclave.file)


def test_with_no_licence_it_serves_a_unix_socket_from_the_vendors_home_at_a_limited_rate(served):
    command = ("enclave", "serve", "package", "--max-steps-per-second", 2)
    enclave = served.start(served.builder_home, *command).ready()
    endpoint = endpoint_in(served.folder / "enclave.json")
    assert endpoint.address == f"unix:{served.folder}/enclave.sock"
    with contextlib.closing(Connection(endpoint)) as connection:
        assert connection.welcome.status.license_id is None
        problems = [call(connection, np.ones((1, 1), int)).problem for _ in range(50)]
    assert problems[0] is None
    assert {each.message for each in problems if each} == {"A client may send 2 steps a second."}
    assert enclave.stop() == 0
    assert not (served.folder / "enclave.sock").exists()
