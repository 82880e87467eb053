"""Each private name still does what we use it for, seen through the public interface."""

import pytest
from huggingface_hub import (
    CommitOperationAdd,
    HfApi,
    close_session,
    constants,
    try_to_load_from_cache,
)
from huggingface_hub.utils import _http

from semiopen.runtime.compat import huggingface_hub as compat

pytestmark = pytest.mark.usefixtures("hub_client")


@pytest.fixture
def api(hub, source, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    hub.seed("acme/source", source)
    return HfApi(endpoint=hub.url, token=hub.token)


def test_a_hook_sees_the_requests_of_this_session_and_the_next(api, monkeypatch):
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT_FACTORY", _http.default_client_factory)
    seen = []
    compat.watch_requests(lambda request: seen.append(request.url.path))
    for _ in range(2):
        api.model_info("acme/source")
        close_session()
    assert sum(path.endswith("/acme/source") for path in seen) == 2


def test_the_cache_is_laid_out_as_the_client_has_it(api, tmp_path):
    file = api.hf_hub_download("acme/source", "config.json", cache_dir=tmp_path)
    repo = compat.CachedRepo(tmp_path, "acme/source")
    assert repo.commit_of("main") == api.model_info("acme/source").sha
    assert str(repo.snapshot(repo.commit_of("main")) / "config.json") == file
    assert repo.commit_of("tag") is None
    repo.point("tag", repo.commit_of("main"))
    assert try_to_load_from_cache("acme/source", "config.json", tmp_path, "tag") == file


def test_a_card_is_checked_only_when_we_ask(api, hub):
    compat.skip_card_checks(api)
    hub.fail("validate_yaml", 400)
    api.upload_file(path_or_fileobj=b"# Card", path_in_repo="README.md", repo_id="acme/source")
    assert hub.calls("validate_yaml") == []
    with pytest.raises(ValueError, match="Invalid metadata"):
        compat.check_card(api, "# Card")


def test_a_file_that_the_repo_ignores_is_known_before_the_commit(api, hub):
    hub.ignored_paths.add("notes.txt")
    additions = [CommitOperationAdd(name, b"text") for name in ("notes.txt", "kept.txt")]
    api.preupload_lfs_files("acme/source", additions)
    assert list(map(compat.is_ignored, additions)) == [True, False]


def test_xet_is_switched_off_for_a_while(api, hub, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    (weights := tmp_path / "new.safetensors").write_bytes(b"weights")
    with compat.without_xet():
        assert not compat.uses_xet()
        api.preupload_lfs_files("acme/source", [CommitOperationAdd(weights.name, weights)])
    assert (len(hub.calls("put")), hub.calls("xet")) == (1, [])
    assert compat.uses_xet()
