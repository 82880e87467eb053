import itertools
import json
import os
import shutil
import sys

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import semiopen
from semiopen import SemiOpenModel
from semiopen.formats.files import sha256_file
from semiopen.formats.package import shard
from semiopen.formats.package.tensor_files import TensorSource, TensorSpec
from support.killing import contents, killed_at
from support.processes import cli, cli_json
from support.spec_reader import read_shard
from support.training import logits

pytestmark = pytest.mark.slow

SEAL_FILES = {"sealed.safetensors", "semiopen.json", "model.sig"}


def plaintext(package):
    """By the reader that was written from the specification."""
    key = semiopen.KeyStore()._keyring.seal(semiopen.inspect(package).seal_id)[1]
    return read_shard(package / "sealed.safetensors", key)


def differing(one, other):
    return {name for name in one.keys() | other.keys() if one.get(name) != other.get(name)}


def test_rekey_changes_the_seal_and_nothing_else(package_copy, package, model):
    (package_copy / "notes.txt").write_text("Not for customers")
    shown, old = cli_json("rekey", package_copy), semiopen.inspect(package)
    rekeyed = package_copy.with_name("copy-rekeyed")
    assert (shown["output"], shown["old_seal_id"]) == (str(rekeyed), old.seal_id)
    assert differing(contents(package), contents(rekeyed)) == SEAL_FILES
    assert differing(dict(old), dict(semiopen.inspect(rekeyed))) == {
        "seal_id",
        "shard_header_sha256",
    }
    assert plaintext(rekeyed) == plaintext(package)
    assert logits(SemiOpenModel.from_pretrained(rekeyed)).equal(logits(model))


def test_tensors_of_many_chunks_and_of_none_are_sealed_again(tmp_path):
    tensors = {"long": os.urandom(3 * 2**20 + 5), "exact": os.urandom(2**20), "empty": b""}
    sources = [
        TensorSource.from_bytes(TensorSpec(name=name, dtype="U8", shape=[len(data)]), data)
        for name, data in tensors.items()
    ]
    old = shard.seal(tmp_path / "old", sources, "ab" * 16)
    new = shard.seal_again(tmp_path / "old", old, sha256_file(tmp_path / "old"), tmp_path / "new")
    assert new.key != old.key
    found = shard.unseal(tmp_path / "new", new, sha256_file(tmp_path / "new"))
    assert {name: bytes(tensor.data) for name, tensor in found.items()} == tensors


def test_rekey_writes_only_in_its_output_and_the_home(package, vendor_home, tmp_path):
    def rekey():
        def watch(event, arguments):
            if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
                path = arguments[0]
                assert isinstance(path, int) or str(path).startswith(allowed), path

        sys.addaudithook(watch)
        function(package, tmp_path / "new")

    function, allowed = semiopen.rekey, (str(tmp_path), str(vendor_home))
    assert not killed_at(-1, rekey)


def test_a_kill_at_any_step_of_rekey_loses_nothing_and_leaves_no_plaintext(
    source, new_home, tmp_path
):
    package = semiopen.pack(source, tmp_path / "old", layers=1).output
    weights = load_file(source / "model.safetensors")
    secrets = [t.numpy().tobytes()[:64] for name, t in weights.items() if ".layers.0." in name]
    before, expected, output = contents(package), plaintext(package), tmp_path / "new"
    rekey, named = semiopen.rekey, 0
    for step in itertools.count():
        was_killed = killed_at(step, lambda: rekey(package, output))
        on_disk = b"".join(contents(tmp_path).values())
        assert not any(secret in on_disk for secret in secrets)
        assert (contents(package), plaintext(package)) == (before, expected)
        named += output.exists()
        assert len(semiopen.KeyStore().catalog().seals) == 1 + named
        if output.exists():
            assert semiopen.verify(output).ok
            assert plaintext(output) == expected
            shutil.rmtree(output)
        if not was_killed:
            break
    assert step > 10
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "old"]


@pytest.mark.parametrize("name", ["sealed.safetensors", "model-00001-of-00001.safetensors"])
def test_rekey_signs_no_damage(package_copy, name, tmp_path):
    data = bytearray((package_copy / name).read_bytes())
    data[-1] ^= 1
    (package_copy / name).write_bytes(data)
    seals = semiopen.KeyStore().catalog().seals
    with pytest.raises(semiopen.IntegrityError, match=name):
        semiopen.rekey(package_copy, tmp_path / "new")
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]
    assert semiopen.KeyStore().catalog().seals == seals


def test_a_copy_never_replaces_anything(package_copy, tuned, rekeyed):
    for output in (package_copy, package_copy / "inside", rekeyed):
        with pytest.raises(semiopen.SemiOpenError, match="Choose a new folder"):
            semiopen.rekey(package_copy, output)
    for output in (tuned[1], tuned[1] / "inside", package_copy):
        with pytest.raises(semiopen.SemiOpenError, match="Choose a new folder"):
            semiopen.reseal(tuned[1], rekeyed, output)


def test_reseal_moves_a_fine_tune_and_moves_it_back(tuned, package, rekeyed, tmp_path):
    model, folder = tuned
    (folder / "trainer_state.json").write_text("{}")
    before = contents(folder)
    semiopen.reseal(folder, rekeyed, tmp_path / "copy")
    assert contents(folder) == before
    assert cli_json("reseal", folder, rekeyed)["seal_id"] == semiopen.inspect(rekeyed).seal_id
    assert differing(before, contents(folder)) == SEAL_FILES
    assert contents(tmp_path / "copy") == contents(folder)
    assert logits(SemiOpenModel.from_pretrained(folder)).equal(logits(model))
    semiopen.reseal(folder, package)
    assert contents(folder) == before


@pytest.mark.parametrize("in_place", [True, False])
def test_a_kill_at_any_step_of_reseal_loses_nothing(tuned, rekeyed, tmp_path, in_place):
    reseal, before = semiopen.reseal, contents(tuned[1])
    expected = contents(reseal(tuned[1], rekeyed, tmp_path / "expected").output)
    unfinished = 0
    for step in itertools.count():
        folder = shutil.copytree(tuned[1], tmp_path / f"try-{step}")
        output = None if in_place else tmp_path / f"out-{step}"
        if not killed_at(step, lambda: reseal(folder, rekeyed, output)):  # noqa: B023
            break
        left = {n: d for n, d in contents(folder).items() if not n.startswith(".semiopen-reseal")}
        if (folder / ".semiopen-reseal").exists():
            unfinished += 1
            assert differing(before, left) <= SEAL_FILES
            with pytest.raises(semiopen.IntegrityError, match="Run `semiopen reseal` on it again"):
                SemiOpenModel.from_pretrained(folder)
        else:
            assert left in (before, expected)
        if not (output and output.exists()):
            reseal(folder, rekeyed, output)
        assert contents(output or folder) == expected
    assert step > 5
    assert bool(unfinished) == in_place


def test_reseal_does_not_make_a_strangers_fine_tune_ones_own(
    tuned, rekeyed, later_package, new_home, tmp_path
):
    semiopen.reseal(tuned[1], later_package, tmp_path / "other", allow_other_package=True)
    semiopen.reseal(tuned[1], rekeyed)
    for folder in (tuned[1], tmp_path / "other"):
        with pytest.raises(semiopen.IntegrityError, match="did not save"):
            SemiOpenModel.from_pretrained(folder)


def test_another_package_is_refused_unless_asked_for(tuned, later_package, later_source, tmp_path):
    model, folder = tuned
    before = contents(folder)
    for options in ((), ("--allow-other-package",), ("-o", tmp_path / "moved")):
        refusal = cli("reseal", folder, later_package, *options, check=False).stderr
        assert "made on tiny-llama 1 " in refusal
        assert " is later v2 " in refusal
    cli("reseal", folder, later_package, "--allow-other-package", "-o", tmp_path / "moved")
    assert contents(folder) == before

    expected = AutoModelForCausalLM.from_pretrained(later_source)
    opened = {name: t for name, t in model.state_dict().items() if "embed_tokens" not in name}
    expected.load_state_dict(opened, strict=False)
    moved = SemiOpenModel.from_pretrained(tmp_path / "moved")
    assert (logits(moved) - logits(expected)).abs().max() < 1e-4


def test_another_depth_never_fits(tuned, source, tmp_path):
    deeper = semiopen.pack(source, tmp_path / "deeper", layers=3, name="deeper").output
    with pytest.raises(semiopen.WrongPackageError, match="another depth"):
        semiopen.reseal(tuned[1], deeper, tmp_path / "out", allow_other_package=True)
    assert not (tmp_path / "out").exists()


def test_reseal_refuses_what_is_damaged_or_another_vendors(tuned, package_copy, site, tmp_path):
    folder = tuned[1]
    before = contents(folder)
    with pytest.raises(semiopen.SignerError, match="the fine-tune's signer"):
        semiopen.reseal(folder, site.package, tmp_path / "out", allow_other_package=True)
    with pytest.raises(semiopen.SourceError, match="not a saved fine-tune"):
        semiopen.reseal(package_copy, folder)
    (package_copy / "modeling_semiopen.py").write_text("print('mine')")
    with pytest.raises(semiopen.IntegrityError, match=r"modeling_semiopen\.py was changed"):
        semiopen.reseal(folder, package_copy)
    assert contents(folder) == before
    (folder / "config.json").write_text(json.dumps({}))
    with pytest.raises(semiopen.IntegrityError, match=r"config\.json was changed"):
        semiopen.reseal(folder, folder)


def test_a_copy_follows_links_only_to_the_model_and_widens_no_mode(tuned, rekeyed, tmp_path):
    linked = tmp_path / "snapshot"
    linked.mkdir()
    for path in tuned[1].iterdir():
        path.chmod(0o400)
        (linked / path.name).symlink_to(path)
    (tmp_path / "diary").write_text("Private")
    (linked / "merges.txt").symlink_to(tmp_path / "diary")
    (linked / "run_config.json").symlink_to(tmp_path / "diary")
    (linked / "folder").symlink_to(tuned[1])
    (linked / "lost").symlink_to("nowhere")
    left_out = "'folder', 'lost', 'merges.txt', 'run_config.json'"
    with pytest.raises(semiopen.SemiOpenError, match="holds links"):
        semiopen.reseal(linked, rekeyed)
    with pytest.warns(semiopen.SemiOpenWarning, match=f"not copied: {left_out}"):
        copy = semiopen.reseal(linked, rekeyed, tmp_path / "copy").output
    assert contents(copy).keys() == contents(tuned[1]).keys()
    assert (copy / "model-00001-of-00001.safetensors").stat().st_mode & 0o777 == 0o600
    assert semiopen.verify(copy).ok


def test_a_copy_of_a_hub_snapshot_is_whole(tuned, rekeyed, tmp_path):
    repo = tmp_path / "cache/models--acme--tuned"
    snapshot = shutil.copytree(tuned[1], repo / "snapshots/0123")
    (snapshot / "private").mkdir(0o700)
    for name in ("LICENSE", "NOTICE", "private/data.txt"):
        (snapshot / name).write_text(name)
    stores = itertools.cycle([repo / "blobs", repo.parent / "blobs"])
    for index, name in enumerate(sorted(contents(snapshot))):
        blob = next(stores) / str(index)
        blob.parent.mkdir(exist_ok=True)
        (snapshot / name).rename(blob)
        (snapshot / name).symlink_to(blob)
    copy = semiopen.reseal(snapshot, rekeyed, tmp_path / "copy").output
    assert differing(contents(copy), contents(snapshot)) == SEAL_FILES
    assert (copy / "private").stat().st_mode & 0o777 == 0o700


def test_a_copy_for_another_package_indexes_only_what_it_holds(tuned, later_package, tmp_path):
    copy = semiopen.reseal(
        tuned[1], later_package, tmp_path / "copy", allow_other_package=True
    ).output
    places = json.loads((copy / "model.safetensors.index.json").read_text())["weight_map"]
    held = {file: load_file(copy / file) for file in set(places.values())}
    assert [name for name, file in places.items() if name not in held[file]] == []


def test_another_packages_vocabulary_is_warned_of(tuned, later_source, tmp_path):
    edited = shutil.copytree(later_source, tmp_path / "edited")
    vocabulary = edited / "tokenizer.json"
    vocabulary.write_text(vocabulary.read_text().replace("<pad>", "<nothing>"))
    other = semiopen.pack(edited, tmp_path / "other", layers=2).output
    with pytest.warns(semiopen.SemiOpenWarning, match=r"differ in tokenizer\.json"):
        semiopen.reseal(tuned[1], other, tmp_path / "moved", allow_other_package=True)
