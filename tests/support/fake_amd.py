"""A stand-in for AMD: a root of our own, and SEV-SNP reports signed under it.

The layouts are spelled out again here, so that they check the product's instead of sharing them.
"""

import datetime
import functools
import hashlib
import struct
import uuid
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils
from cryptography.hazmat.primitives.serialization import Encoding

from semiopen.formats.licensing.key_release import Evidence
from semiopen.vendor_sdk.evidence.snp import chain as _amd_chain

MEASUREMENT = "5e" * 48
CHIP_ID = "c1" * 64
TURIN_CHIP_ID = "c1" * 8 + "00" * 56
TCB = {"fmc": 1, "bootloader": 4, "tee": 1, "snp": 24, "microcode": 219}
POLICY = 0x30000
MIGRATION = 1 << 18
DEBUG = 1 << 19
NOT_BEFORE = 1_577_836_800  # 2020
NOT_AFTER = 4_102_444_800  # 2100
# By product, the arguments of `report` for a machine that the strict policy admits.
CURRENT = {
    product: {"tcb": tcb, "version": 5, "mitigations": 0b11, "platform_info": 0x24}
    for product, tcb in {
        "Milan": {"snp": 29, "microcode": 222},
        "Genoa": {"snp": 28, "microcode": 86},
        "Turin": {"snp": 5, "microcode": 81},
    }.items()
}

_CPUS = {"Milan": (0x19, 0x01, 1), "Genoa": (0x19, 0x11, 1), "Turin": (0x1A, 0x02, 1)}
_LEVEL_OIDS = {"bootloader": 1, "tee": 2, "snp": 3, "microcode": 8, "fmc": 9}
_GUIDS = {
    "vcek": "63da758d-e664-4564-adc5-f4b93be8accd",
    "vlek": "a8074bc2-a25a-483e-aae6-39c045a0b8a1",
    "ask": "4ab7b379-bbac-4fe4-a02f-05aef327c782",
    "ark": "c0b406a4-a803-4952-9743-3fb6014cd0ae",
}
_PSS = padding.PSS(padding.MGF1(hashes.SHA384()), 48)


class FakeAmd:
    """`tcb` arguments give only the parts that differ from TCB."""

    def __init__(self, product="Milan", *, ask_not_after=NOT_AFTER):
        self.product = product
        self._ark_key, self._ask_key = (rsa.generate_private_key(65537, 2048) for _ in range(2))
        ark = f"ARK-{product}"
        self.ark = _issue(ark, self._ark_key, ark, self._ark_key)
        self.ask = _issue(f"SEV-{product}", self._ask_key, ark, self._ark_key, ask_not_after)

    @property
    def chip_id(self):
        return TURIN_CHIP_ID if self.product == "Turin" else CHIP_ID

    @property
    def chain_pem(self):
        return self.ask.public_bytes(Encoding.PEM) + self.ark.public_bytes(Encoding.PEM)

    def trust(self, monkeypatch=None):
        """Pin this root: until the test ends or, with no monkeypatch, until the process does."""
        fingerprint = self.ark.fingerprint(hashes.SHA256()).hex()
        if monkeypatch is None:
            _amd_chain._PINNED_ROOTS[fingerprint] = self.product
        else:
            monkeypatch.setitem(_amd_chain._PINNED_ROOTS, fingerprint, self.product)
        return self

    def save(self, folder):
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "chain.pem").write_bytes(self.chain_pem)
        for name, key in (("ark.key", self._ark_key), ("ask.key", self._ask_key)):
            (folder / name).write_bytes(
                key.private_bytes(
                    Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
                )
            )
        return folder

    @classmethod
    def load(cls, folder):
        folder, amd = Path(folder), cls.__new__(cls)
        amd.ask, amd.ark = x509.load_pem_x509_certificates((folder / "chain.pem").read_bytes())
        amd.product = amd.ark.subject.rfc4514_string().removeprefix("CN=ARK-")
        amd._ark_key, amd._ask_key = (
            serialization.load_pem_private_key((folder / name).read_bytes(), None)
            for name in ("ark.key", "ask.key")
        )
        return amd

    def vcek(self, *, chip_id=None, tcb=None, not_after=NOT_AFTER, name="SEV-VCEK"):
        """In DER. Like AMD's, its key depends on the chip and the TCB."""
        chip_id = chip_id or self.chip_id
        extensions = {"4": bytes.fromhex(chip_id)[: 8 if self.product == "Turin" else 64]}
        for part, level in (TCB | (tcb or {})).items():
            content = level.to_bytes(1 if level < 128 else 2, "big")
            if part != "fmc" or self.product == "Turin":
                extensions[f"3.{_LEVEL_OIDS[part]}"] = bytes([2, len(content)]) + content
        key, issuer = self._chip_key(chip_id, tcb), f"SEV-{self.product}"
        certificate = _issue(name, key, issuer, self._ask_key, not_after, extensions)
        return certificate.public_bytes(Encoding.DER)

    def report(
        self,
        report_data=bytes(64),
        *,
        measurement=MEASUREMENT,
        policy=POLICY,
        chip_id=None,
        tcb=None,
        launch_tcb=None,
        vmpl=0,
        version=3,
        cpu=None,
        platform_info=0,
        mitigations=0,
        launch_mitigations=None,
        patches=None,
    ):
        """`patches` maps offsets to bytes that go in last before signing."""
        chip_id = chip_id or self.chip_id
        at_launch = mitigations if launch_mitigations is None else launch_mitigations
        fields = {
            0x000: struct.pack("<IIQ", version, 0, policy),
            0x030: struct.pack("<II", vmpl, 1),
            0x040: struct.pack("<Q", platform_info),
            0x050: report_data,
            0x090: bytes.fromhex(measurement),
            0x180: self._pack(tcb),
            0x188: bytes(cpu or _CPUS[self.product]) if version >= 3 else b"",
            0x1A0: bytes.fromhex(chip_id),
            0x1F0: self._pack(tcb if launch_tcb is None else launch_tcb),
            0x1F8: struct.pack("<QQ", at_launch, mitigations),
        }
        body = bytearray(0x2A0)
        for offset, value in (fields | (patches or {})).items():
            body[offset : offset + len(value)] = value
        signature = self._chip_key(chip_id, tcb).sign(bytes(body), ec.ECDSA(hashes.SHA384()))
        body += b"".join(n.to_bytes(72, "little") for n in utils.decode_dss_signature(signature))
        return bytes(body).ljust(1184, b"\0")

    def table(self, **vcek_options):
        """The auxblob of a host that supplies the whole chain."""
        return certificate_table(
            vcek=self.vcek(**vcek_options),
            ask=self.ask.public_bytes(Encoding.DER),
            ark=self.ark.public_bytes(Encoding.DER),
        )

    def evidence(self, report_data=bytes(64), *, with_table=True, **fields):
        """Takes the arguments of `report`."""
        table = self.table(chip_id=fields.get("chip_id"), tcb=fields.get("tcb"))
        return Evidence(
            tee="sev-snp",
            report=self.report(report_data, **fields),
            certificates=table if with_table else b"",
        )

    def crl(self, *, revoke_ask=False, next_update=NOT_AFTER):
        builder = x509.CertificateRevocationListBuilder(
            self.ark.subject, _moment(NOT_BEFORE), _moment(next_update)
        )
        serial = self.ask.serial_number if revoke_ask else 7
        entry = x509.RevokedCertificateBuilder(serial, _moment(NOT_BEFORE)).build()
        crl = builder.add_revoked_certificate(entry).sign(
            self._ark_key, hashes.SHA384(), rsa_padding=_PSS
        )
        return crl.public_bytes(Encoding.DER)

    def _pack(self, tcb):
        levels = TCB | (tcb or {})
        fmc, bootloader, tee, snp, microcode = (levels[part] for part in TCB)
        if self.product == "Turin":
            return bytes([fmc, bootloader, tee, snp, 0, 0, 0, microcode])
        return bytes([bootloader, tee, 0, 0, 0, 0, snp, microcode])

    def _chip_key(self, chip_id, tcb):
        seed = self.ark.fingerprint(hashes.SHA256()) + bytes.fromhex(chip_id) + self._pack(tcb)
        return _derive_key(seed)


def certificate_table(**entries):
    """From blobs named vcek, vlek, ask and ark."""
    header, offset = b"", 24 * (len(entries) + 1)
    for kind, blob in entries.items():
        header += uuid.UUID(_GUIDS[kind]).bytes + struct.pack("<II", offset, len(blob))
        offset += len(blob)
    return header + bytes(24) + b"".join(entries.values())


@functools.cache
def _derive_key(seed):
    return ec.derive_private_key(int.from_bytes(hashlib.sha256(seed).digest()), ec.SECP384R1())


def _moment(unix_time):
    return datetime.datetime.fromtimestamp(unix_time, datetime.UTC)


def _issue(name, key, issuer, issuer_key, not_after=NOT_AFTER, extensions=None):
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string(f"CN={issuer}"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=_moment(NOT_BEFORE),
        not_valid_after=_moment(not_after),
    )
    for suffix, value in (extensions or {}).items():
        oid = x509.ObjectIdentifier(f"1.3.6.1.4.1.3704.1.{suffix}")
        builder = builder.add_extension(x509.UnrecognizedExtension(oid, value), critical=False)
    return builder.sign(issuer_key, hashes.SHA384(), rsa_padding=_PSS)
