"""The child enclave as the operating system sees it."""

import gc
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import semiopen
from support.processes import enclave_process, is_running, wait_until
from support.tiny import generated, prompts

pytestmark = pytest.mark.slow


def test_the_socket_is_private_and_no_secret_is_in_arguments_or_environment(model):
    (endpoint,) = model._stitch.boundary.locator.endpoints()
    path = Path(endpoint.address.removeprefix("unix:"))
    assert path.is_socket()
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    process = enclave_process(model)
    assert process.pid != os.getpid()
    visible = repr((process.args, model._stitch.boundary.locator._environment))
    key = semiopen.KeyStore()._keyring.seal(model.semiopen_manifest.seal_id)[1]
    assert endpoint.access_token not in visible
    assert key.hex() not in visible


def test_the_enclave_is_not_dumpable(package):
    """The kernel then hands its /proc entries to root, which shows only if its group differs."""
    script = """
import os, sys, pathlib
from semiopen.formats.package.signed import open_package
from semiopen.runtime.client.child_enclave import ChildEnclave
child = ChildEnclave(open_package(pathlib.Path(sys.argv[1])))
child.endpoints()
for pid in (os.getpid(), child.process.pid):
    print(os.stat(f"/proc/{pid}/mem").st_gid == os.getgid())
"""
    group = 12345 if os.geteuid() == 0 else None
    command = [sys.executable, "-c", script, package]
    assert subprocess.check_output(command, group=group, text=True).split() == ["True", "False"]


def test_the_enclave_ends_with_a_killed_parent_that_never_opened_the_key_store(package):
    script = """
import sys, time
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
import semiopen
child = (model := semiopen.SemiOpenModel.from_pretrained(sys.argv[1]))._stitch.boundary.locator
print(child.process.pid, child.endpoints()[0].address[5:], flush=True)
print(any("keystore" in path or "vendor_sdk" in path for path in opened), flush=True)
time.sleep(600)
"""
    command = [sys.executable, "-c", script, package]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as parent:
        try:
            pid, socket_path = parent.stdout.readline().split()
            assert parent.stdout.readline() == "False\n"
            assert is_running(pid)
        finally:
            parent.kill()
    wait_until(lambda: not is_running(pid))
    assert not Path(socket_path).parent.exists()


def test_models_share_an_enclave_that_ends_with_the_last_of_them(source, tmp_path):
    package = semiopen.pack(source, tmp_path / "out", layers=1).output
    first, second = (semiopen.SemiOpenModel.from_pretrained(package) for _ in range(2))
    pid = enclave_process(first).pid
    assert enclave_process(second).pid == pid
    del first
    gc.collect()
    assert is_running(pid)
    del second
    gc.collect()
    assert not is_running(pid)


def test_ctrl_c_does_not_stop_the_enclave(model):
    process = enclave_process(model)
    process.send_signal(signal.SIGINT)
    generated(model, prompts())
    assert enclave_process(model) is process
    assert process.poll() is None


def test_a_fork_gets_its_own_connection_and_leaves_the_parents_alone(model, stock):
    expected = generated(stock, prompts())
    assert generated(model, prompts()) == expected
    connection = model._stitch.boundary._connection
    if (pid := os.fork()) == 0:
        try:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            os._exit(0 if generated(model, prompts()) == expected else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert generated(model, prompts()) == expected
    assert model._stitch.boundary._connection is connection


def test_the_enclave_loads_nothing_of_the_vendors_or_the_clients_and_no_torch_until_it_must():
    script = "import sys, semiopen.runtime.enclave.entry_points.child; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = {name for name in modules if name.startswith("semiopen.")}
    allowed = ("semiopen.formats", "semiopen.runtime.enclave", "semiopen.runtime.process")
    assert {name for name in ours if not name.startswith(allowed)} == {"semiopen.runtime"}
    assert "torch" not in modules
