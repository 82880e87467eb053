import pytest
from huggingface_hub import close_session, constants, get_session

import semiopen
from semiopen import SemiOpenModel, SemiOpenWarning, SourceError
from semiopen.runtime.hub.endpoint import HubAccess
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.hub.snapshot import Snapshot
from support.deployment import SIMULATED
from support.tiny import generated, prompts

pytestmark = pytest.mark.usefixtures("hub_client")

REPO = "acme/tiny"
FILES = {"config.json": b"{}", "model.safetensors": b"weights"}


def local_folder(repo, options, names=FILES):
    snapshot = Snapshot(repo, Hub(**options), ["config.json"])
    snapshot.fetch(names)
    snapshot.remember()
    return snapshot.folder


@pytest.fixture
def options(hub, tmp_path):
    return {"endpoint": hub.url, "token": hub.reader_token, "cache_dir": tmp_path / "cache"}


def test_a_model_loads_from_the_hub_and_then_from_its_symlinked_cache(
    hub, options, package, stock, model
):
    hub.seed(REPO, package, private=True, tag="v1")
    hub.seed(REPO, {})
    loaded = SemiOpenModel.from_pretrained(REPO, revision="v1", **options)
    assert generated(loaded, prompts()) == generated(stock, prompts())
    assert loaded.name_or_path == REPO
    (shard,) = options["cache_dir"].glob("*/snapshots/*/sealed.safetensors")
    assert shard.is_symlink()
    assert {each.authorization for each in hub.requests if each.to_storage} == {None}
    hub.requests.clear()
    cached = SemiOpenModel.from_pretrained(REPO, revision="v1", local_files_only=True, **options)
    assert generated(cached, prompts()) == generated(stock, prompts())
    assert hub.requests == []


def test_a_package_loads_from_a_subfolder(hub, options, package, model):
    hub.seed(REPO, {f"v[1]/{path.name}": path.read_bytes() for path in package.iterdir()} | FILES)
    loaded = SemiOpenModel.from_pretrained(REPO, subfolder="v[1]", **options)
    assert loaded.semiopen_manifest == model.semiopen_manifest
    assert not hub.downloads() & FILES.keys()


@pytest.mark.parametrize("tag", ["v1", None])
def test_the_revision_to_pin_is_found_before_any_weights_are_fetched(
    hub, options, source, new_home, tmp_path, tag
):
    first, second = (semiopen.pack(source, tmp_path / name, layers=2).output for name in "ab")
    terms = {"customer": "Acme", "expires": "1d", "tokens": 100, "broker": hub.url}
    semiopen.Licensing().issue(first, tmp_path / "license.json", **terms | SIMULATED)
    commit = hub.seed(REPO, first, tag=tag)
    hub.seed(REPO, second, tag="v2")
    with pytest.raises(semiopen.WrongPackageError, match=f"Pin revision '{tag or commit}'"):
        SemiOpenModel.from_pretrained(REPO, license=tmp_path / "license.json", **options)
    findings = semiopen.doctor(REPO, license=tmp_path / "license.json", **options).findings
    assert f"Pin revision '{tag or commit}'" in findings[1].hint
    assert hub.downloads() == {"semiopen.json", "model.sig"}


def test_only_signed_files_are_fetched(hub, options, package, package_copy):
    (package_copy / "demo.mp4").write_text("large")
    hub.seed(REPO, package_copy)
    semiopen.inspect(REPO, **options)
    assert hub.downloads() == {"semiopen.json", "model.sig"}
    assert semiopen.verify(REPO, **options).ok
    assert hub.downloads() == {path.name for path in package.iterdir()}


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "additional_chat_templates/other.jinja"]
)
def test_a_changed_or_unsigned_file_on_the_hub_stops_loading(hub, options, package, name):
    hub.seed(REPO, {path.name: path.read_bytes() for path in package.iterdir()} | {name: b"{}"})
    for local_files_only in (False, True):
        with pytest.raises(semiopen.IntegrityError, match=name):
            SemiOpenModel.from_pretrained(REPO, local_files_only=local_files_only, **options)


def test_the_signer_is_checked_before_any_weights_are_fetched(
    hub, options, package, source, new_home, tmp_path
):
    hub.seed(REPO, package)
    other = semiopen.pack(source, tmp_path / "other", layers=1).manifest.root
    (tmp_path / "other.pem").write_bytes(other.pem)
    with pytest.raises(semiopen.SignerError):
        SemiOpenModel.from_pretrained(REPO, vendor_key=tmp_path / "other.pem", **options)
    assert hub.downloads() == {"semiopen.json", "model.sig"}
    result = semiopen.verify(REPO, **options)
    assert (result.ok, result.signer) == (False, "unchecked")


def test_a_repo_that_is_no_package_is_not_downloaded(hub, options):
    hub.seed(REPO, FILES)
    with pytest.raises(SourceError, match=f"{REPO} is not a semiopen package"):
        SemiOpenModel.from_pretrained(REPO, **options)
    assert hub.downloads() == {"semiopen.json"}


def test_an_unfinished_update_leaves_the_cached_release_usable(
    hub, options, package, shallow_package
):
    hub.seed(REPO, package)
    assert semiopen.verify(REPO, **options).ok
    hub.seed(REPO, shallow_package)
    assert semiopen.inspect(REPO, **options).sealed_layers == 1
    hub.fail("object")
    with pytest.raises(SourceError, match="answered 500"):
        semiopen.verify(REPO, **options)
    cached = semiopen.verify(REPO, local_files_only=True, **options)
    assert (cached.ok, cached.manifest.sealed_layers) == (True, 2)
    hub.mend()
    assert semiopen.verify(REPO, **options).manifest.sealed_layers == 1


@pytest.mark.parametrize("token", [False, "hf_revoked", "hf_loopbackStrangerSecret"])
def test_a_refusal_is_not_answered_from_the_cache(hub, options, token):
    hub.seed(REPO, FILES, private=True)
    local_folder(REPO, options)
    with pytest.raises(SourceError, match="no repo of that name that you may read"):
        local_folder(REPO, options | {"token": token})


def test_an_outage_is_answered_from_the_cache_with_a_warning(hub, options):
    hub.seed(REPO, FILES)
    folder = local_folder(REPO, options, ["config.json"])
    hub.close()
    with pytest.warns(SemiOpenWarning, match="may be out of date"):
        assert local_folder(REPO, options, ["config.json"]) == folder
    with pytest.warns(SemiOpenWarning), pytest.raises(SourceError, match=r"partly.*be reached"):
        local_folder(REPO, options)


@pytest.mark.parametrize(
    ("repo", "given", "cause"),
    [
        ("acme/gated", {"token": False}, "acme/gated is gated"),
        ("acme/gated", {"token": "hf_loopbackStrangerSecret"}, "acme/gated is gated"),
        ("acme/absent", {}, "no folder acme/absent, and no repo"),
        (REPO, {"revision": "v9"}, "no revision 'v9'"),
        (REPO, {"revision": "0" * 40}, "no revision '0000"),
        (REPO, {"revision": "../up"}, "cannot name"),
        (REPO, {"local_files_only": True}, "not in the cache .* offline mode is on"),
        (REPO, {"local_files_only": True, "force_download": True}, "cannot be used offline"),
        ("./absent", {}, r"no folder \./absent\.$"),
    ],
)
def test_what_cannot_be_fetched_is_explained(hub, options, repo, given, cause):
    hub.seed(REPO, FILES)
    hub.seed("acme/gated", FILES, gated=True)
    with pytest.raises(SourceError, match=cause):
        local_folder(repo, options | given)


def test_offline_mode_asks_no_hub(hub, options, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(SourceError, match="offline mode is on"):
        local_folder(REPO, options)
    assert hub.requests == []


def test_a_server_that_is_no_hub_or_is_down_is_explained(hub, options):
    hub.fail("info", 200)
    hub.fail("resolve", 200)
    with pytest.raises(SourceError, match="did not answer as a hub does"):
        local_folder(REPO, options)
    hub.close()
    with pytest.raises(SourceError, match=f"{hub.url} cannot be reached"):
        local_folder(REPO, options)


def test_the_token_stays_confined_in_a_new_session_and_only_meanwhile(hub):
    header = f"Bearer {hub.token}"
    with HubAccess.resolve(hub.url, hub.token).confined():
        close_session()
        for url in (hub.url, hub.storage_url):
            get_session().get(url, headers={"Authorization": header})
    get_session().get(hub.storage_url, headers={"Authorization": header})
    assert [request.authorization for request in hub.requests] == [header, None, header]
