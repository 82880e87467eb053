"""The real image on the real firmware, under QEMU's emulation, started as a customer starts it."""

import contextlib
import lzma
import re
import shlex
import shutil
import socket
import subprocess
import urllib.request
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from semiopen.formats.image.description import open_image
from semiopen.runtime.launcher.qemu import BARE, EMULATED, PROGRAM, Qemu
from semiopen.vendor_sdk.measuring.emulation import Outcome, emulate
from support.deployment import Deployment, free_port
from support.engines import pack_for
from support.processes import cli, cli_json, wait_until
from support.tiny import generated, left_padded, prompts
from support.vms import meddling

pytestmark = pytest.mark.system

BOOT_SECONDS = 600
MARK = b"\xa7"
ASK_FOR_THE_CIPHER = """#!/usr/bin/python3.11 -IB
import pathlib, socket, sys, termios
sys.path.insert(0, "/opt/app")
from semiopen.runtime.enclave.guest import system

def ask():
    try:
        socket.socket(socket.AF_ALG, socket.SOCK_SEQPACKET).bind(("aead", "gcm(aes)"))
        print("cipher: there", flush=True)
    except FileNotFoundError:
        print("cipher: missing", flush=True)

for name in ("af_alg", "algif_aead"):
    system._load(pathlib.Path(f"/{name}.ko"))
ask()
for driver in sorted(system.DRIVER_FOLDER.iterdir()):
    ask() if "sev" in driver.name else system._load(driver)
termios.tcdrain(1)
system.halt()
"""


@pytest.fixture(scope="module")
def site(image, image_home, source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    builder = shutil.copytree(image_home, folder / "builder")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEMIOPEN_HOME", str(builder))
        package = pack_for("onnx", source, folder / "package")
    with contextlib.closing(Deployment(folder, package, builder)) as site:
        site.image = image
        yield site


def launch(site, license, folder, *options):
    server = site.start(
        site.customer_home,
        *("enclave", "launch", site.image, site.package, "--license", license, "--emulate"),
        *("--connection-file", folder / "enclave.json", "--listen", "127.0.0.1:0", *options),
    )
    server.file = folder / "enclave.json"
    return server


def await_file(server, path):
    wait_until(lambda: path.exists() or server.process.poll() is not None, BOOT_SECONDS)
    assert path.exists(), server.log


def bare_boot(image, initrd=None, without=""):
    """QEMU's command for changed files, on the firmware that takes any."""
    cmdline = (image / "cmdline").read_text().replace(without, "")
    files = Qemu.find().kernel_options(image / "vmlinuz", initrd or image / "initrd", cmdline)
    return [PROGRAM, *BARE, *EMULATED, "-m", "1G", "-bios", image / "ovmf-tdx.fd", *files]


def hostile_table(folder):
    """QEMU's options for a table whose bytecode writes MARK to a port, and the port's file."""

    def package(opcode, body):
        return opcode + bytes([len(body) + 1]) + body

    region = b"\x5b\x80HOLE\x01\x0a\xe9\x01"  # OperationRegion(HOLE, SystemIO, 0xE9, 1)
    field = package(b"\x5b\x81", b"HOLE\x01LEAK\x08")  # Field(HOLE, ByteAcc) {LEAK, 8}
    method = package(b"\x14", b"_INI\x00\x70\x0a" + MARK + b"LEAK")  # Method(_INI) {LEAK = MARK}
    (folder / "ssdt").write_bytes(region + field + package(b"\x5b\x82", b"\\EVIL" + method))
    port = folder / "port"
    return ["-acpitable", f"sig=SSDT,data={folder / 'ssdt'}", "-debugcon", f"file:{port}"], port


def test_it_serves_the_stock_logits_and_runs_none_of_the_hosts_bytecode(site, stock, tmp_path):
    license_id, license = site.issue()
    site.start_broker()
    table, port = hostile_table(tmp_path)
    qemu = meddling(tmp_path / "qemu", f"words += {table!r}")
    metrics = f"127.0.0.1:{free_port()}"
    server = launch(site, license, tmp_path, "--qemu", qemu, "--metrics", metrics)
    await_file(server, server.file)

    model = site.load(enclave=server.file)
    with torch.no_grad():
        ours, theirs = model(prompts()).logits, stock(prompts()).logits
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert generated(model, left_padded()) == generated(stock, left_padded())
    used = cli_json("enclave", "status", server.file)["tokens_used"]
    # QEMU shows the guest a client's own address, unless that is 127.0.0.1.
    host, _, number = metrics.partition(":")
    with socket.create_connection((host, int(number)), 60, ("127.0.0.9", 0)) as client:
        client.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert b"200 OK" in client.recv(100)
    with urllib.request.urlopen(f"http://{metrics}/metrics") as page:
        assert f"semiopen_enclave_tokens_total {used}\n" in page.read().decode()

    assert server.stop() == 0
    assert 0 < site.state(license_id).spent == used
    log = (tmp_path / "enclave.log").read_text()
    assert "It has 2 vCPUs" in log
    assert "fw_cfg" not in log
    assert log.endswith("Halting.\n")  # The kernel would add a line, if it still had a console.
    assert port.read_bytes() == b""


def test_without_our_command_line_that_bytecode_would_run(site, tmp_path):
    table, port = hostile_table(tmp_path)
    command = bare_boot(site.image, without="initcall_blacklist=acpi_init")
    with subprocess.Popen([*command, *table], stdin=subprocess.DEVNULL) as vm:
        try:
            wait_until(lambda: (port.exists() and port.read_bytes()) or vm.poll(), BOOT_SECONDS)
        finally:
            vm.kill()
    assert port.read_bytes() == MARK


def test_it_serves_across_an_air_gap_on_the_other_firmware(site, stock, tmp_path):
    license_id, license = site.issue(broker=None)
    server = launch(site, license, tmp_path, "--tee", "tdx")
    exchange = tmp_path / "exchange"
    await_file(server, exchange / "request.json")
    (exchange / "answer.json").write_text("the wrong file")
    server.await_log("answer is not valid JSON")
    await_file(server, exchange / "request.json")
    cli("grant", exchange / "request.json", "-o", tmp_path / "answer", home=site.broker_home)
    (tmp_path / "answer").rename(exchange / "answer.json")
    await_file(server, server.file)

    assert generated(site.load(enclave=server.file), prompts()) == generated(stock, prompts())
    assert server.stop() == 0
    (statement,) = exchange.glob("statement-*.json")
    cli("grant", "--statement", statement, home=site.broker_home)
    assert site.state(license_id).spent == 21


def test_a_damaged_disk_ends_in_a_message_and_a_halt(site, tmp_path):
    damage = """
disk = next(word for word in words if 'id=disk' in word).partition('file=')[2]
with open(disk, 'r+b') as file:
    file.seek(os.path.getsize(disk) - 10_000)
    file.write(b'a bad sector')
"""
    license_id, license = site.issue()
    server = launch(site, license, tmp_path, "--qemu", meddling(tmp_path / "qemu", damage))
    assert server.process.wait(BOOT_SECONDS) == 1
    assert "Error: The data disk is damaged: its sealed shard" in server.log
    assert (tmp_path / "enclave.log").read_text().endswith("Halting.\n")
    assert site.state(license_id).spent == 0
    assert not server.file.exists()


def test_the_cipher_that_sev_guest_asks_for_is_there_before_it_loads(site, tmp_path):
    """That driver does not load under emulation, so a program asks for the cipher in its place."""
    (deb,) = (site.image / "inputs").glob("linux-image-*.deb")
    listing = f"dpkg-deb --fsys-tarfile {deb} | tar -x --wildcards '*/af_alg.*' '*/algif_aead.*'"
    subprocess.run(listing, shell=True, check=True, cwd=tmp_path)
    for module in list(tmp_path.rglob("*.ko.xz")):
        (tmp_path / module.stem).write_bytes(lzma.decompress(module.read_bytes()))
    (tmp_path / "init").write_text(ASK_FOR_THE_CIPHER)
    (tmp_path / "init").chmod(0o755)
    added = subprocess.check_output(
        ["cpio", "-o", "-H", "newc"], input=b"init\naf_alg.ko\nalgif_aead.ko\n", cwd=tmp_path
    )
    initrd = (site.image / "initrd").read_bytes()
    (tmp_path / "initrd").write_bytes(initrd + bytes(-len(initrd) % 4) + added)
    command = [*bare_boot(site.image, initrd=tmp_path / "initrd"), "-serial", "stdio"]
    said = subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=BOOT_SECONDS)
    assert re.findall(rb"cipher: (\w+)", said) == [b"missing", b"there"]


def test_a_probe_needs_no_licence(site, tmp_path):
    found = cli_json("enclave", "probe", site.image, "--emulate", "-o", tmp_path)
    assert [(each["subject"], each["status"]) for each in found["findings"]] == [
        ("enclave", "ok"),
        ("tee", "warning"),
    ]
    assert (tmp_path / "vm.log").read_text().endswith("Halting.\n")


@pytest.mark.parametrize("changed", [None, "-initrd", "-append"])
def test_one_changed_byte_stops_the_firmware(site, tmp_path, changed):
    """With the launcher's own options. The vCPU is watched, so a slow boot is not a refusal."""
    words = (site.image, site.package, "--license", site.issue()[1], "--emulate", "--print")
    printed = shlex.split(cli("enclave", "launch", *words).stdout)
    wanted = ("-bios", "-kernel", "-initrd", "-append", "-fw_cfg", "-m")
    options = {name: value for name, value in pairwise(printed) if name in wanted}
    (tmp_path / "table").write_bytes(open_image(site.image).description.hashes_table.table)
    loader = next(word for word in printed if word.startswith("loader,")).split(",")
    options["-device"] = ",".join([loader[0], f"file={tmp_path / 'table'}", *loader[2:]])
    if changed == "-append":
        options[changed] = options[changed].replace("acpi_init", "acpi_iniT")
    elif changed == "-initrd":
        data = bytearray(Path(options[changed]).read_bytes())
        data[len(data) // 2] ^= 1
        options[changed] = str(tmp_path / "initrd")
        Path(options[changed]).write_bytes(data)
    with emulate(Qemu.find(), [word for pair in options.items() for word in pair]) as vm:
        assert vm.outcome() is (Outcome.FIRMWARE_STOPPED if changed else Outcome.KERNEL_STARTED)
