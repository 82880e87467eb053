"""Images that boot nothing, hosts that do not exist, and programs to give as --qemu."""

import hashlib
import sys

from semiopen.formats.image.description import BOOT_FILES, ImageDescription
from semiopen.runtime.launcher.host import Host
from semiopen.runtime.launcher.qemu import PROGRAM
from support.paths import TESTS

CPUS = {
    "Milan": ("AuthenticAMD", 25, 1),
    "Genoa": ("AuthenticAMD", 25, 17),
    "Turin": ("AuthenticAMD", 26, 2),
    "Xeon": ("GenuineIntel", 6, 143),
}


def made_up_measurement(*parts):
    return hashlib.sha384(repr(parts).encode()).hexdigest()


def made_up_image(folder, signer, engine="onnx"):
    folder.mkdir()
    for name in BOOT_FILES:
        (folder / name).write_text(f"made-up {name}")
    launches = [
        {"vcpus": n, "cpu": cpu, "guest_features": 1, "measurement": made_up_measurement(n, cpu)}
        for n in (2, 4)
        for cpu in ("EPYC-v4", "EPYC-Milan", "EPYC-Genoa")
    ]
    description = ImageDescription(
        semiopen_version="0",
        engine=engine,
        signer=signer,
        files={n: hashlib.sha256((folder / n).read_bytes()).hexdigest() for n in BOOT_FILES},
        unpacked_bytes=160 << 20,
        hashes_table={"address": 0x810C00, "table": b"table"},
        sev_snp=launches,
        tdx={name: made_up_measurement(name) for name in ("mrtd", "rtmr1", "rtmr2")},
    )
    (folder / "image.json").write_bytes(description.to_bytes(indent=1))
    return folder


def made_up_host(folder, cpu, is_enabled=True, free_gib=64):
    vendor, family, model = CPUS[cpu]
    files = {
        "proc/cpuinfo": f"vendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: {model}\n",
        "proc/meminfo": f"MemTotal: 1 kB\nMemAvailable:   {free_gib << 20} kB\n",
    }
    if is_enabled:
        switch = "kvm_intel/parameters/tdx" if cpu == "Xeon" else "kvm_amd/parameters/sev_snp"
        files |= {f"sys/module/{switch}": "Y\n", "dev/kvm": "", "dev/sev": ""}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return Host(folder)


def stand_in(folder, root, before=""):
    """A QEMU that runs the guest's service with the key `root`, after the code in `before`."""
    folder.mkdir()
    (folder / "root.pem").write_bytes(root.pem)
    return _program(
        folder / "qemu",
        f"sys.path.insert(0, {str(TESTS)!r})",
        "from support.stand_in_qemu import main",
        f"main({str(folder)!r}, {before!r})",
    )


def meddling(path, change):
    """The real QEMU, after the code in `change` has had its way with the list `words`."""
    return _program(
        path,
        "words = sys.argv[1:]",
        f"if len(words) > 2: exec({change!r})",
        f"os.execvp({PROGRAM!r}, [{PROGRAM!r}, *words])",
    )


def _program(path, *lines):
    path.write_text("\n".join([f"#!{sys.executable}", "import os, sys", *lines, ""]))
    path.chmod(0o755)
    return path
