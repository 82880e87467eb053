"""apt and pip, on sources that the tests make."""

import shutil

import pytest

import semiopen
from semiopen.vendor_sdk.image.inputs import apt
from semiopen.vendor_sdk.image.inputs.fetcher import run_fetcher
from semiopen.vendor_sdk.image.inputs.pins import Pin, pins_for
from semiopen.vendor_sdk.image.inputs.pip import fetch_wheels
from support.image_inputs import make_wheel

needs_apt = pytest.mark.skipif(
    not (shutil.which("apt-get") and apt.KEYRING.exists()), reason="needs Debian's apt"
)

ONE_LINE = """\
deb file:{0}/docker bookworm stable
deb file:{0}/browser stable main
# deb file:{0}/old bookworm main
deb-src file:{0}/code bookworm main
deb [arch=amd64] file:{0}/debian trixie main contrib
deb file:{0}/debian trixie-updates main
deb file:{0}/debian-security trixie-security main
"""
DEB822 = """\
Types: deb
URIs: file:{0}/browser file:{0}/debian
Suites: stable
Components: main

Types: deb
URIs: file:{0}/old
Suites: bookworm bookworm-security
Components: main
Enabled: no

Types: deb deb-src
URIs: file:{0}/debian-security
Suites: stable-security
Components: main
"""


@pytest.fixture
def set_sources(tmp_path, monkeypatch):
    (tmp_path / "etc/sources.list.d").mkdir(parents=True)
    (tmp_path / "etc/apt.conf.d").mkdir()
    (tmp_path / "apt.conf").write_text(f'Dir::Etc "{tmp_path}/etc";\n')
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))
    return lambda name, text: (tmp_path / "etc" / name).write_text(text.format(tmp_path))


@needs_apt
@pytest.mark.parametrize(
    ("name", "text"),
    [("sources.list", ONE_LINE), ("sources.list.d/debian.sources", DEB822)],
    ids=["one-line", "deb822"],
)
def test_it_finds_debians_mirrors_among_the_builders_sources(set_sources, tmp_path, name, text):
    set_sources(name, text)
    assert apt._mirrors("") == [f"file:{tmp_path}/debian/", f"file:{tmp_path}/browser/"]
    assert apt._mirrors("-security") == [f"file:{tmp_path}/debian-security/"]


@needs_apt
@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("deb file:{0}/ubuntu noble main\n", "no mirror of Debian\\. Build on Debian"),
        ("deb file:{0}/debian bookworm main\n", "Add the suite bookworm-security"),
        ("deb\n", "cannot read its sources: E: Malformed"),
    ],
)
def test_it_says_what_the_sources_lack(set_sources, tmp_path, text, words):
    set_sources("sources.list", text)
    with pytest.raises(semiopen.SourceError, match=words):
        apt.fetch_debs(tmp_path)


@needs_apt
def test_a_mirror_that_debian_did_not_sign_is_refused_though_the_builder_trusts_it(
    set_sources, tmp_path
):
    (tmp_path / "debian/dists/bookworm").mkdir(parents=True)
    (tmp_path / "debian/dists/bookworm/Release").write_text("Codename: bookworm\n")
    suites = ("bookworm", "bookworm-security")
    lines = [f"deb [trusted=yes] file:{{0}}/debian {suite} main\n" for suite in suites]
    set_sources("sources.list", "".join(lines))
    hook = f'APT::Update::Pre-Invoke {{{{ "touch {tmp_path}/hooked"; }}}};'
    set_sources("apt.conf.d/lax", f'Acquire::AllowInsecureRepositories "true";\n{hook}\n')
    with pytest.raises(semiopen.SourceError, match=r"list Debian's bookworm: .*is not signed"):
        apt.fetch_debs(tmp_path)
    assert not (tmp_path / "hooked").exists()


def test_it_says_so_where_there_is_no_apt_or_keyring(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(semiopen.SourceError, match=r"no apt.*--inputs"):
        apt.fetch_debs(tmp_path)
    (tmp_path / "apt-get").touch(0o755)
    monkeypatch.setattr(apt, "KEYRING", tmp_path / "keyring.gpg")
    with pytest.raises(semiopen.SourceError, match="Install debian-archive-keyring"):
        apt.fetch_debs(tmp_path)


def test_an_error_keeps_a_mirrors_password_to_itself():
    command = ["sh", "-c", "echo 'E: Failed to fetch https://me:secret@mirror/x' >&2; exit 1"]
    with pytest.raises(semiopen.SourceError, match=r"^No: E: Failed to fetch https://mirror/x\. A"):
        run_fetcher(command, "No", "Again.")


@pytest.mark.slow
def test_pip_takes_neither_the_cuda_build_nor_a_wheel_with_another_hash(tmp_path, monkeypatch):
    torch = pins_for("torch")["torch"]
    make_wheel(tmp_path, "torch", torch.version.removesuffix("+cpu"))
    make_wheel(tmp_path, "library", "1.0")
    monkeypatch.setenv("PIP_CONFIG_FILE", "/dev/null")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(semiopen.SourceError, match=r"\+cpu.*pytorch.org/whl/cpu"):
        fetch_wheels([torch], tmp_path / "fetched")
    with pytest.raises(semiopen.SourceError, match="DO NOT MATCH THE HASHES"):
        fetch_wheels([Pin("library", "1.0", ("0" * 64,))], tmp_path / "fetched")
    assert not list(tmp_path.glob("fetched/*"))
