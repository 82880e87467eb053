"""The broker's metrics, its health and its warnings."""

import logging
import resource
import time
import urllib.error
import urllib.request

import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import semiopen
from semiopen.vendor_sdk.broker import watch
from support.deployment import Server
from support.processes import wait_until

DAY = 86_400


def fetch(url, body=None):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            url, body, 30
        ) as got:
            return got.status, got.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read().decode()


def samples(text):
    """By name, and then by the values of the labels."""
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = tuple(value for _, value in sorted(sample.labels.items()))
            found.setdefault(sample.name.removeprefix("semiopen_broker_"), {})[labels] = (
                sample.value
            )
    return found


def scrape(broker):
    return samples(generate_latest(broker.metrics.registry).decode())


def test_the_metrics_count_requests_and_follow_each_licence(fleet):
    broker, name = fleet.start(), 'Ærø "Ltd" \\n} 1'
    license_id, path = fleet.issue(broker, customer=name, tokens=5000, lease_tokens=1000)
    unlimited, _ = fleet.issue(broker, tokens="unlimited")
    fleet.join(broker)
    fleet.use(broker, path, 300)
    asker = fleet.asker(broker, path)
    assert fetch(broker.url + "/v1/grant", asker.request().request.to_bytes())[0] == 200
    assert (
        fetch(broker.url + "/v1/grant", asker.request(nonce="0" * 32).request.to_bytes())[0] == 403
    )
    broker.watch.look(time.time())
    seen = scrape(broker)
    assert (seen["grants_total"], seen["statements_total"]) == ({(): 2}, {(): 1})
    assert {check: n for check, n in seen["refusals_total"].items() if n} == {("nonce",): 1}
    assert seen["request_seconds_count"]["/v1/grant",] == 3
    assert (seen["errors_total"], seen["healthy"]) == ({(): 0}, {(): 1})
    terms = asker.license.terms
    labels = (name, license_id, terms.name, terms.version)
    gauges = ("used_tokens", "leased_tokens", "lost_tokens", "tokens_left", "expiry_time_seconds")
    assert [seen[f"license_{each}"][labels] for each in gauges] == [
        300,
        1000,
        0,
        3700,
        terms.expires,
    ]
    assert [key[1] for key in seen["license_used_tokens"]] == [license_id, unlimited]
    assert list(seen["license_tokens_left"]) == [labels]
    (key,) = semiopen.KeyStore().catalog().grant_keys.values()
    assert seen["grant_key_expiry_time_seconds"] == {(key.root,): key.not_after}


def test_it_warns_at_the_start_and_then_daily(fleet, caplog):
    broker, now = fleet.start(), time.time()
    fleet.issue(broker, expires="3d")
    fleet.join(broker)
    broker.watch.certificate_end = now + 14.5 * DAY
    counts = []
    for later in (0, 3600, DAY + 1):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "semiopen.broker"):
            broker.watch.look(now + later)
        counts.append([caplog.text.count(each) for each in ("Acme's licence", "TLS certificate")])
    assert counts == [[1, 0], [0, 0], [1, 1]]


def test_a_ledger_that_hangs_is_unhealthy(fleet, monkeypatch):
    broker = fleet.start()
    monkeypatch.setattr(watch, "_HEALTH_SECONDS", 0.2)
    with broker._home.ledger.transaction():
        assert fetch(broker.url + "/health")[0] == 503
    wait_until(lambda: fetch(broker.url + "/health")[0] == 200)


@pytest.fixture
def serve(fleet):
    servers = []

    def start(home, *arguments):
        command = ("broker", "serve", "--port", 0, "--metrics", "127.0.0.1:0", *arguments)
        servers.append(Server(fleet.folder, home, command))
        return servers[-1]

    yield start
    for server in servers:
        server.kill()


def urls(server):
    broker = server.await_log(r"Ready on (\S+)\n")[1]
    return broker, "http://" + server.await_log(r"Metrics on (\S+)\n")[1]


@pytest.mark.slow
def test_health_fails_on_both_addresses_while_a_grant_cannot_be_written(fleet, serve):
    broker = fleet.start()
    _, path = fleet.issue(broker, customer="Hidden Customer")
    fleet.join(broker)
    url, monitor = urls(server := serve(broker.folder))
    request = fleet.asker(broker, path).request().request.to_bytes()
    broker.stop()
    assert fetch(url + "/metrics")[0] == 404
    assert "Hidden Customer" in fetch(monitor + "/metrics")[1]
    # As on a full disk, and even for root, no write succeeds.
    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    assert fetch(url + "/v1/grant", request)[0] == 503
    wait_until(lambda: fetch(url + "/health")[0] == fetch(monitor + "/health")[0] == 503, 10)
    seen = samples(fetch(monitor + "/metrics")[1])
    assert (seen["healthy"][()], seen["errors_total"][()] >= 2) == (0, True)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)
    assert (fetch(url + "/health")[0], fetch(url + "/v1/grant", request)[0]) == (200, 200)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ledger.sqlite3", "keys/keystore.json"])
def test_it_does_not_start_on_a_damaged_file_and_names_it(fleet, serve, name):
    (broker := fleet.start()).stop()
    (broker.folder / name).write_bytes(b"damaged" * 1000)
    server = serve(broker.folder)
    assert server.wait() == 1
    assert str(broker.folder / name) in server.log


@pytest.mark.system
def test_a_scrape_works_while_the_database_is_down(fleet, serve, postgres):
    broker = fleet.start(ledger=(ledger := postgres.new_database()))
    license_id, _ = fleet.issue(broker)
    fleet.join(broker)
    url, monitor = urls(serve(broker.folder, "--ledger", ledger))
    postgres.stop("immediate")
    try:
        assert fetch(url + "/health")[0] == 503
        seen = samples(fetch(monitor + "/metrics")[1])
        assert (seen["healthy"][()], [k[1] for k in seen["license_tokens_left"]]) == (
            0,
            [license_id],
        )
        late = serve(broker.folder, "--ledger", ledger)
        assert (late.wait(), "cannot be used" in late.log) == (1, True)
    finally:
        postgres.start()
    wait_until(lambda: fetch(url + "/health")[0] == 200)
