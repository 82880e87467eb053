"""Source models on a hub: only what is needed is fetched, and faults show before that."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import semiopen
from support import meta_llama
from support.tiny import save_model

pytestmark = pytest.mark.usefixtures("hub_client")

WEIGHTS = (".safetensors", ".bin", ".pth", ".onnx")


@pytest.fixture
def pack(hub, tmp_path):
    def pack(output="out", **options):
        usual = {"endpoint": hub.url, "token": hub.token, "cache_dir": tmp_path / "cache"}
        return semiopen.pack("acme/source", tmp_path / output, layers=1, **usual | options)

    return pack


def weights_fetched(hub):
    return {name for name in hub.downloads() if name.endswith(WEIGHTS)}


@pytest.mark.parametrize("wanted", ["model.safetensors", "pytorch_model.bin"])
def test_only_one_weight_format_is_fetched_and_it_then_packs_offline(
    hub, pack, source, tmp_path, wanted
):
    folder = shutil.copytree(source, tmp_path / "source")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.onnx").write_text("the same weights again")
    if wanted != "model.safetensors":
        (folder / "model.safetensors").unlink()
    commit = hub.seed("acme/source", folder, private=True, tag="v1")
    hub.seed("acme/source", {"README.md": b"A later commit."})
    manifest = pack(revision="v1").manifest
    assert (manifest.source.name, manifest.source.revision) == ("acme/source", commit)
    assert weights_fetched(hub) == {wanted}
    hub.close()
    assert pack("again", revision="v1", local_files_only=True).manifest.version == commit


def test_a_gated_repo_in_metas_layout_packs_for_those_let_in(hub, pack, tmp_path):
    hub.seed(
        "acme/source", meta_llama.save(tmp_path / "meta", meta_llama.make_weights(), 2), gated=True
    )
    with pytest.raises(semiopen.SourceError, match="is gated"):
        pack(token=hub.stranger_token)
    assert pack().manifest.model_type == "llama"
    assert weights_fetched(hub) == {"consolidated.00.pth", "consolidated.01.pth"}


def test_a_missing_repo_or_shard_is_reported_before_any_weights_are_fetched(hub, pack, tmp_path):
    with pytest.raises(semiopen.SourceError, match="no repo of that name"):
        pack()
    folder = save_model(tmp_path / "source", max_shard_size="50KB")
    last = max(folder.glob("*.safetensors"))
    last.unlink()
    hub.seed("acme/source", folder)
    with pytest.raises(semiopen.SourceError, match=f"{last.name} is missing"):
        pack()
    assert weights_fetched(hub) == set()


def test_a_plan_fetches_no_weights(hub, source, tmp_path):
    hub.seed("acme/source", source)
    plan = semiopen.plan_pack("acme/source", endpoint=hub.url, cache_dir=tmp_path / "cache")
    assert plan.download_bytes == (source / "model.safetensors").stat().st_size
    assert weights_fetched(hub) == set()


def test_a_config_cannot_have_a_kernel_fetched_from_a_hub(source, tmp_path):
    """Any request to a hub fails the tests in this folder."""
    path = shutil.copytree(source, tmp_path / "source") / "config.json"
    kernel = {"attn_implementation": "acme/kernel", "_experts_implementation": "acme/kernel"}
    path.write_text(json.dumps(json.loads(path.read_text()) | kernel))
    output = semiopen.pack(path.parent, tmp_path / "out", layers=1).output
    assert "acme/kernel" not in (output / "config.json").read_text()
