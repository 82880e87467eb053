import logging
import shutil
import traceback

import pytest
from huggingface_hub import constants

import semiopen
from semiopen import SemiOpenError, SemiOpenWarning
from support.hub_repo import Repo, sha256

REPO = "acme/tiny"

# huggingface_hub draws this from its HTTP library for every part that it uploads.
pytestmark = [
    pytest.mark.usefixtures("hub_client"),
    pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning"),
]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def published(hub, revision="main"):
    files = hub.repos[REPO].files(revision)
    return {name: data for name, data in files.items() if name != ".gitattributes"}


def sent_nothing(hub):
    return not any(hub.calls(route) for route in ("preupload", "put", "commit", "validate_yaml"))


@pytest.mark.parametrize("chunk_size", [16 << 10, 1 << 30])
def test_one_commit_puts_the_signed_files_in_a_new_private_repo(
    hub, push, package, package_copy, chunk_size
):
    hub.chunk_size = chunk_size
    (package_copy / "root.key").write_text("stray secret")
    (package_copy / "epoch-3.ckpt").write_text("stray secret")
    result = push(package_copy)
    repo = hub.repos[REPO]
    assert (repo.private, result.private, result.warnings) == (True, True, [])
    assert result.commit == repo.branches["main"]
    assert published(hub) == contents(package)
    assert len(hub.calls("commit")) == 1
    assert bool(hub.calls("complete")) == (chunk_size < 1 << 20)
    assert not any(b"root.key" in each.body or b"epoch-3" in each.body for each in hub.requests)


def test_pushing_again_changes_nothing(hub, push):
    first = push(tag="v1")
    hub.requests.clear()
    second = push(tag="v1")
    assert (second.commit, first.changed, second.changed) == (first.commit, True, False)
    assert sent_nothing(hub)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_package_that_fails_its_check_reaches_no_hub(hub, push, package_copy, name):
    (package_copy / name).write_text("{}")
    with pytest.raises(semiopen.IntegrityError, match=name):
        push(package_copy)
    assert hub.requests == []


def test_a_strangers_package_needs_the_vendor_key(hub, push, package, new_home, tmp_path):
    with pytest.raises(semiopen.SignerError, match="unchecked"):
        push()
    assert hub.requests == []
    (tmp_path / "vendor.pem").write_bytes(semiopen.inspect(package).root.pem)
    assert push(vendor_key=tmp_path / "vendor.pem").changed


@pytest.mark.parametrize("case", ["public", "unstated", "created public"])
def test_a_repo_that_is_not_private_is_refused_unless_allowed(hub, push, package, case):
    if case == "created public":
        hub.honours_visibility = False
    else:
        hub.seed(REPO, private=False if case == "public" else None)
    with pytest.raises(SemiOpenError, match="--allow-public"):
        push()
    assert sent_nothing(hub)
    assert not push(allow_public=True).private
    assert published(hub) == contents(package)


def test_a_repo_made_public_during_the_upload_gets_no_commit(hub, push):
    hub.before["put"] = lambda: setattr(hub.repos[REPO], "private", False)
    with pytest.raises(SemiOpenError, match="is public"):
        push()
    assert hub.calls("commit") == []


def test_the_commit_removes_our_stale_files_and_no_others(hub, push, source, package, tmp_path):
    licensed = shutil.copytree(source, tmp_path / "source")
    (licensed / "LICENSE").write_text("Old terms")
    push(semiopen.pack(licensed, tmp_path / "old", layers=2).output)
    hub.seed(REPO, published(hub) | {"notes.txt": b"Theirs"})
    hub.requests.clear()
    assert push().removed == ["LICENSE"]
    assert published(hub) == contents(package) | {"notes.txt": b"Theirs"}
    assert len(hub.calls("commit")) == 1


def test_a_stale_file_that_someone_has_edited_stays(hub, push, package_copy):
    (package_copy / "LICENSE").write_text("Old terms")
    semiopen.sign(package_copy)
    push(package_copy)
    hub.seed(REPO, published(hub) | {"LICENSE": b"Their terms"})
    assert push().removed == []
    assert published(hub)["LICENSE"] == b"Their terms"


def test_large_files_are_sent_from_the_disk(hub, push, package, monkeypatch):
    monkeypatch.setattr("semiopen.vendor_sdk.push.upload._INLINE_BYTES", 20_000)
    push()
    assert published(hub) == contents(package)


def test_a_foreign_file_that_would_stop_loading_is_refused(hub, push):
    hub.seed(REPO, {"adapter_config.json": b"{}"}, private=True)
    with pytest.raises(SemiOpenError, match=r"adapter_config\.json"):
        push()
    assert sent_nothing(hub)


def test_a_branch_is_created_and_main_is_left_alone(hub, push, package):
    result = push(revision="release/2", tag="v2")
    assert published(hub) == {}
    assert published(hub, "release/2") == contents(package)
    assert hub.repos[REPO].tags == {"v2": result.commit}


def test_a_repo_with_no_commit_takes_a_push(hub, push, package):
    hub.repos[REPO] = Repo()
    push()
    assert published(hub) == contents(package)


@pytest.mark.parametrize("option", ["tag", "revision"])
def test_a_tag_never_moves(hub, push, shallow_package, option):
    first = push(tag="v1").commit
    hub.requests.clear()
    with pytest.raises(SemiOpenError, match="never move"):
        push(shallow_package, **{option: "v1"})
    assert (hub.repos[REPO].tags, hub.repos[REPO].branches) == ({"v1": first}, {"main": first})
    assert sent_nothing(hub)


@pytest.mark.parametrize(
    ("name", "branch"),
    [
        ("model.safetensors", "main"),
        ("model-00001-of-00001.safetensors", "main"),
        ("original/consolidated.00.pth", "main"),
        ("pytorch_model.bin", "old"),
        ("tiny.Q4.gguf", "old"),
    ],
)
def test_a_repo_with_plaintext_weights_is_refused(hub, push, package, name, branch):
    hub.seed(REPO, private=True)
    hub.seed(REPO, contents(package) | {name: b"weights"}, branch=branch)
    with pytest.raises(SemiOpenError, match=f"plaintext weights at .*{branch}: {name}"):
        push(allow_public=True)
    assert sent_nothing(hub)


def test_deleted_weights_in_the_history_are_warned_of(hub, push, source):
    leak = hub.seed(REPO, source, private=True)
    hub.seed(REPO, {})
    with pytest.warns(SemiOpenWarning, match=f"model.safetensors in commit {leak[:12]}"):
        assert push().changed


def test_a_package_that_would_unseal_an_earlier_one_is_refused(hub, push, shallow_package):
    push()
    hub.seed(REPO, {"README.md": b"Withdrawn"})
    hub.requests.clear()
    with pytest.raises(SemiOpenError, match=r"leaves open layer 1.*--allow-fewer-layers"):
        push(shallow_package)
    assert sent_nothing(hub)


def test_only_a_shallower_seal_in_the_history_is_warned_of(push, shallow_package):
    push()
    assert push(shallow_package, allow_fewer_layers=True).warnings == []
    for _ in ("at the head", "further back"):
        with pytest.warns(SemiOpenWarning, match="exposes layer 1, which this package seals"):
            push()


@pytest.mark.parametrize("revision", [None, "next"])
@pytest.mark.parametrize("status", [500, None])
def test_an_interrupted_push_publishes_nothing_and_resumes(hub, push, package, status, revision):
    before = hub.seed(REPO, private=True)
    hub.fail("complete", status, skip=1)
    with pytest.raises(SemiOpenError, match="Nothing was published"):
        push(revision=revision, tag="v1")
    assert (hub.repos[REPO].branches, hub.repos[REPO].tags) == ({"main": before}, {})
    (finished,) = hub.objects
    hub.mend()
    hub.requests.clear()
    push(revision=revision, tag="v1")
    assert published(hub, "v1") == contents(package)
    resent = {request.path.split("/")[-2] for request in hub.calls("put")}
    weights = {sha256(path.read_bytes()) for path in package.glob("*.safetensors")}
    assert resent == weights - {finished}


def test_a_passing_failure_is_retried(hub, push, package):
    hub.fail("put", 503, skip=1, times=2)
    push()
    assert published(hub) == contents(package)


def test_a_commit_whose_answer_is_lost_is_recognised(hub, push):
    hub.fail("commit", None, after_effect=True)
    assert push().commit == hub.repos[REPO].branches["main"]


def test_a_commit_made_meanwhile_is_not_built_on(hub, push):
    hub.before["commit"] = lambda: hub.seed(REPO, {"model.safetensors": b"weights"})
    with pytest.raises(SemiOpenError, match=r"412.*Nothing was published"):
        push()
    assert list(published(hub)) == ["model.safetensors"]


def test_a_file_that_the_repo_would_ignore_stops_the_push(hub, push):
    hub.ignored_paths.add("model.sig")
    with pytest.raises(SemiOpenError, match=r"leave out model\.sig"):
        push()
    assert published(hub) == {}


def test_a_card_that_the_hub_rejects_stops_the_push_before_the_upload(hub, push):
    hub.fail("validate_yaml", 400)
    with pytest.raises(SemiOpenError, match="rejects the metadata"):
        push()
    assert hub.calls("put") == []


def test_a_card_that_is_not_utf8_stops_the_push_before_the_upload(hub, push, source, tmp_path):
    shutil.copytree(source, tmp_path / "old")
    (tmp_path / "old/README.md").write_bytes("# Café".encode("cp1252"))
    package = semiopen.pack(tmp_path / "old", tmp_path / "old-package", layers=1).output
    with pytest.raises(SemiOpenError, match=r"README\.md is not UTF-8"):
        push(package)
    assert sent_nothing(hub)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_is_read_as_an_editor_may_have_saved_it(hub, push, tmp_path, encoding):
    (tmp_path / "token").write_bytes(f"{hub.token}\r\n".encode(encoding))
    assert push(token=None, token_file=tmp_path / "token").changed


@pytest.mark.parametrize(("data", "cause"), [(b" \n", "is empty"), (b"hf_\xe9", "not UTF-8")])
def test_a_file_that_holds_no_token_is_refused(hub, push, tmp_path, data, cause):
    (tmp_path / "token").write_bytes(data)
    with pytest.raises(semiopen.SourceError, match=cause):
        push(token=None, token_file=tmp_path / "token")
    assert hub.repos == {}


def test_a_hub_with_only_the_essential_routes_takes_a_push(hub, push, package):
    hub.missing |= {"create", "validate_yaml", "refs", "commits", "branch", "tag", "verify"}
    with pytest.raises(SemiOpenError, match="cannot be created"):
        push()
    hub.seed(REPO, private=True)
    with pytest.warns(SemiOpenWarning, match="not checked"):
        result = push()
    assert published(hub) == contents(package)
    for options, cause in (
        ({"tag": "v1"}, f"{result.commit} is published, but not tagged"),
        ({"revision": "next"}, "cannot create the branch"),
    ):
        with pytest.warns(SemiOpenWarning), pytest.raises(SemiOpenError, match=cause):
            push(**options)


def test_the_token_goes_to_the_endpoint_alone_and_into_no_log(hub, push, caplog, monkeypatch):
    monkeypatch.setattr(constants, "HF_DEBUG", True)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    with caplog.at_level("DEBUG"), caplog.at_level("DEBUG", "huggingface_hub"):
        push()
    assert hub.calls("verify")
    assert {(each.to_storage, each.authorization) for each in hub.requests} == {
        (False, f"Bearer {hub.token}"),
        (True, None),
    }
    assert "curl" in caplog.text
    assert hub.token not in caplog.text


def test_a_hub_that_quotes_the_token_does_not_put_it_in_the_error(hub, push):
    hub.fail("preupload", 403, message=f"{hub.token} has expired")
    with pytest.raises(SemiOpenError, match="<token> has expired") as caught:
        push()
    assert hub.token not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"token": None}, "answered 401.*hf auth login"),
        ({"token": "hf_loopbackReaderSecret"}, "answered 403.*may write"),
        ({"token": "hf_Secret\nmore"}, "no token has"),
        ({"token": None, "token_file": "hf_Secret"}, "token file does not exist"),
        ({"endpoint": "127.0.0.1:1"}, "not a plain http"),
        ({"endpoint": "http://me:Secret@127.0.0.1"}, "not a plain http"),
        ({"revision": "a b"}, "cannot name a branch"),
        ({"revision": "a" * 40}, "cannot name a branch"),
        ({"tag": ""}, "cannot name a tag"),
        ({"tag": "main"}, "name of a branch"),
        ({"folder": "absent"}, "no folder"),
    ],
)
def test_a_mistake_is_named_and_creates_nothing(hub, push, options, cause):
    with pytest.raises(SemiOpenError, match=cause) as caught:
        push(**options)
    assert "Secret" not in str(caught.value)
    assert hub.repos == {}


def test_an_unreachable_hub_is_named(hub, push):
    hub.close()
    with pytest.raises(SemiOpenError, match=f"{hub.url} cannot be reached"):
        push()


def test_another_signers_package_is_not_replaced(hub, push, source, tmp_path, monkeypatch):
    push()
    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "other-home"))
    with pytest.raises(SemiOpenError, match="another signer"):
        push(semiopen.pack(source, tmp_path / "other", layers=2).output)
    assert len(hub.calls("commit")) == 1


def test_a_hubs_reasons_for_rejecting_the_card_are_given(hub, push, monkeypatch):
    reasons = {"errors": [{"message": '"license" must be one of [mit]'}], "warnings": []}
    monkeypatch.setattr(hub, "_validate_yaml", lambda request: (400, {}, reasons))
    with pytest.raises(semiopen.SemiOpenError, match=r'README\.md: "license" must be one of'):
        push()
