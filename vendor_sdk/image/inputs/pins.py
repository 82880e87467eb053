"""The wheels that this release of semiopen admits into an image."""

import re
from dataclasses import dataclass
from pathlib import Path

from packaging import tags
from packaging.utils import parse_wheel_filename

from semiopen.vendor_sdk.bundle.contents import REQUIREMENTS
from semiopen.vendor_sdk.image.inputs.packages import Wheel
from semiopen.vendor_sdk.image.recipe import PYTHON_VERSION, Engine

TORCH = "torch"
TORCH_HINT = (
    "torch's CPU build is not on PyPI. Let pip see PyTorch's own index, with "
    "PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu, or take the wheel from there."
)
# Newest first. The image's glibc could run later ones, but the pins are of these.
PLATFORMS = (*(f"manylinux_2_{minor}_x86_64" for minor in range(28, 4, -1)), "manylinux2014_x86_64")

_TORCH_REQUIREMENTS = Path(__file__).with_name("torch-requirements.txt")


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    digests: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name}=={self.version}"


def pins_for(engine: Engine) -> dict[str, Pin]:
    pins = _read(REQUIREMENTS)
    if engine == "torch":
        del pins["onnxruntime"]
        pins |= _read(_TORCH_REQUIREMENTS)
    return pins


def runs_in_image(wheel: Wheel) -> bool:
    interpreter = "cp{}{}".format(*PYTHON_VERSION)
    supported = {
        *tags.cpython_tags(PYTHON_VERSION, [interpreter], PLATFORMS),
        *tags.compatible_tags(PYTHON_VERSION, interpreter, PLATFORMS),
    }
    return not supported.isdisjoint(parse_wheel_filename(wheel.file_name)[3])


def _read(path: Path) -> dict[str, Pin]:
    lines = re.findall(r"^([\w-]+)==(\S+)(.*)", path.read_text().replace("\\\n", ""), re.MULTILINE)
    return {
        name: Pin(name, version, tuple(re.findall(r"sha256:(\w+)", rest)))
        for name, version, rest in lines
    }
