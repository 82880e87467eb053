"""Wherever stock transformers can load a model from a hub, so can every command here."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

import semiopen
from semiopen import SemiOpenModel, SemiOpenWarning, SourceError
from semiopen.runtime.hub.endpoint import HubAccess
from support.hub import LoopbackHub
from support.tiny import generated, prompts, save_model
from support.victim import sentences

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("hub_client")]


class Bare(LoopbackHub):
    """Says nothing in its refusals but their status, as a cache in front of a hub does."""

    def _receive(self, http, to_storage):
        status, headers, body = super()._receive(http, to_storage)
        return status, {k: v for k, v in headers.items() if not k.startswith("X-Error")}, body


class BranchesOnly(LoopbackHub):
    def _at(self, request, repo_id, revision):
        is_branch = revision in self._repo(request, repo_id).branches
        return super()._at(request, repo_id, revision if is_branch else "unknown")


class TreeOfBranchesOnly(LoopbackHub):
    def _tree(self, request, repo_id, revision):
        return super()._tree(request, repo_id, revision) if revision == "main" else (404, {}, b"")


class EmptyListings(LoopbackHub):
    def _tree(self, request, repo_id, revision):
        return 200, {}, []

    def _info(self, request, repo_id, revision=None):
        return 200, {}, super()._info(request, repo_id, revision)[2] | {"siblings": []}


class OwnLabels(LoopbackHub):
    """Calls every commit by a label of its own, and serves only branches."""

    def _resolve(self, request, repo_id, revision, path):
        status, headers, body = super()._resolve(request, repo_id, revision, path)
        return status, headers | {"X-Repo-Commit": "build-7"}, body


def failing(status):
    hub = LoopbackHub()
    for route in ("info", "tree"):
        hub.fail(route, status)
    return hub


MIRRORS = {
    "no tree at a commit": TreeOfBranchesOnly,
    "no tree": lambda: LoopbackHub(missing=["tree"]),
    "no info": lambda: LoopbackHub(missing=["info"]),
    "only files": lambda: LoopbackHub(missing=["info", "tree"]),
    "only files, with bare errors": lambda: Bare(missing=["info", "tree"]),
    "only files of branches": lambda: BranchesOnly(missing=["info", "tree"]),
    "labels of its own": lambda: OwnLabels(missing=["info", "tree"]),
    "empty listings": EmptyListings,
    "a forbidden API": lambda: failing(403),
    "a broken API": lambda: failing(500),
}


def test_stock_transformers_loads_from_each_of_these(source, tmp_path):
    script = """
import sys
from huggingface_hub import constants
from transformers import AutoModelForCausalLM
from transformers.utils import hub
for number, url in enumerate(sys.argv[2:]):
    constants.ENDPOINT = hub.hf_api().endpoint = url
    constants.HUGGINGFACE_CO_URL_TEMPLATE = url + "/{repo_id}/resolve/{revision}/{filename}"
    AutoModelForCausalLM.from_pretrained("acme/source", cache_dir=f"{sys.argv[1]}/{number}")
"""
    hubs = [make() for make in MIRRORS.values()]
    try:
        for hub in hubs:
            hub.seed("acme/source", source)
        urls = [hub.url for hub in hubs]
        environment = {**os.environ, "HF_ENDPOINT": urls[0]}
        subprocess.run([sys.executable, "-c", script, tmp_path, *urls], check=True, env=environment)
        assert all("model.safetensors" in hub.downloads() for hub in hubs)
    finally:
        for hub in hubs:
            hub.close()


@pytest.fixture(params=MIRRORS)
def mirror(request):
    with MIRRORS[request.param]() as hub:
        yield hub


def test_a_source_packs_whole_and_then_offline(mirror, source, package, tmp_path):
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    mirror.seed("acme/source", files | {"LICENSE": b"Terms", "docs/Terms of sale.pdf": b"%PDF"})
    options = {"endpoint": mirror.url, "cache_dir": tmp_path / "cache", "layers": 2}
    plan = semiopen.plan_pack("acme/source", tmp_path / "out", **options)
    assert plan.download_bytes == len(files["model.safetensors"])
    options["include"] = "docs/Terms of sale.pdf"
    online = semiopen.pack("acme/source", tmp_path / "out", **options).output
    mirror.close()
    offline = semiopen.pack("acme/source", tmp_path / "again", local_files_only=True, **options)
    for folder in (online, offline.output):
        names = {path.name for path in folder.iterdir()}
        assert names == {"LICENSE", "docs", *(path.name for path in package.iterdir())}
        shard = "model-00001-of-00001.safetensors"
        assert (folder / shard).read_bytes() == (package / shard).read_bytes()


def test_a_package_loads_and_passes_doctor(mirror, package, model, stock, tmp_path):
    mirror.seed("acme/tiny", package)
    options = {"endpoint": mirror.url, "cache_dir": tmp_path / "cache"}
    assert semiopen.doctor("acme/tiny", **options).ok
    for local_files_only in (False, True):
        loaded = SemiOpenModel.from_pretrained(
            "acme/tiny", local_files_only=local_files_only, **options
        )
        assert generated(loaded, prompts()) == generated(stock, prompts())


def test_an_unsigned_tokenizer_file_is_noticed(mirror, package, tmp_path):
    files = {path.name: path.read_bytes() for path in package.iterdir()}
    mirror.seed("acme/tiny", files | {"special_tokens_map.json": b"{}"})
    result = semiopen.verify("acme/tiny", endpoint=mirror.url, cache_dir=tmp_path / "cache")
    assert result.failures == [
        "'special_tokens_map.json' is not signed, and a loader would read it."
    ]


def test_select_audit_and_a_fine_tune_need_only_the_route_for_files(model, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(sentences(100, seed=1)))
    model.save_pretrained(tmp_path / "tuned")
    with Bare(missing=["info", "tree"]) as hub:
        hub.seed("acme/source", save_model(tmp_path / "source", max_shard_size="50KB"))
        hub.seed("acme/tuned", tmp_path / "tuned")
        at_hub = {"endpoint": hub.url, "cache_dir": tmp_path / "cache"}
        assert semiopen.verify("acme/tuned", **at_hub).ok
        given = {"data": tmp_path / "text.txt", "max_samples": 4}
        assert semiopen.select("acme/source", **given | at_hub) == semiopen.select(
            tmp_path / "source", **given
        )
        given = {"layers": 1, "attacks": "donor", "donors": "acme/source", "eval_tokens": 256}
        assert (
            semiopen.audit("acme/source", tmp_path / "audit", **given | at_hub).runs[0].ratio == 1
        )
        with pytest.warns(SemiOpenWarning, match="could not be listed"):
            semiopen.plan_pack("acme/source", **at_hub)


class Withholding(LoopbackHub):
    withheld = "README.md"

    def _resolve(self, request, repo_id, revision, path):
        if path == self.withheld:
            return 404, {}, b""
        return super()._resolve(request, repo_id, revision, path)


def test_a_file_that_is_listed_and_not_served_is_named(source, tmp_path):
    with Withholding() as hub:
        files = {path.name: path.read_bytes() for path in source.iterdir()}
        hub.seed("acme/source", files | {"README.md": b"# Card"})
        options = {"endpoint": hub.url, "layers": 1}
        result = semiopen.pack("acme/source", tmp_path / "a", cache_dir=tmp_path / "1", **options)
        assert result.left_out == ["README.md"]
        hub.withheld = "model.safetensors"
        with pytest.raises(
            SourceError, match=r"^model\.safetensors of acme/source .* answered 404"
        ):
            semiopen.pack("acme/source", tmp_path / "b", cache_dir=tmp_path / "2", **options)


def test_files_of_two_commits_are_never_mixed(source, tmp_path):
    with BranchesOnly(missing=["info", "tree"]) as hub:
        hub.seed("acme/source", source)
        hub.before["resolve"] = lambda: hub.seed("acme/source", source)
        with pytest.raises(SourceError, match="changed at 'main' while it was being fetched"):
            semiopen.pack("acme/source", tmp_path / "out", endpoint=hub.url, layers=1)


def test_a_plan_leaves_the_offline_copy_usable(hub, source, tmp_path):
    options = {"endpoint": hub.url, "layers": 1}
    commit = hub.seed("acme/source", source)
    semiopen.pack("acme/source", tmp_path / "first", **options)
    hub.seed("acme/source", save_model(tmp_path / "later", seed=5))
    semiopen.plan_pack("acme/source", **options)
    again = semiopen.pack("acme/source", tmp_path / "again", local_files_only=True, **options)
    assert again.manifest.version == commit


def test_offline_a_missing_licence_text_is_listed_and_a_missing_template_is_refused(hub, source):
    files = {path.name: path.read_bytes() for path in source.iterdir()}
    hub.seed("acme/source", files | {"EULA.md": b"Terms"})
    with HubAccess.resolve(hub.url, False).confined():
        folder = Path(snapshot_download("acme/source", endpoint=hub.url, ignore_patterns="EULA.md"))
    assert semiopen.plan_pack("acme/source", local_files_only=True).left_out == ["EULA.md"]
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(SourceError, match=r"only partly .* without chat_template\.jinja"):
        semiopen.plan_pack("acme/source", local_files_only=True)
