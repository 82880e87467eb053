"""What the launcher would start on each kind of host, and what it says that a host lacks."""

import contextlib
import json
import shlex
import socket
import warnings
from itertools import pairwise

import pytest
from click.testing import CliRunner

import semiopen
from semiopen.cli import main
from semiopen.runtime.launcher import launching
from support.deployment import deployed
from support.engines import pack_for
from support.vms import made_up_host, made_up_image, made_up_measurement, stand_in

TD = ":".join(made_up_measurement(name) for name in ("mrtd", "rtmr0", "rtmr1", "rtmr2"))
SNP = [made_up_measurement(2, cpu) for cpu in ("EPYC-Milan", "EPYC-Genoa")]


@pytest.fixture(scope="module")
def site(source, tmp_path_factory):
    with deployed(tmp_path_factory.mktemp("a site, with a comma"), source) as site:
        root = semiopen.inspect(site.package).root
        site.image = made_up_image(site.folder / "image", root.fingerprint)
        site.qemu = stand_in(site.folder / "vm", root)
        site.simulated = site.issue()[1]
        with warnings.catch_warnings(action="ignore"):
            site.hardware = site.issue(tee=["sev-snp", "tdx"], measurements=[*SNP, TD])[1]
        yield site


@pytest.fixture
def launch(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("semiopen.cli.launching.until_stopped", contextlib.nullcontext)

    def run(*options, cpu="Genoa", image=site.image, package=site.package, **host):
        monkeypatch.setattr(launching, "Host", lambda: made_up_host(tmp_path / "host", cpu, **host))
        usual = ("--license", site.hardware, "--qemu", site.qemu, "--listen", "127.0.0.1:0")
        words = ("enclave", "launch", image, package, *usual, *options)
        result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
        assert {path.name for path in tmp_path.iterdir()} <= {"host", "other"}
        return result

    return run


def values(result, option):
    assert result.exit_code == 0, result.output
    return [value for name, value in pairwise(shlex.split(result.stdout)) if name == option]


@pytest.mark.parametrize(
    ("cpu", "model"), [("Milan", "EPYC-Milan"), ("Genoa", "EPYC-Genoa"), ("Turin", "EPYC-Genoa")]
)
def test_an_amd_host_gets_the_best_model_that_its_qemu_knows(launch, site, caplog, cpu, model):
    result = launch("--print", cpu=cpu)
    assert values(result, "-cpu") == [model]
    assert values(result, "-bios") == [str(site.image / "ovmf-snp.fd")]
    assert values(result, "-append") == ["made-up cmdline"]
    guest = dict(part.split("=") for part in values(result, "-object")[1].split(",")[1:])
    assert guest["kernel-hashes"] == "on"
    assert int(guest["policy"], 16) & (1 << 18 | 1 << 19) == 0  # No migration, and no debugging.
    assert "restrict=on" in values(result, "-netdev")[0]
    assert caplog.text == ""


def test_the_command_can_be_printed_as_json(launch):
    command = json.loads(launch("--print", "--json").stdout)["command"]
    assert ("-cpu", "EPYC-Genoa") in pairwise(command)


def test_a_td_keeps_the_devices_that_licences_have_measured(launch, site, caplog):
    """RTMR 0 covers them. Never change what this expects for an image of format version 1."""
    result = launch("--print", "--metrics", "127.0.0.1:9000", cpu="Xeon")
    assert values(result, "-machine") == [
        "q35,confidential-guest-support=tee,memory-backend=ram,vmport=off,"
        "kernel-irqchip=split,hpet=off"
    ]
    assert values(result, "-device") == [
        "virtio-blk-pci,drive=disk,disable-legacy=on,iommu_platform=on",
        "virtio-net-pci,netdev=net,romfile=,disable-legacy=on,iommu_platform=on",
        "virtio-serial-pci,max_ports=2,disable-legacy=on,iommu_platform=on",
        "virtserialport,chardev=channel",
    ]
    assert [values(result, name) for name in ("-cpu", "-smp", "-m")] == [["host"], ["2"], ["4G"]]
    assert values(result, "-bios") == [str(site.image / "ovmf-tdx.fd")]
    assert json.loads(values(result, "-object")[1])["qom-type"] == "tdx-guest"
    assert caplog.text == ""


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        (("--vcpus", 3), "predicts no measurement for --vcpus 3"),
        (("--vcpus", 4), "does not list this image's measurement"),
        (("--qemu", "no-such-qemu"), "has no program no-such-qemu"),
    ],
)
def test_printing_shows_the_command_and_warns_of_the_rest(launch, caplog, options, warning):
    assert values(launch("--print", *options), "-accel") == ["kvm"]
    assert warning in caplog.text


def test_all_that_a_host_lacks_is_told_at_once(launch, tmp_path):
    old = tmp_path / "other"
    old.write_text("#!/bin/sh\necho QEMU emulator version 7.2.1\n")
    old.chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = launch("--qemu", old, "--listen", address, is_enabled=False, free_gib=1)
    assert result.exit_code == 1
    for lack in (
        "QEMU 7.2 cannot start a sev-snp VM",
        "KVM does not offer sev-snp",
        "no /dev/kvm",
        "no /dev/sev",
        "1.0 GiB free, of 4 needed",
        f"Cannot listen on {address}: Address already in use",
        "Install QEMU 9.1 or later",
    ):
        assert lack in result.stderr


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--emulate",), "Emulation takes a simulated licence"),
        (("--memory-gib", 1), "Give --memory-gib 2 or more"),
        (("--memory-gib", -1), "too little"),
        (("--vcpus", 0), "1 to 255 vCPUs"),
        (("--listen", "unix:a.sock"), "cannot forward"),
        (("--listen", "[::1]:8751"), "no IPv4 address"),
        (("--listen", "127.0.0.1:1,guestfwd=x"), "is not an address"),
        (("--advertise", "nowhere"), "is not an address"),
        (("--connection-file", "missing/enclave.json"), "no folder"),
        (("--exchange", "a", "--broker", "http://127.0.0.1:1"), "not both"),
    ],
)
def test_bad_options_start_nothing(launch, options, cause):
    result = launch(*options)
    assert result.exit_code == 1
    assert cause in result.stderr


def test_a_simulated_licence_is_not_tried_on_hardware(launch, site):
    assert "Add --emulate" in launch("--license", site.simulated).stderr


def test_another_vendors_image_and_a_damaged_one_are_refused(launch, tmp_path):
    other = made_up_image(tmp_path / "other", "ab" * 32)
    assert f"the image accepts only {'ab' * 32}" in launch(image=other).stderr
    (other / "cmdline").write_text("made-up cmdline\n")
    assert "cmdline has changed" in launch(image=other).stderr
    (other / "vmlinuz").unlink()
    assert "vmlinuz is missing" in launch(image=other).stderr
    assert "is not an image" in launch(image=tmp_path).stderr


def test_a_package_with_no_graph_needs_the_torch_image(site, source, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIOPEN_HOME", str(site.builder_home))
    plain = pack_for("torch", source, tmp_path / "plain")
    found = semiopen.probe_image(site.image, plain, emulate=True, qemu=site.qemu)
    assert [finding.hint for finding in found.findings] == [
        "Ask the vendor for an image built with --engine torch."
    ]
