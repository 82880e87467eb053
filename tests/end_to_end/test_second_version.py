"""A vendor ships two versions to three customers, with a home for each party."""

import contextlib
import functools
import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

import semiopen
from support import forking
from support.deployment import Server, free_port
from support.engines import remembering_graphs
from support.killing import killed_at
from support.processes import cli, cli_json
from support.tiny import generated, prompts, save_model
from support.training import logits, losses

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hub_client")]

REPO = "acme/tiny"


class World:
    """Commands and servers are processes. A customer's models live in this one."""

    def __init__(self, folder, hub, monkeypatch):
        self.folder, self.hub, self.patch = folder, hub, monkeypatch
        self.port, self.servers, self.files = free_port(), contextlib.ExitStack(), 0
        (folder / "token").write_text(hub.token)

    def new_file(self):
        self.files += 1
        return self.folder / f"file-{self.files}"

    def run(self, party, *arguments, check=True):
        # A fork would share this process's connections to the hub.
        self.patch.setattr(forking, "is_on", "--endpoint" not in arguments)
        return cli(*arguments, home=self.folder / party, check=check, cwd=self.folder)

    def push(self, package, tag):
        where = ("--endpoint", self.hub.url, "--token-file", "token")
        self.run("vendor", "push", package, REPO, "--tag", tag, *where)

    def send_to_broker(self, package):
        self.run("vendor", "keys", "export", package, "-o", export := self.new_file())
        self.run("broker", "keys", "import", export)

    def serve(self, party, *arguments):
        server = Server(self.folder, self.folder / party, arguments)
        self.servers.callback(server.kill)
        return server

    def start_broker(self):
        return self.serve("broker", "broker", "serve", "--port", self.port, "--no-download").ready()

    def move_to_a_clean_machine(self, party):
        self.run(party, "keys", "backup", backup := self.new_file())
        shutil.rmtree(self.folder / party)
        self.run(party, "keys", "restore", backup)

    def become(self, party):
        self.patch.setenv("SEMIOPEN_HOME", str(self.folder / party))
        self.patch.setattr(forking, "is_on", False)

    def load(self, party, what=REPO, **options):
        self.become(party)
        cache = self.folder / party / "hub-cache"
        return semiopen.SemiOpenModel.from_pretrained(
            what, endpoint=self.hub.url, cache_dir=cache, **options
        )


@pytest.mark.parametrize("restored", [False, True], ids=["original home", "restored home"])
def test_a_second_version_breaks_and_exposes_nothing(
    hub, source, stock, tmp_path, monkeypatch, request, restored
):
    world = World(tmp_path, hub, monkeypatch)
    request.addfinalizer(world.servers.close)
    monkeypatch.setenv("HF_TOKEN", hub.reader_token)
    vendor = functools.partial(world.run, "vendor")
    later_source = save_model(tmp_path / "later", seed=5)
    expected = generated(stock, prompts())

    def pack(source, version):
        world.become("vendor")
        with remembering_graphs():
            semiopen.pack(
                source, tmp_path / version, layers=2, name="tiny", version=version, onnx=True
            )

    # v1 goes to three customers.
    pack(source, "v1")
    if restored:
        world.move_to_a_clean_machine("vendor")
    world.push("v1", "v1")
    ids = {}
    for customer in ("ada", "bo", "cy"):
        terms = ("--expires", "30d", "--tokens", "1M", "--tee", "simulated", "--disclose-weights")
        issued = vendor(
            *("license", "issue", "v1", "-o", f"{customer}.json", "--customer", customer, *terms),
            *("--broker", f"http://127.0.0.1:{world.port}", "--json"),
        )
        ids[customer] = json.loads(issued.stdout)["license_id"]
    world.send_to_broker("v1")
    broker = world.start_broker()
    for customer in ("bo", "cy"):
        model = world.load(customer, license=tmp_path / f"{customer}.json")
        assert generated(model, prompts()) == expected

    # One of them fine-tunes.
    model = world.load("ada", license=tmp_path / "ada.json", revision="v1")
    losses(model, tmp_path / "training")
    model.save_pretrained(tmp_path / "tuned")
    tuned_logits = logits(model)
    assert (tuned_logits - logits(stock)).abs().max() > 0.01
    del model

    if restored:
        broker.stop()
        for party in ("vendor", "broker"):
            before = cli_json("list", home=tmp_path / party)
            world.move_to_a_clean_machine(party)
            assert cli_json("list", home=tmp_path / party) == before
        world.start_broker()

    # The vendor rekeys, though killed at the first try, and revokes another.
    world.become("vendor")
    rekey, reseal = semiopen.rekey, semiopen.reseal
    assert killed_at(12, lambda: rekey(tmp_path / "v1", tmp_path / "v1b"))
    vendor("rekey", "v1", "-o", "v1b")
    world.push("v1b", "v1b")
    vendor("license", "renew", ids["ada"], "--add-seal", "v1b", "-o", "ada-v1.json")
    vendor("keys", "rotate")
    world.send_to_broker("v1b")
    world.run("broker", "license", "revoke", ids["bo"])
    with pytest.raises(semiopen.GrantError, match="revoked"):
        world.load("bo", license=tmp_path / "bo.json", revision="v1")

    # v2 follows.
    with pytest.raises(semiopen.SemiOpenError, match="tiny v1 seals 2 layers"):  # noqa: PT012
        world.become("vendor")
        semiopen.pack(later_source, tmp_path / "v2", layers=1, name="tiny")
    pack(later_source, "v2")
    world.push("v2", "v2")
    vendor(
        "license", "issue", "v2", "-o", "ada-v2.json", "--like", "ada.json", "--disclose-weights"
    )
    world.send_to_broker("v2")

    # A customer who has done nothing is told what to pin, and still has the old seal.
    with pytest.raises(semiopen.WrongPackageError, match=r"tiny v1 .* tiny v2 .* revision 'v1'"):
        world.load("cy", license=tmp_path / "cy.json")
    model = world.load("cy", license=tmp_path / "cy.json", revision="v1")
    assert generated(model, prompts()) == expected
    del model
    assert ": bo, cy." in vendor("keys", "retire", "v1").stderr
    world.send_to_broker("v1")
    with pytest.raises(semiopen.GrantError, match="retired"):
        world.load("cy", license=tmp_path / "cy.json", revision="v1")

    # The fine-tune moves to the new seal, though killed between two renames at the first try.
    assert killed_at(9, lambda: reseal(tmp_path / "tuned", tmp_path / "v1b"))
    assert "Run `semiopen reseal`" in world.run("ada", "doctor", "tuned", check=False).stdout
    world.run("ada", "reseal", "tuned", REPO, "--revision", "v1b", "--endpoint", hub.url)

    # v1 and v2 serve side by side.
    files = {version: tmp_path / f"enclave-{version}.json" for version in ("v1", "v2")}
    for version, folder in (("v1", "tuned"), ("v2", "v2")):
        world.serve(
            *("ada", "enclave", "serve", folder, "--license", f"ada-{version}.json"),
            *("--connection-file", files[version], "--listen", "127.0.0.1:0"),
        ).ready()
    newer = world.load("ada", enclave=files["v2"])
    tuned = world.load("ada", tmp_path / "tuned", enclave=files["v1"])
    later_stock = AutoModelForCausalLM.from_pretrained(later_source)
    assert generated(newer, prompts()) == generated(later_stock, prompts()) != expected
    assert logits(tuned).equal(tuned_logits)

    # The customer rolls back.
    with pytest.raises(semiopen.WrongPackageError) as wrong:
        world.load("ada", enclave=files["v1"])
    assert wrong.value.revision == "v1b"
    older = world.load("ada", enclave=files["v1"], revision=wrong.value.revision)
    assert generated(older, prompts()) == expected
    refusal = world.run("ada", "enclave", "serve", "v2", "--license", "ada-v1.json", check=False)
    assert "Pin revision 'v1b'" in refusal.stderr

    seals = [
        seal
        for each in cli_json("list", home=tmp_path / "vendor")["packages"]
        for seal in each["seals"]
    ]
    assert [(s["pushes"][0]["revision"], bool(s["retired_at"])) for s in seals] == [
        ("v1", True),
        ("v1b", False),
        ("v2", False),
    ]
