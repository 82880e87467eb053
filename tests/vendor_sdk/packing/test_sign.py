import json
import shutil

import pytest
from transformers import AutoTokenizer, GenerationConfig

import semiopen
from semiopen.formats.files import sha256_file
from semiopen.formats.package.signature import sign_files
from semiopen.formats.package.signed import open_package
from semiopen.formats.signing import SigningKey
from support.killing import contents
from support.processes import cli, cli_json
from support.requests import Asker


def test_an_edit_is_signed_and_the_licence_stays_good(site):
    _, license = site.issue()
    package, before = site.package, semiopen.inspect(site.package)
    (package / "README.md").write_text("# Mended\n")
    (package / "chat_template.jinja").write_text(
        "{% for m in messages %}{% generation %}<{{ m.content }}>{% endgeneration %}{% endfor %}"
    )
    (package / "LICENSE").write_text("Terms")
    (package / "generation_config.json").unlink()
    (package / "notes.txt").write_text("Not for customers")
    home = {"home": site.builder_home}
    assert not cli_json("verify", package, check=False, **home)["ok"]

    signed = cli_json("sign", package, **home)
    assert (signed["changed"], signed["added"], signed["removed"]) == (
        ["README.md", "chat_template.jinja"],
        ["LICENSE"],
        ["generation_config.json"],
    )
    assert cli_json("verify", package, **home)["ok"]
    assert semiopen.inspect(package) == before
    assert Asker(site, license).failed_checks() == []
    assert (package / "model.sig").stat().st_mode == (package / "config.json").stat().st_mode
    chat = [{"role": "user", "content": "Hi"}]
    assert (
        AutoTokenizer.from_pretrained(package).apply_chat_template(chat, tokenize=False) == "<Hi>"
    )

    unchanged = contents(package)
    assert "Nothing has changed" in cli("sign", package, **home).stdout
    assert contents(package) == unchanged


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_a_windows_editor_is_made_loadable(package_copy, encoding):
    (package_copy / "generation_config.json").write_text('{\r\n"max_new_tokens": 7}', encoding)
    semiopen.sign(package_copy)
    assert semiopen.verify(package_copy).ok
    assert GenerationConfig.from_pretrained(package_copy).max_new_tokens == 7


@pytest.mark.parametrize(
    "name",
    [
        "model-00001-of-00001.safetensors",
        "sealed.safetensors",
        "model.safetensors",
        "model.safetensors.index.json",
        "config.json",
        "tokenizer.json",
        "modeling_semiopen.py",
        "semiopen.json",
    ],
)
def test_any_other_change_is_refused_by_name(package_copy, name):
    (package_copy / "README.md").write_text("# Mended\n")
    with (package_copy / name).open("ab") as file:
        file.write(b" ")
    before = contents(package_copy)
    with pytest.raises(semiopen.IntegrityError, match=name):
        semiopen.sign(package_copy)
    assert contents(package_copy) == before


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("generation_config.json", b'{"top_k": 1,}', "not valid JSON"),
        ("chat_template.jinja", b"ok\n{% for m in messages %}", "broken: at its line 2"),
        ("chat_template.jinja", b"{{ messages | tojsn }}", "No filter named 'tojsn'"),
        ("generation_config.json", b'{"max_new_tokens": "256"}', "does not load"),
        ("tokenizer_config.json", b'{"eos_token": 2}', "does not load"),
        ("tokenizer_config.json", b'{"eos_token": "<new>"}', "'<new>' as token 259"),
        ("tokenizer_config.json", b'{"eos_token": "content"}', "'content' as token 259"),
        ("chat_template.json", b'{"chat_template": "{{ x"}', "broken"),
        ("tokenizer_config.json", json.dumps({"chat_template": "{{ x"}).encode(), "broken"),
        ("tokenizer_config.json", b'{"auto_map": {"AutoTokenizer": ["a.B", null]}}', "names code"),
        ("README.md", "caf\xe9".encode("cp1252"), "not UTF-8"),
    ],
)
def test_an_edit_that_would_break_customers_is_refused(package_copy, name, data, cause):
    (package_copy / "chat_template.jinja").unlink()  # It would hide one in the settings.
    (package_copy / name).write_bytes(data)
    signature = (package_copy / "model.sig").read_bytes()
    with pytest.raises(semiopen.FormatError, match=cause):
        semiopen.sign(package_copy)
    assert (package_copy / "model.sig").read_bytes() == signature


def test_a_licence_text_that_holds_keys_is_refused(site, as_builder):
    (site.package / "LICENSES").mkdir()
    assert semiopen.sign(site.package).added == []
    site.issue()[1].rename(site.package / "license")
    with pytest.raises(semiopen.SourceError, match="holds keys"):
        semiopen.sign(site.package)
    (site.package / "license").unlink()
    (site.folder / "license.bin").write_text("Weights")
    (site.package / "LICENSE").symlink_to(site.folder / "license.bin")
    with pytest.raises(semiopen.SourceError, match="is a link to"):
        semiopen.sign(site.package)


@pytest.mark.parametrize("name", ["README.md", "chat_template.jinja", "generation_config.json"])
def test_any_edit_that_holds_keys_is_refused(package_copy, vendor_home, name):
    shutil.copyfile(vendor_home / "keys/keystore.json", package_copy / name)
    with pytest.raises(semiopen.SourceError, match="holds keys"):
        semiopen.sign(package_copy)


@pytest.mark.parametrize(
    ("holder", "edited"),
    [("settings", "chat_template.jinja"), ("vocabulary", "tokenizer_config.json")],
)
@pytest.mark.usefixtures("new_home")
def test_a_token_that_shipped_past_the_embedding_stops_no_edit(source, tmp_path, holder, edited):
    padded = shutil.copytree(source, tmp_path / "padded")
    tokenizer = AutoTokenizer.from_pretrained(padded)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(padded)
    if holder == "settings":
        shutil.copyfile(source / "tokenizer.json", padded / "tokenizer.json")
    package = semiopen.pack(padded, tmp_path / "package", layers=2).output
    assert AutoTokenizer.from_pretrained(package).pad_token_id == 259
    with (package / edited).open("a") as file:
        file.write("\n")
    assert semiopen.sign(package).changed == [edited]


def test_a_card_that_links_to_the_keys_is_refused(package_copy, vendor_home):
    (package_copy / "README.md").unlink()
    (package_copy / "README.md").symlink_to(vendor_home / "keys/keystore.json")
    with pytest.raises(semiopen.SourceError, match="is a link to"):
        semiopen.sign(package_copy)


@pytest.mark.parametrize("command", [semiopen.sign, semiopen.rekey])
def test_only_the_home_with_the_root_key_may(site, tuned, command, monkeypatch):
    with pytest.raises(semiopen.SourceError, match="is a saved fine-tune"):
        command(tuned[1])
    with pytest.raises(semiopen.MissingKeyError, match="no key for seal"):
        command(site.package)
    site.transfer()
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.broker_home))
    with pytest.raises(semiopen.MissingKeyError, match="only the public half"):
        command(site.package)


@pytest.mark.parametrize("command", [semiopen.sign, semiopen.rekey])
def test_a_strangers_package_that_names_our_seal_is_refused(package_copy, command):
    signed, stranger = open_package(package_copy), SigningKey.generate()
    forged = signed.manifest.model_copy(update={"root_key": stranger.public.der})
    (package_copy / "semiopen.json").write_bytes(forged.to_bytes())
    digests = signed.digests | {"semiopen.json": sha256_file(package_copy / "semiopen.json")}
    (package_copy / "model.sig").write_bytes(sign_files(digests, "x", stranger))
    with pytest.raises(semiopen.SignerError, match="not the package that this home made"):
        command(package_copy)
