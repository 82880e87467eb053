"""Verifying a report or quote that lies in a file, alone or in a request."""

import dataclasses
import time

from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath
from semiopen.formats.home import home_folder
from semiopen.formats.licensing.license import read_license
from semiopen.formats.tee.hardware_policy import HardwarePolicy
from semiopen.vendor_sdk.evidence.appraisal import Appraisal
from semiopen.vendor_sdk.evidence.customer_files import read_evidence
from semiopen.vendor_sdk.evidence.images import measure_image, mismatch
from semiopen.vendor_sdk.evidence.kinds import KINDS, unknown_kind
from semiopen.vendor_sdk.evidence.policy import policy_failures
from semiopen.vendor_sdk.evidence.tee_kind import EvidenceFiles
from semiopen.vendor_sdk.evidence.verifier import EvidenceVerifier


def verify_evidence(
    file: StrPath,
    *,
    cert: StrPath | None = None,
    chain: StrPath | None = None,
    collateral: StrPath | None = None,
    crl: StrPath | None = None,
    at: int | None = None,
    download: bool = False,
    policy: HardwarePolicy | None = None,
    license: StrPath | None = None,
    image: StrPath | None = None,
) -> Appraisal:
    """Check that an AMD SEV-SNP report or an Intel TDX quote comes from genuine hardware.

    The function always checks the evidence's signatures, and that the VM allows neither debugging
    nor migration. It checks the chip and firmware only against a `policy` or a `license`, and the
    measurement against those and an `image`. With no policy or licence, a TDX quote must have
    Intel's status `UpToDate`.

    Args:
        file: This file holds the raw bytes of the report or quote, or is an enclave's request for
            the key. A request's evidence must bind its claims, and may bring its own certificates.
        cert: For a report, this file holds the certificate of the key that signed it (AMD's VCEK
            or VLEK), in PEM or DER.
        chain: For a report, this file holds AMD's certificates above that one: the ARK, and the
            ASK or ASVK.
        collateral: For a quote, this file holds Intel's certificates, revocation lists and
            firmware ratings, in dcap-qvl's JSON layout.
        crl: For a report, this file holds AMD's revocation list for the product.
        at: Certificates must be valid at this Unix time. The default is the present.
        download: If this is true, the function looks for what is missing in the `evidence` folder
            of semiopen's home, and then fetches it from AMD or Intel into that folder.
        policy: The evidence must also meet this hardware policy, such as the `terms.hardware` of a
            `LicenseState`.
        license: The evidence must also meet the TEE kinds and hardware policy of this licence
            file. Give either this or `policy`.
        image: The measurement must also be one that the image in this folder gives, with any
            RTMR 0. If it is not, the failure says which input most likely differs.

    Returns:
        The appraisal gives the evidence's facts. If a check failed, its `ok` is false and its
        `failures` say why.

    Raises:
        SemiOpenError: A file cannot be read, or is not of the kind that its argument takes.
    """
    if policy is not None and license is not None:
        raise SemiOpenError("Give a policy or a licence, not both.")
    now = int(time.time() if at is None else at)
    supplies = EvidenceVerifier(home_folder() / "evidence").supplies if download else None
    evidence, bound = read_evidence(file)
    images = [] if image is None else [measure_image(image)]
    if (kind := KINDS.get(evidence.tee)) is None:
        return Appraisal(evidence.tee, failures=[unknown_kind(evidence.tee)])
    files = EvidenceFiles(file, cert=cert, chain=chain, crl=crl, collateral=collateral)
    appraisal = kind.appraise_file(evidence, files, supplies, now)
    if license is not None:
        more = _license_failures(appraisal, license)
    elif policy is not None:
        more = _all_policy_failures(appraisal, policy)
    else:
        more = kind.baseline_failures(appraisal)
    if bound is not None and appraisal.report_data not in (None, bound.hex()):
        more.append("The evidence does not bind the request's claims.")
    if appraisal.measurement and (why := mismatch(images, kind.name, appraisal.measurement)):
        more.append(why)
    return dataclasses.replace(appraisal, failures=appraisal.failures + more)


def _license_failures(appraisal: Appraisal, path: StrPath) -> list[str]:
    terms = read_license(path).terms
    if terms.hardware is None or appraisal.tee not in terms.tees:
        return [f"The licence permits {', '.join(terms.tees)}, not {appraisal.tee}."]
    return _all_policy_failures(appraisal, terms.hardware)


def _all_policy_failures(appraisal: Appraisal, policy: HardwarePolicy) -> list[str]:
    failures = policy_failures(appraisal, policy)
    return failures.measurement + failures.chip + failures.tcb
