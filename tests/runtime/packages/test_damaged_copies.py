"""A package as copying leaves it: litter is no fault, and a fault's advice fits its cause."""

import os
import shutil
import subprocess

import pytest

import semiopen
from semiopen import IntegrityError, SemiOpenModel

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
LITTER = (
    *(".DS_Store", "Thumbs.db", "._config.json", ".#config.json", "__MACOSX/._tokenizer.json"),
    *("additional_chat_templates/.DS_Store", "tokenizer.json:Zone.Identifier"),
)
TRAINERS_FILES = (
    *("training_args.bin", "optimizer.pt", "trainer_state.json", "ds_config.json"),
    *("zero_to_fp32.py", "pytorch_model_fsdp.bin", "global_step1/mp_rank_00_model_states.pt"),
)


def scatter(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"\0\5\x16\7")


@pytest.fixture(params=["vendor's", "fine-tune"])
def folder(request, vendor_home):
    if request.param == "fine-tune":
        return request.getfixturevalue("tuned")[1]
    return request.getfixturevalue("package_copy")


def complaints(folder):
    """What loading and doctor each say."""
    with pytest.raises(IntegrityError) as refusal:
        SemiOpenModel.from_pretrained(folder, allow_derived=True)
    problems = [
        f for f in semiopen.doctor(folder, allow_derived=True).findings if f.status == "problem"
    ]
    return str(refusal.value), " ".join(f"{each.message} {each.hint}" for each in problems)


def test_litter_stops_neither_loading_nor_saving(folder, model, tmp_path):
    scatter(folder, LITTER + TRAINERS_FILES)
    scatter(tmp_path / "next", LITTER + TRAINERS_FILES)
    SemiOpenModel.from_pretrained(folder).save_pretrained(tmp_path / "next")
    assert semiopen.verify(tmp_path / "next").ok


def test_a_folder_with_only_litter_counts_as_empty(source, tuned, tmp_path):
    for name in ("packed", "rekeyed", "resealed"):
        scatter(tmp_path / name, [".DS_Store"])
    semiopen.pack(source, tmp_path / "packed", layers=2)
    scatter(tmp_path / "draft", [".README.md.swp"])  # It may be all that is left of some work.
    with pytest.raises(semiopen.SemiOpenError, match="never replaced"):
        semiopen.pack(source, tmp_path / "draft", layers=2)
    scatter(tmp_path / "packed", [name for name in LITTER if "#" not in name])
    semiopen.pack(source, tmp_path / "packed", layers=2, overwrite=True)
    assert semiopen.verify(semiopen.rekey(tmp_path / "packed", tmp_path / "rekeyed").output).ok
    moved = semiopen.reseal(tuned[1], tuned[0].name_or_path, tmp_path / "resealed").output
    assert semiopen.verify(moved).ok


@pytest.mark.parametrize("pattern", ["*.safetensors", "semiopen*.json", "model.sig"])
def test_lfs_pointers_are_named(folder, pattern):
    for path in folder.glob(pattern):
        path.write_text(POINTER)
    for text in complaints(folder):
        assert "Git LFS pointer" in text
        assert text.endswith("run `git lfs pull` in the clone.")


def test_the_vendors_commands_name_a_pointer_too(package_copy):
    (package_copy / "sealed.safetensors").write_text(POINTER)
    for command in (semiopen.rekey, semiopen.sign):
        with pytest.raises(semiopen.SemiOpenError, match="git lfs pull"):
            command(package_copy)


def test_the_advice_on_a_clone_with_crlf_mends_it(folder, tmp_path):
    def git(*arguments):
        environment = {**os.environ, "GIT_CONFIG_GLOBAL": str(tmp_path / "gitconfig")}
        subprocess.run(["git", *map(str, arguments)], cwd=folder, env=environment, check=True)

    (tmp_path / "gitconfig").write_text(
        "[core]\nautocrlf=true\n[user]\nname=A\nemail=a@example.com"
    )
    for step in (("init",), ("add", "."), ("commit", "-m", "Add"), ("clone", ".", tmp_path / "a")):
        git(*step)
    for text in complaints(tmp_path / "a"):
        assert "line endings changed to CRLF" in text
        assert "`git -c core.autocrlf=false clone`" in text
    git("-c", "core.autocrlf=false", "clone", ".", tmp_path / "b")
    assert semiopen.verify(tmp_path / "b").ok


def test_links_that_were_copied_without_their_files_are_named(folder):
    (folder / "sealed.safetensors").unlink()
    (folder / "sealed.safetensors").symlink_to("../../blobs/0")
    assert all("`cp -rL`" in text for text in complaints(folder))


def test_an_extra_file_is_to_be_moved_and_not_fetched_again(folder):
    (folder / "model.safetensors").touch()
    assert all(text.endswith("Move that file out of the folder.") for text in complaints(folder))


def test_only_the_vendor_is_told_to_sign(package_copy, tmp_path, monkeypatch):
    (package_copy / "README.md").write_text("Mended")
    assert "semiopen sign" in semiopen.verify(package_copy).hint
    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "customer"))
    assert semiopen.verify(package_copy).hint == "Fetch the package again from the vendor."


def test_the_folder_above_a_package_points_to_it(package, tmp_path):
    inner = shutil.copytree(package, tmp_path / "snapshots/0a1b")
    with pytest.raises(semiopen.SourceError, match=f"There is one in {inner}"):
        semiopen.inspect(tmp_path)
