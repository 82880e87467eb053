"""`enclave bundle`: the same bytes anywhere, only the enclave in them, and a working install."""

import ast
import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import semiopen
from semiopen.formats.signing import SigningKey
from support.deployment import SIMULATED
from support.engines import pack_for
from support.processes import cli, cli_json, wait_until
from support.tiny import generated, left_padded


@pytest.fixture
def key(tmp_path):
    path = tmp_path / "vendor.pem"
    path.write_bytes(SigningKey.generate().public.pem)
    return path


def files_in(bundle):
    with tarfile.open(bundle) as archive:
        return {
            entry.name.removeprefix("semiopen-enclave/"): archive.extractfile(entry).read()
            for entry in archive
            if not entry.isdir()
        }


def unpacked(bundle):
    subprocess.run(["tar", "-xf", bundle, "-C", bundle.parent], check=True)
    return bundle.parent / "semiopen-enclave"


def pins(files):
    return dict(re.findall(r"^([\w-]+)==(\S+)", files["requirements.txt"].decode(), re.MULTILINE))


def imports(source, with_members=False):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names if with_members)


def test_another_install_at_another_time_gives_the_same_bytes(
    key, tmp_path, monkeypatch, fresh_processes
):
    here = semiopen.bundle_enclave(tmp_path / "here.tar", vendor_key=key)

    # As a wheel lies: real folders in place of links. New times and modes, and some litter.
    copy = tmp_path / "site" / "semiopen"
    shutil.copytree(Path(semiopen.__file__).parent, copy, copy_function=shutil.copyfile)
    for litter in ("formats/._files.py", "formats/stray.py", "vendor_sdk/bundle/files/notes"):
        (copy / litter).write_text("litter")
    (copy / "vendor_sdk/bundle/files/Containerfile").chmod(0o700)
    key.write_bytes(key.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))
    monkeypatch.setenv("TZ", "Pacific/Auckland")
    command = ("enclave", "bundle", "--vendor-key", key, "--overwrite")
    there = cli_json(*command, cwd=copy.parent, umask=0o077)

    written = (copy.parent / "semiopen-enclave.tar").read_bytes()
    assert written == here.output.read_bytes()
    assert there["sha256"] == here.sha256 == hashlib.sha256(written).hexdigest()
    with tarfile.open(here.output) as archive:
        assert {(e.mtime, e.uid, e.gid, e.uname, e.gname) for e in archive} == {(0, 0, 0, "", "")}
        assert archive.getnames() == sorted(archive.getnames(), key=lambda name: name.split("/"))

    with (copy / "runtime/enclave/lease/meter.py").open("a") as file:
        file.write("\n")
    changed = re.search(r"SHA-256: +(\w{64})", cli(*command, cwd=copy.parent).stdout)[1]
    assert changed != here.sha256


def test_it_holds_the_enclave_and_all_that_it_imports_and_nothing_else(key, tmp_path):
    files = files_in(semiopen.bundle_enclave(tmp_path / "bundle.tar", vendor_key=key).output)
    code = {name: source for name, source in files.items() if name.endswith(".py")}
    assert files.keys() - code.keys() == {
        "Containerfile",
        "LICENSE",
        "app/root.pem",
        "install.sh",
        "requirements.txt",
        "semiopen-enclave.service",
    }
    modules = {re.sub(r"^app/|(/__init__)?\.py$", "", name).replace("/", ".") for name in code}
    allowed = r"__main__|semiopen(\.runtime)?|semiopen\.(formats|runtime\.(enclave|process))(\..*)?"
    assert [name for name in modules if not re.fullmatch(allowed, name)] == []

    needed = {name for source in code.values() for name in imports(source)} - modules
    outside = {name for name in needed if name.partition(".")[0] not in sys.stdlib_module_names}
    ours = {name for name in outside if name.startswith("semiopen")}
    # Reached only where torch is installed.
    assert ours == {"semiopen.runtime.enclave.engines.torch_engine"}
    used = {name for source in code.values() for name in imports(source, with_members=True)}
    folders = {name.rpartition(".")[0] for name in modules}
    assert modules - used - folders == {"__main__"}
    libraries = {name.partition(".")[0] for name in outside - ours}
    assert libraries == {"cryptography", "numpy", "onnxruntime", "pydantic"}
    for name in libraries:
        assert pins(files)[name] == importlib.metadata.version(name), "Run tools/lock_bundle.py."
    assert not re.search(rb"://|^-|/home/", files["requirements.txt"], re.MULTILINE)


def test_only_the_public_half_of_a_key_gets_in(tmp_path):
    private = ec.generate_private_key(ec.SECP256R1())
    public = SigningKey(private).public
    secret = private.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    key = tmp_path / "both.pem"
    key.write_bytes(public.pem + secret)
    made = semiopen.bundle_enclave(tmp_path / "bundle.tar", vendor_key=key)
    assert (files_in(made.output)["app/root.pem"], made.signer) == (public.pem, public.fingerprint)
    assert secret.splitlines()[2] not in made.output.read_bytes()

    key.write_bytes(secret)
    with pytest.raises(semiopen.FormatError, match="not a public key"):
        semiopen.bundle_enclave(tmp_path / "other.tar", vendor_key=key)


def test_it_needs_a_key_and_replaces_nothing_unasked(key, tmp_path, new_home):
    output = tmp_path / "bundle.tar"
    with pytest.raises(semiopen.MissingKeyError):
        semiopen.bundle_enclave(output)
    output.write_text("mine")
    with pytest.raises(semiopen.SemiOpenError, match="--overwrite"):
        semiopen.bundle_enclave(output, vendor_key=key)
    assert output.read_text() == "mine"
    with pytest.raises(semiopen.SemiOpenError, match="not a file"):
        semiopen.bundle_enclave(tmp_path, vendor_key=key, overwrite=True)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.system
def test_systemd_understands_the_unit(key, tmp_path):
    files = files_in(semiopen.bundle_enclave(tmp_path / "bundle.tar", vendor_key=key).output)
    unit = tmp_path / "semiopen-enclave.service"
    python = b"/opt/semiopen-enclave/venv/bin/python"
    unit.write_bytes(files[unit.name].replace(python, os.fsencode(sys.executable)))
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    assert unit.name not in checked.stderr  # An unknown setting is only a warning.


@pytest.mark.system
def test_it_installs_without_torch_and_serves_only_its_vendor(
    source, stock, key, tmp_path, new_home
):
    semiopen.KeyStore().create()
    bundle = semiopen.bundle_enclave(tmp_path / "ours/bundle.tar").output
    folder = unpacked(bundle)
    environment = {**os.environ, "PYTHON": sys.executable}
    with subprocess.Popen([folder / "install.sh", "--quiet"], env=environment) as installing:
        package = pack_for("onnx", source, tmp_path / "package")
    assert installing.returncode == 0
    vendor, license = semiopen.Licensing(), tmp_path / "license.json"
    terms = {"customer": "Acme", "expires": "90d", "tokens": "1M", **SIMULATED}
    vendor.issue(package, license, **terms)

    installed = {path.name.partition("-")[0] for path in folder.glob("venv/lib/*/*/*.dist-info")}
    assert installed == {name.replace("-", "_") for name in pins(files_in(bundle))}
    assert not installed & {"torch", "transformers"}
    assert sum(path.lstat().st_size for path in folder.rglob("*")) < 250e6

    # The unit's own command, with no environment, in other folders and on a free port.
    unit = (folder / "semiopen-enclave.service").read_text().replace("\\\n", "")
    places = {"/opt/semiopen-enclave": folder, "/srv/semiopen": tmp_path}
    line = re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1].replace(
        "0.0.0.0:8751", "127.0.0.1:0"
    )
    command = [re.sub("|".join(places), lambda old: str(places[old[0]]), a) for a in line.split()]
    file, exchange = tmp_path / "enclave.json", tmp_path / "exchange"

    with subprocess.Popen(command, env={}, stderr=subprocess.PIPE, text=True) as enclave:

        def wait_for(path):
            wait_until(lambda: path.exists() or enclave.poll() is not None)
            assert path.exists(), enclave.stderr.read()

        try:
            wait_for(exchange / "request.json")
            vendor.grant(exchange / "request.json", exchange / "answer.json")
            wait_for(file)
            model = semiopen.SemiOpenModel.from_pretrained(package, enclave=file)
            assert generated(model, left_padded()) == generated(stock, left_padded())
        finally:
            enclave.terminate()
            log = enclave.communicate(timeout=60)[1]
    assert enclave.returncode == 0, log
    assert len(list(exchange.glob("statement-*.json"))) == 1

    def refusal(*extra):
        ended = subprocess.run([*command, *extra], capture_output=True, text=True, timeout=60)
        assert ended.returncode, ended.stderr
        assert "Traceback" not in ended.stderr
        return ended.stderr

    other = semiopen.bundle_enclave(tmp_path / "other/bundle.tar", vendor_key=key)
    app = unpacked(other.output) / "app"
    command[command.index(str(folder / "app"))] = str(app)
    assert f"but the enclave's root key is {other.signer}" in refusal()
    assert "unrecognized arguments" in refusal("--vendor-key", folder / "app/root.pem")
    (app / "root.pem").unlink()
    assert "root.pem cannot be read" in refusal()
