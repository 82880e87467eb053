"""`enclave serve --access-token-file`."""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import semiopen
from semiopen.runtime.enclave.standalone import _read_token
from support.deployment import free_port
from support.processes import wait_until

TOKEN = "c2VtaW9wZW4gdGVzdCB0b2tlbiwgbm90IGEgc2VjcmV0+/="


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", "\n {} \n\n"], ids=repr)
def test_an_ordinary_file_gives_its_token(tmp_path, form):
    (tmp_path / "token").write_bytes(form.format(TOKEN).encode())
    assert _read_token(tmp_path / "token") == TOKEN


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (TOKEN[:31].encode(), "too short"),
        (TOKEN.encode() * 6, "too long"),
        (TOKEN.encode() * 2000, "larger than the limit"),
        (f"{TOKEN}\n{TOKEN}".encode(), "one line"),
        (TOKEN.encode("utf-16"), "UTF-8"),
    ],
    ids=["empty", "blank", "short", "long", "huge", "two lines", "utf-16"],
)
def test_a_bad_file_is_refused_without_being_quoted(tmp_path, data, words):
    (tmp_path / "token").write_bytes(data)
    with pytest.raises(semiopen.SemiOpenError, match=words) as refusal:
        _read_token(tmp_path / "token")
    assert TOKEN[:8] not in str(refusal.value)


@pytest.mark.slow
def test_a_mounted_secret_keeps_connection_files_good_across_a_restart(site):
    license_id, license = site.issue()
    site.start_broker()
    secret, link = site.folder / "..data" / "token", site.folder / "token"
    secret.parent.mkdir()
    link.symlink_to("..data/token")

    def start():  # Each time with a new connection file, as in a new container.
        return site.start_enclave(license, "--access-token-file", link, port=port)

    port = free_port()
    secret.write_text("short\n")
    refused = start()
    assert refused.wait() == 1
    assert "too short" in refused.log
    assert site.state(license_id).tokens_left == 1_000_000

    secret.write_text(f"{TOKEN}\n")
    secret.chmod(0o400)
    first = start().ready()
    handed_out = shutil.copy(first.file, site.folder / "copy.json")
    assert json.loads(first.file.read_text())["access_token"] == TOKEN
    first.stop()
    second = start().ready()
    assert semiopen.enclave_status(handed_out).license_id == license_id
    assert TOKEN not in first.log + second.log
    assert TOKEN.encode() not in Path(f"/proc/{second.process.pid}/cmdline").read_bytes()


@pytest.mark.slow
def test_a_bundle_takes_its_token_from_a_file_too(site, monkeypatch):
    license_id, license = site.issue()
    site.start_broker()
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.builder_home))
    with tarfile.open(semiopen.bundle_enclave(site.folder / "bundle.tar").output) as archive:
        archive.extractall(site.folder, filter="data")
    secret, file = site.folder / "token", site.folder / "enclave.json"
    secret.write_text(f"{TOKEN}\n")
    command = [sys.executable, site.folder / "semiopen-enclave/app", site.package]
    command += ["--license", license, "--listen", "127.0.0.1:0"]
    command += ["--connection-file", file, "--access-token-file", secret]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as enclave:
        try:
            wait_until(lambda: file.exists() or enclave.poll() is not None)
            assert file.exists(), enclave.stderr.read()
            assert json.loads(file.read_text())["access_token"] == TOKEN
            assert semiopen.enclave_status(file).license_id == license_id
        finally:
            enclave.terminate()
            log = enclave.communicate(timeout=60)[1]
    assert "Ready on" in log
    assert TOKEN not in log
