"""An image's bill of materials, in CycloneDX. It has no date or serial number, so it reproduces."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from semiopen.formats.image.description import INITRD_FILE
from semiopen.vendor_sdk.image import recipe
from semiopen.vendor_sdk.image.inputs.gathering import Inputs
from semiopen.vendor_sdk.image.inputs.lock import Lock
from semiopen.vendor_sdk.image.inputs.packages import Deb

SBOM_FILE = "sbom.cdx.json"

_EDITED = "The build cuts out the ways in which a host could run code that is not measured."
_KINDS = {recipe.KERNEL: "operating-system", **dict.fromkeys(recipe.FIRMWARE, "firmware")}


def sbom(inputs: Inputs, lock: Lock, boot_files: Mapping[str, str]) -> bytes:
    components = [_debian(role, deb, lock) for role, deb in inputs.debs.items()]
    for wheel in inputs.wheels.values():
        purl = f"pkg:pypi/{wheel.name}@{quote(wheel.version)}"
        digest = lock.packages[wheel.file_name]
        components.append(_component("library", wheel.name, wheel.version, purl, digest))
    version = lock.semiopen_version
    purl = f"pkg:generic/semiopen@{quote(version)}"
    components.append(_component("application", "semiopen", version, purl, lock.code_sha256))
    facts = {"engine": lock.engine, "signer": lock.signer}
    facts |= {f"sha256:{name}": digest for name, digest in boot_files.items()}
    image = {
        "type": "operating-system",
        "name": "semiopen-enclave-image",
        "version": f"{version}+{boot_files[INITRD_FILE][:12]}",
        "properties": [{"name": f"semiopen:{key}", "value": value} for key, value in facts.items()],
    }
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": image},
        "components": components,
    }
    return json.dumps(document, indent=2).encode() + b"\n"


def _debian(role: str, deb: Deb, lock: Lock) -> dict[str, Any]:
    release = recipe.FIRMWARE_RELEASE if role in recipe.FIRMWARE else recipe.RELEASE
    purl = f"pkg:deb/debian/{quote(deb.name)}@{quote(deb.version, safe=':')}"
    purl += f"?arch={deb.architecture}&distro={release}&upstream={quote(deb.source)}"
    digest = lock.packages[deb.file_name]
    component = _component(_KINDS.get(role, "library"), deb.name, deb.version, purl, digest)
    if role in recipe.FIRMWARE:
        component["pedigree"] = {"notes": _EDITED}
    return component | {"scope": "excluded" if role in recipe.BUILD_TOOLS else "required"}


def _component(kind: str, name: str, version: str, purl: str, digest: str) -> dict[str, Any]:
    return {
        "type": kind,
        "bom-ref": purl,
        "name": name,
        "version": version,
        "purl": purl,
        "hashes": [{"alg": "SHA-256", "content": digest}],
    }
