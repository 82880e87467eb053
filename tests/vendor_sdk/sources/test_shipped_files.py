"""Which of a source's other files a package holds, and that the vendor hears of the rest."""

import gzip
import itertools
import json
import shutil
import warnings

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import semiopen
from semiopen import SemiOpenWarning, SourceError
from semiopen.formats.package.signed import open_package
from semiopen.formats.text import UNICODE
from support.processes import cli
from support.training import logits

PEM = (
    ec.generate_private_key(ec.SECP256R1())
    .private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    .decode()
)


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "source")


@pytest.fixture
def pack(folder, tmp_path):
    return lambda **options: semiopen.pack(folder, tmp_path / "out", layers=2, **options)


def add(folder, *names, text=None):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text or name)


def added(output, package):
    return sorted(open_package(output).digests.keys() - open_package(package).digests.keys())


def test_every_file_is_shipped_or_listed(folder, package, tmp_path):
    legal = ["EULA.md", "MODEL_LICENSE", "Terms of Use.pdf", "THIRD_PARTY_NOTICES.txt"]
    linked = ["assets/deep/my logo.png", "banner.svg", "legal/acme-licence.md"]
    others = [".env", "assets/unused.png", "checkpoint-1/a.pt", "checkpoint-1/b.pt", "notes.txt"]
    litter = [".DS_Store", "._LICENSE", ".git/config", ".gitattributes", "EULA.md:Zone.Identifier"]
    add(folder, *legal, *linked, *others, *litter)
    (folder / "README.md").write_text(
        "---\nlicense_link: legal/acme-licence.md\n---\n# Acme\n![](assets/deep/my%20logo.png)\n"
        '<img src="./banner.svg"> [Notes](notes.txt) ![](https://example.com/assets/unused.png)\n'
    )
    result = cli("pack", folder, "--layers", 2, "-o", tmp_path / "out", "--json")
    assert added(tmp_path / "out", package) == sorted([*legal, *linked])
    assert json.loads(result.stdout)["left_out"] == others
    assert "left out: .env, assets/ (1 file), checkpoint-1/ (2 files), notes.txt." in result.stderr
    assert semiopen.plan_pack(folder).left_out == others

    rekeyed = semiopen.rekey(tmp_path / "out").output
    semiopen.SemiOpenModel.from_pretrained(rekeyed).save_pretrained(tmp_path / "tuned")
    assert all((tmp_path / "tuned" / name).is_file() for name in (*legal, linked[2]))


def test_a_source_with_nothing_else_draws_no_warning(pack, new_home):
    with warnings.catch_warnings(action="error", category=SemiOpenWarning):
        assert pack().left_out == []


def test_a_pattern_for_everything_adds_no_weights_and_changes_no_loading(
    folder, pack, package, model
):
    wanted = ["docs/guide.md", "example.py", "results.json"]
    unwanted = [".env", "custom_generate/generate.py", "model.sig", "original/consolidated.pth"]
    add(folder, *wanted, *unwanted)
    (folder / "example.py").write_text("GGUF = 'a\bc'")
    (folder / "logo.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(50))
    (folder / "up_proj.weight").write_bytes(torch.randn(48, 32).numpy())  # As ONNX may leave it.
    (folder / "work").symlink_to(folder / "docs")
    wanted, unwanted = sorted([*wanted, "logo.png"]), [*unwanted, "up_proj.weight", "work/"]
    result = pack(include="*")
    assert (added(result.output, package), result.left_out) == (wanted, unwanted)
    assert logits(semiopen.SemiOpenModel.from_pretrained(result.output)).equal(logits(model))
    (result.output / "results.json").write_text("Better")
    assert semiopen.verify(result.output).failures == [
        "results.json was changed after it was signed."
    ]


@pytest.mark.parametrize("pattern", ["docs", "docs/", "./docs/*", "*.md", "docs/[a] guide.md"])
def test_patterns_as_people_type_them(folder, pattern):
    add(folder, "docs/[a] guide.md", "notes.txt")
    assert semiopen.plan_pack(folder, include=[pattern]).left_out == ["notes.txt"]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("*.pdf", "matches no file"),
        ("../*", "matches no file"),
        ("*.gguf", "small.gguf may hold weights"),
        ("model.safetensors", "may hold weights"),
        ("preprocessor_config.json", "would change what is loaded"),
        ("large.dat", "over 64 MiB"),
    ],
)
def test_a_pattern_that_can_add_nothing_is_refused(folder, pack, pattern, cause):
    add(folder, "small.gguf", "preprocessor_config.json")
    with (folder / "large.dat").open("wb") as file:
        file.truncate(65 << 20)
    with pytest.raises(SourceError, match=cause):
        pack(include=[pattern])


DISGUISES = {
    "safetensors": lambda weights, file: file.write(weights.read_bytes()),
    "gzip": lambda weights, file: file.write(gzip.compress(weights.read_bytes())),
    "torch": lambda _, file: torch.save({"a": torch.ones(2)}, file),
    "old torch": lambda _, file: torch.save({}, file, _use_new_zipfile_serialization=False),
    "bare values": lambda _, file: file.write(
        torch.randn(999).bfloat16().view(torch.uint8).numpy()
    ),
    "numpy": lambda _, file: np.save(file, np.ones(2)),
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("name", ["notes.txt", "LICENSE"])
def test_weights_under_another_name_are_refused(folder, pack, disguise, name):
    with (folder / name).open("wb") as file:
        DISGUISES[disguise](folder / "model.safetensors", file)
    with pytest.raises(SourceError, match=f"{name} is no text, picture or document"):
        pack(include=name)


def test_a_linked_image_that_cannot_ship_is_only_left_out(folder, pack):
    (folder / "README.md").write_text("![](logo.png)")
    (folder / "logo.png").symlink_to("model.safetensors")
    assert pack().left_out == ["logo.png"]


@pytest.mark.parametrize(
    "data",
    [
        json.dumps({"key": PEM}).encode(),
        json.dumps({"key": json.dumps({"key": PEM.replace("\n", "\r\n")})}).encode(),
        json.dumps({"file": json.dumps({"format": "semiopen.license"})}).encode(),
        PEM.replace("\n", "\n> ").encode(),
        PEM.replace("\n", "<br>").encode(),
        PEM.replace("-\n", "-\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,00\n\n", 1).encode(),
        *(f"é {PEM}".encode(name) for name in (*UNICODE, "cp1252", "utf-8-sig")),
        *(PEM.encode(f"utf-{bits}-{order}") for bits in (16, 32) for order in ("le", "be")),
    ],
    ids=itertools.count(),
)
def test_a_key_is_found_however_it_is_quoted(package_copy, data):
    (package_copy / "generation_config.json").write_bytes(data)
    with pytest.raises(SourceError, match="holds keys"):
        semiopen.sign(package_copy)


def test_a_card_may_speak_of_keys(package_copy):
    text = f"Keys open with -----BEGIN PRIVATE KEY-----, as in commit {'ab' * 20}."
    (package_copy / "README.md").write_text(text)
    assert semiopen.sign(package_copy).changed == ["README.md"]


def test_sign_takes_the_same_files_and_names_the_rest(package_copy):
    add(package_copy, "EULA.md", "assets/chart.png", "docs/guide.md", "notes.txt", ".DS_Store")
    add(package_copy, "README.md", text="![Chart](assets/chart.png)")
    with pytest.warns(SemiOpenWarning, match=r"not signed.*: docs/ \(1 file\), notes\.txt\."):
        assert semiopen.sign(package_copy).added == ["EULA.md", "assets/chart.png"]
    result = semiopen.sign(package_copy, include="docs")
    assert (result.added, result.left_out) == (["docs/guide.md"], ["notes.txt"])
    add(package_copy, "docs/guide.md", text="Mended")
    (package_copy / "assets/chart.png").unlink()
    result = semiopen.sign(package_copy)
    assert (result.changed, result.removed) == (["docs/guide.md"], ["assets/chart.png"])
    assert semiopen.verify(package_copy).ok


def test_templates_in_a_linked_folder_ship(folder, pack, package, tmp_path):
    add(tmp_path, "templates/tools.jinja")
    (folder / "additional_chat_templates").symlink_to(tmp_path / "templates")
    assert added(pack().output, package) == ["additional_chat_templates/tools.jinja"]
