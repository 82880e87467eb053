"""Many enclaves go on serving while their brokers are killed and the database restarts.

To repeat a run's choice of faults, set FAULT_SEED to the seed that it printed.
"""

import os
import random
import re
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import semiopen
from support.deployment import free_port
from support.processes import cli_json
from support.tiny import generated, prompts

pytestmark = [pytest.mark.system, pytest.mark.filterwarnings("ignore:The enclave's lease")]

ENCLAVES = 64
GENERATION_TOKENS = 10 + 11
LEASE_TOKENS = 16  # So that no generation can finish without a renewal.
LEAST_RENEWALS = 10
# How many brokers are killed, and how the database is stopped at the same time.
FAULTS = [
    (1, None),
    (1, None),
    (2, None),
    (3, None),
    (0, "fast"),
    (0, "immediate"),
    (1, "immediate"),
]


class Vendor:
    def __init__(self, site, postgres):
        self.site, self.postgres, self.ledger = site, postgres, postgres.new_database()
        site.ledger = semiopen.Licensing(site.broker_home, ledger=self.ledger)
        self.ports, self.brokers, self.faults = [free_port() for _ in range(3)], {}, Counter()

    def start(self, ports):
        for port in ports:
            words = ("broker", "serve", "--port", port, "--no-download")
            self.brokers[port] = self.site.start(self.site.broker_home, *words)
        for port in ports:
            self.brokers[port].ready()

    def suffer(self, chance, kills, mode):
        victims = chance.sample(self.ports, kills)
        for port in victims:
            assert self.brokers[port].process.poll() is None, self.brokers[port].log
            self.brokers[port].kill()
        if mode:
            self.postgres.stop(mode)
        time.sleep(chance.uniform(0.2, 1.5))
        if mode:
            self.postgres.start()
        self.start(victims)
        self.faults.update({"brokers killed": kills} | ({f"{mode} stops": 1} if mode else {}))


def logged(enclaves, pattern):
    return [len(re.findall(pattern, enclave.log)) for enclave in enclaves]


def test_no_generation_fails_and_the_ledger_agrees_to_the_token(site, stock, postgres, monkeypatch):
    seed = int(os.environ.get("FAULT_SEED") or secrets.randbelow(10**6))
    print(f"FAULT_SEED={seed}")
    chance, vendor = random.Random(seed), Vendor(site, postgres)
    urls = [f"http://127.0.0.1:{port}" for port in vendor.ports]
    _, path = site.issue(broker=urls, tokens="10M", lease_tokens=LEASE_TOKENS)
    monkeypatch.setenv("SEMIOPEN_LEDGER", vendor.ledger)
    vendor.start(vendor.ports)
    enclaves = []
    while len(enclaves) < ENCLAVES:
        starting = [site.start_enclave(path) for _ in range(8)]
        enclaves += [each.ready() for each in starting]
    models = [site.load(enclave=each.file) for each in enclaves]
    expected = [generated(stock, prompts(seed=n)) for n in range(ENCLAVES)]
    is_over, done = threading.Event(), [0] * ENCLAVES

    def generate(n):
        while not is_over.is_set():
            assert generated(models[n], prompts(seed=n)) == expected[n]
            done[n] += 1

    def await_renewals():
        """So that each fault strikes while requests are on their way."""
        goal = sum(logged(enclaves, r"Lease \d")) + chance.randint(ENCLAVES // 2, ENCLAVES)
        while sum(logged(enclaves, r"Lease \d")) < goal:
            for client in clients:
                assert not client.done(), client.exception()
            time.sleep(0.2)

    with ThreadPoolExecutor(ENCLAVES) as pool:
        clients = [pool.submit(generate, n) for n in range(ENCLAVES)]
        try:
            await_renewals()
            before, began, faults = logged(enclaves, r"Lease \d"), time.monotonic(), []
            while True:
                for fault in faults or chance.sample(FAULTS, len(FAULTS)):
                    vendor.suffer(chance, *fault)
                    await_renewals()
                renewals = [
                    a - b for a, b in zip(logged(enclaves, r"Lease \d"), before, strict=True)
                ]
                if min(renewals) >= LEAST_RENEWALS:
                    break
                faults = [chance.choice(FAULTS)]
            seconds = time.monotonic() - began
        finally:
            is_over.set()
    assert [client.exception() for client in clients] == [None] * ENCLAVES

    # Enclaves that were renewing met both a database that was down and no broker at all.
    causes = "not renewed.*answered 503", "not renewed.*cannot be reached"
    met = [sum(map(bool, logged(enclaves, cause))) for cause in causes]
    assert min(met) >= ENCLAVES // 8
    own = [semiopen.enclave_status(each.file).tokens_used for each in enclaves]
    assert own == [count * GENERATION_TOKENS for count in done]

    for enclave in enclaves[8:]:
        enclave.process.terminate()
    assert {enclave.wait() for enclave in enclaves[8:]} == {0}
    postgres.stop("immediate")
    for enclave in enclaves[:8]:  # These must keep their statements.
        enclave.process.terminate()
    assert {enclave.wait() for enclave in enclaves[:8]} == {0}
    postgres.start()
    assert cli_json("enclave", "settle", "--license", path, home=site.customer_home)["sent"] >= 8
    (usage,) = cli_json("license", "usage", home=site.broker_home)["licenses"]
    print(
        f"{dict(vendor.faults)} in {seconds:.0f} s, with {sum(renewals):,} renewals, at least "
        f"{min(renewals)} each. {met[0]} enclaves met a 503, and {met[1]} an absent broker. "
        f"{sum(done):,} generations used {sum(own):,} tokens. The ledger has {usage}."
    )
    counts = [usage[f"{kind}_tokens"] for kind in ("used", "leased", "lost")]
    assert (counts, usage["tokens_left"]) == ([sum(own), 0, 0], 10_000_000 - sum(own))
