"""Which packages go into an image, and which of their files."""

import re
from typing import Literal

Engine = Literal["onnx", "torch"]

RELEASE = "bookworm"
PYTHON_VERSION = (3, 11)
# No stable release of Debian has a firmware that enforces SEV-SNP's hashes.
FIRMWARE_RELEASE = "forky"

# TDX measures the initrd only from Linux 6.9, so bookworm's default kernel will not do.
KERNEL = "linux-image-6.12-cloud-amd64"
# That package is empty. It depends on the newest of these.
KERNEL_BUILD = re.compile(r"linux-image-6\.12\.\d+\+deb12-cloud-amd64")
SNP_FIRMWARE, SNP_FIRMWARE_MEMBER = "ovmf-amdsev", "usr/share/ovmf/OVMF.amdsev.fd"
# Debian's firmware for TDX has Secure Boot on, and refuses this kernel. The generic one has TDX.
TDX_FIRMWARE, TDX_FIRMWARE_MEMBER = "ovmf-generic", "usr/share/ovmf/OVMF.fd"
FIRMWARE = (SNP_FIRMWARE, TDX_FIRMWARE)

INTERPRETER = "python3.11-minimal"
STANDARD_LIBRARY = ("libpython3.11-minimal", "libpython3.11-stdlib")
LIBC = "libc6"
LIBRARIES = {
    LIBC: ("libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1", "libutil.so.1"),
    "libbz2-1.0": ("libbz2.so.1.0",),
    "libexpat1": ("libexpat.so.1",),
    "libffi8": ("libffi.so.8",),
    "libgcc-s1": ("libgcc_s.so.1",),
    "liblzma5": ("liblzma.so.5",),
    "libssl3": ("libcrypto.so.3", "libssl.so.3"),
    "libstdc++6": ("libstdc++.so.6",),
    "zlib1g": ("libz.so.1",),
}
# These two compress the initrd, and stay out of it.
COMPRESSOR, COMPRESSOR_LIBRARY = "zstd", "liblz4-1"
BUILD_TOOLS = (COMPRESSOR, COMPRESSOR_LIBRARY)
SYSTEM = (INTERPRETER, *STANDARD_LIBRARY, *LIBRARIES, *BUILD_TOOLS)

# Places in the image.
INIT = "init"
PYTHON = "usr/bin/python3.11"
LOADER = "lib64/ld-linux-x86-64.so.2"
LIBRARY_FOLDER = "usr/lib/x86_64-linux-gnu"
STANDARD_FOLDER = "usr/lib/python3.11"
SITE_FOLDER = "usr/lib/python3/dist-packages"
PROGRAMS = frozenset({INIT, PYTHON, LOADER})

# What never runs in an enclave, by its path under STANDARD_FOLDER or SITE_FOLDER.
UNUSED_STANDARD = re.compile(
    r"""
    (curses|dbm|pydoc_data|sqlite3|test|venv|wsgiref|xmlrpc)/ | sitecustomize\.py
    | lib-dynload/_?(audioop|codecs_|crypt|ctypes_test|curses|dbm|nis|ossaudiodev|readline)
    | lib-dynload/_?(sqlite3|test|uuid|xx)
    """,
    re.VERBOSE,
)
UNUSED_IN_WHEELS = re.compile(
    r"""
    .*\.(a|c|cpp|cu|cuh|exe|h|hpp|pth|pxd|pyc|pyi|pyx)$
    | [^/]+\.data/
    | (mpmath|numpy|regex|sympy)/(.*/)?tests/
    | numpy/(_pyinstaller|f2py|random/_examples)/
    | onnxruntime/(datasets/|quantization/|tools/|transformers/|capi/libonnxruntime\.so)
    | torch/(bin|include|share|test)/
    | torch/lib/lib(aoti_custom_ops|backend_with_compiler|\w+_test)\.so
    """,
    re.VERBOSE,
)
# torch is not imported unless this program exists. Only its data loaders would run it.
EMPTY_FOR_TORCH = f"{SITE_FOLDER}/torch/bin/torch_shm_manager"
