"""Whether an image can run the package that a licence is for."""

from collections.abc import Sequence

from semiopen.formats.errors import LicenseError, SignerError
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.image.description import Image
from semiopen.formats.package.signed import open_package
from semiopen.vendor_sdk.evidence.images import measure_image
from semiopen.vendor_sdk.keys.records import SealRecord
from semiopen.vendor_sdk.licensing.term_input import one_or_more


def images_for(
    seal: SealRecord, package: StrPath | None, folders: StrPath | Sequence[StrPath] | None
) -> list[Image]:
    """This catches mistakes. It cannot show that an image from someone else is honest.

    Only a package's folder says whether it has a graph. The key store does not record that.
    """
    images = [measure_image(folder) for folder in one_or_more(folders)]
    for image in images:
        if image.description.signer != seal.root:
            raise SignerError(
                f"The image {image.folder} accepts only the root key {image.description.signer}, "
                f"and {seal.name} {seal.version} is signed by {seal.root}.",
                "Build the image with the root key that signed the package.",
            )
        if image.description.engine == "onnx" and _lacks_graph(package):
            raise LicenseError(
                f"The image {image.folder} runs ONNX, and {seal.name} {seal.version} has no graph.",
                "Pack it with --onnx, or build an image with --engine torch.",
            )
    return images


def _lacks_graph(package: StrPath | None) -> bool:
    if package is None or not user_path(package).is_dir():
        return False
    return not open_package(user_path(package)).manifest.has_onnx
