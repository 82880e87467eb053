"""`open_for_use`, which everything that loads or tests a package goes through."""

import subprocess
import sys

import pytest

import semiopen
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.opening import LoadOptions, Requirement, open_for_use


def test_a_package_is_opened_and_its_enclave_reached_without_torch(onnx_package):
    script = """
import sys
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.packages.opening import LoadOptions, open_for_use
package = open_for_use(sys.argv[1], LoadOptions.read(), Hub())
with package.connect() as client:
    assert (package.signer, package.file_faults()) == ("trusted", [])
client.close()
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-P", "-c", script, onnx_package], check=True)


def test_a_tolerated_failure_is_typed_and_still_keeps_the_package_from_running(
    site, package, tmp_path
):
    _, license = site.issue()  # For another vendor's package.
    options = LoadOptions.read(enclave=tmp_path / "absent.json", license=license)
    with pytest.raises(semiopen.SignerError):
        open_for_use(package, options, Hub(), tolerated=[Requirement.OWN_FILES])
    opened = open_for_use(package, options, Hub(), tolerated=list(Requirement))
    assert [(each.requirement, each.connection_file) for each in opened.failures] == [
        (Requirement.LICENSE, None),
        (Requirement.OWN_FILES, tmp_path / "absent.json"),
    ]
    with pytest.raises(semiopen.SignerError), opened.connect():
        pass
