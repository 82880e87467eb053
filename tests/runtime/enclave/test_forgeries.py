"""What a host could try with a stolen grant key, a known content key or its own disk."""

import json
import os
import time

import pytest

import semiopen
from semiopen.formats.files import write_private
from semiopen.formats.licensing.key_release import Answer, Challenge, SignedGrant
from semiopen.formats.package import shard
from semiopen.formats.package.signed import open_package
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.formats.wire.connection_file import read_connection_file
from semiopen.runtime.client.remote_enclaves import RemoteEnclaves
from semiopen.runtime.enclave.attestation.tsm import TsmAttester
from semiopen.runtime.enclave.lease.grant_sources import FileGrantSource
from semiopen.runtime.enclave.lease.key_request import KeyRequest
from support.engines import opened
from support.fake_amd import FakeAmd
from support.fake_tsm import FakeTsm
from support.requests import Asker
from support.spec_reader import unwrap_key
from support.tiny import generated, prompts

pytestmark = pytest.mark.slow


def signed_again(site, answer, change):
    root = open_package(site.package).manifest.root
    grant_key, _ = site.ledger._keyring.grant_key(root.fingerprint)
    fields = json.loads(answer.granted.grant.unverified_payload)
    change(fields)
    envelope = grant_key.sign_bytes(answer.granted.grant.payload_type, json.dumps(fields).encode())
    granted = SignedGrant(grant=envelope, certificate=answer.granted.certificate)
    return Answer(granted=granted).to_bytes()


def test_a_grant_key_alone_cannot_change_any_term_of_a_lease(site):
    asker = Asker(site, site.issue(lease_tokens=100)[1])
    pending = asker.request()
    answer = asker.granter.decide(pending.request)
    lease = json.loads(answer.granted.grant.unverified_payload)["lease"]
    for name, value in (lease | {"a later field": 0}).items():
        other = {name: value + 1 if isinstance(value, int) else "0" * 32}
        with pytest.raises(semiopen.GrantError, match="on these terms"):
            pending.accept(signed_again(site, answer, lambda f, o=other: f["lease"].update(o)))
    assert pending.accept(signed_again(site, answer, lambda _: None)).grant.lease.tokens == 100


@pytest.mark.parametrize("protocol", [1, 2, 3])
def test_the_key_is_wrapped_as_the_specification_says(site, protocol):
    asker = Asker(site, site.issue()[1])
    offer = Challenge(nonce=asker.granter.challenge().nonce, protocols=[protocol])
    pending = KeyRequest(asker.identity, offer.to_bytes())
    answer = asker.granter.decide(pending.request)
    key = unwrap_key(answer.granted.grant.unverified_payload, pending._private_key, protocol)
    assert key == site.ledger._keyring.seal(asker.identity.package.manifest.seal_id)[1]
    assert pending.accept(answer.to_bytes()).key == key


def test_an_enclave_cannot_be_talked_down_to_the_first_protocol(site):
    _, path = site.issue(tee="sev-snp", measurements=["11" * 48])
    hardware = Asker(site, path, TsmAttester(FakeTsm(FakeAmd())))
    lowered = Challenge(nonce="0" * 32, protocols=[1])
    with pytest.raises(semiopen.ProtocolError, match="upgrade semiopen in the broker"):
        KeyRequest(hardware.identity, lowered.to_bytes())

    asker = Asker(site, site.issue()[1])
    pending = asker.request()
    answer = asker.granter.decide(pending.request.model_copy(update={"protocol": 1}))
    with pytest.raises(semiopen.GrantError, match="on these terms"):
        pending.accept(answer.to_bytes())


@pytest.mark.parametrize("entry", ["model.layers.0.mlp.up_proj.weight", "__semiopen__.onnx.graph"])
def test_a_shard_changed_under_its_own_key_is_neither_served_nor_rekeyed(site, monkeypatch, entry):
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.builder_home))
    manifest, path = semiopen.inspect(site.package), site.package / "sealed.safetensors"
    tensors = [
        TensorSource.from_bytes(each.spec, bytes(len(each.data) if name == entry else each.data))
        for name, each in opened(site.package).items()
    ]
    path.unlink()
    key = site.builder._keyring.seal(manifest.seal_id)[1]
    forged = shard._seal(path, tensors, manifest.package_id, manifest.seal_id, key)
    assert forged.header_sha256 == manifest.shard_header_sha256

    enclave = site.start(site.builder_home, "enclave", "serve", site.package)
    assert enclave.wait() == 1
    assert "sealed.safetensors was changed after it was signed" in enclave.log
    with pytest.raises(semiopen.IntegrityError, match="changed after it was signed"):
        semiopen.rekey(site.package)
    assert list(semiopen.KeyStore().catalog().seals) == [manifest.seal_id]


def test_an_expired_grant_key_is_refused_though_there_is_no_licence(site, monkeypatch):
    serve = ("enclave", "serve", site.package, "--listen", "127.0.0.1:0")
    site.start(site.builder_home, *serve).ready()
    assert semiopen.enclave_status(site.folder / "enclave.json").license_id is None
    later = time.time() + 400 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(semiopen.GrantError, match="out of date"):
        semiopen.enclave_status(site.folder / "enclave.json")


def test_a_client_follows_a_restart_under_a_new_licence_but_not_into_a_simulation(site, stock):
    site.start_broker()
    first = site.start_enclave(site.issue()[1]).ready()
    model = site.load(enclave=first.file)
    first.stop()
    license_id, license = site.issue()
    site.start_enclave(license, file=first.file).ready()
    assert generated(model, prompts()) == generated(stock, prompts())
    assert semiopen.enclave_status(first.file).license_id == license_id

    simulated, path = read_connection_file(first.file), site.new_path("enclave")
    write_private(path, simulated.model_copy(update={"tee": "sev-snp"}).to_bytes())
    enclaves = RemoteEnclaves([path], open_package(site.package), None)
    write_private(path, simulated.to_bytes())
    assert [each.expected.tee for each in enclaves.endpoints()] == ["sev-snp"]


@pytest.mark.parametrize("name", ["used-nonces.txt", "answer.json"])
def test_a_link_in_the_exchange_folder_is_never_followed(site, tmp_path, name):
    secret = tmp_path / "machine-id"
    secret.write_text("ab" * 16 + "\n")
    source = FileGrantSource(tmp_path / "exchange", site.issue(broker=None)[1])
    os.symlink(secret, tmp_path / "exchange" / name)
    with pytest.raises(semiopen.FormatError, match="is a link"):
        source.exchange(source.challenge())
    written = [path for path in (tmp_path / "exchange").iterdir() if not path.is_symlink()]
    assert not any("abab" * 4 in path.read_text() for path in written)


@pytest.mark.parametrize(
    ("terms", "offered"), [({}, [1]), ({"tee": "sev-snp", "measurements": ["11" * 48]}, [2])]
)
def test_across_an_air_gap_only_hardware_needs_a_later_vendor(site, tmp_path, terms, offered):
    source = FileGrantSource(tmp_path / "exchange", site.issue(broker=None, **terms)[1])
    assert json.loads(source.challenge())["protocols"] == offered
