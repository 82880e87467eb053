import json

import pytest

from semiopen.vendor_sdk.evidence import EvidenceVerifier
from support.fake_amd import FakeAmd


class Sample:
    """Real evidence, with the values that its publisher's own tools give."""

    def __init__(self, root, name):
        self.expected = expected = json.loads((root / "expected.json").read_text())[name]
        self.at = expected["valid_at"]
        if name.startswith("snp/"):
            self.file = root / name / "report.bin"
            self.inputs = {
                "cert": root / name / f"{expected['signer']}.der",
                "chain": root / "snp/roots" / f"{expected['product'].lower()}.pem",
            }
        else:
            self.file = root / name / "quote.bin"
            self.inputs = {"collateral": root / name / "collateral.json"}
        self.data = self.file.read_bytes()
        self.options = self.inputs | {"at": self.at}

    def drop_into(self, folder):
        for kind, path in self.inputs.items():
            fmspc = self.expected.get("fmspc")
            place = folder / (f"intel/{fmspc}.json" if fmspc else f"amd/{kind}{path.suffix}")
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(path.read_bytes())


@pytest.fixture(scope="session")
def sample(shared):
    return lambda name: Sample(shared / "evidence", name)


@pytest.fixture(scope="session")
def untrusted_amd():
    return FakeAmd()


@pytest.fixture
def amd(untrusted_amd, monkeypatch):
    return untrusted_amd.trust(monkeypatch)


@pytest.fixture
def verifier(tmp_path):
    (tmp_path / "amd").mkdir()
    return EvidenceVerifier(tmp_path, download=False)
