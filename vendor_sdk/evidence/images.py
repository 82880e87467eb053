"""An image's measurements, as a licence lists them and as evidence is held to them."""

import re
import warnings
from collections.abc import Iterator, Sequence

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath
from semiopen.formats.image.description import DESCRIPTION_FILE, Image, open_image
from semiopen.formats.tee.hardware_policy import SEV_SNP, TDX
from semiopen.vendor_sdk.evidence.typed_values import plain_hex, quoted

_PROBE = (
    "Boot the image on a TDX host of your own with `semiopen enclave probe IMAGE`, and give the "
    "RTMR 0 that it prints as --rtmr0. Never take it from a customer."
)


def measure_image(path: StrPath) -> Image:
    """The image, described by the measurements of its files. Nobody signs those that it lists."""
    from semiopen.vendor_sdk.measuring.prediction import predict

    image = open_image(path)
    listed, found = image.description, predict(image.folder)
    if listed.tdx != found.tdx or any(each not in found.sev_snp for each in listed.sev_snp):
        warnings.warn(
            f"{image.folder / DESCRIPTION_FILE} lists measurements that the image's files do not "
            "give, so they are left out. Unless another release of semiopen built the image, "
            "someone has changed it.",
            SemiOpenWarning,
            stacklevel=2,
        )
    measured = listed.model_copy(update={"sev_snp": found.sev_snp, "tdx": found.tdx})
    return Image(image.folder, measured)


def mismatch(images: Sequence[Image], tee: str, measurement: str) -> str | None:
    """None if one of the images gives this measurement, whatever its RTMR 0. Otherwise, why not."""
    from semiopen.vendor_sdk.measuring.mismatch import explain_mismatch

    reasons = []
    for image in images:
        if (reason := explain_mismatch(image, tee, measurement)) is None:
            return None
        reasons.append(f"The measurement is not that of the image {image.folder}. {reason}")
    return " ".join(reasons) or None


def list_measurements(
    image: Image, tees: Sequence[str], rtmr0s: Sequence[str], old: Sequence[str]
) -> Iterator[str]:
    """With no `rtmr0s`, those of the `old` measurements serve, where the firmware is the same."""
    if SEV_SNP in tees:
        # Any host can name any processor model, so the policy's floors choose the real ones.
        yield from (each.measurement for each in image.description.sev_snp)
    if TDX in tees:
        tdx = image.description.tdx
        earlier = [each.split(":")[1] for each in old if each.startswith(f"{tdx.mrtd}:")]
        if not (values := [*map(_parse_rtmr0, rtmr0s)] or earlier):
            raise SemiOpenError(
                f"A licence for tdx needs RTMR 0, which the files of {image.folder} do not decide.",
                _PROBE,
            )
        yield from (f"{tdx.mrtd}:{rtmr0}:{tdx.rtmr1}:{tdx.rtmr2}" for rtmr0 in values)


def _parse_rtmr0(text: str) -> str:
    value = plain_hex(text)
    if not re.fullmatch("[0-9a-f]{96}", value) or not value.strip("0"):
        raise SemiOpenError(
            f"{quoted(text)} is not an RTMR 0, which has 96 hex digits and is not zero.", _PROBE
        )
    return value
