"""The image with the torch engine. It takes minutes, so it is tested only when asked for:

TEST_TORCH_IMAGE=1 .venv/bin/pytest tests/vendor_sdk/image/test_torch_image.py
"""

import contextlib
import json
import os

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import semiopen
from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.vendor_sdk.image.initrd.tree import Tree
from support.deployment import Deployment, free_port
from support.engines import opened, pack_for
from support.fixtures.images import build_with_kept_inputs
from support.image_inputs import unpack_with_cpio
from support.processes import wait_until
from support.quantised import CASES, save_quantised
from support.released_shapes import RELEASED
from support.tiny import FAMILIES, generated, left_padded, prompts, save_model

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not os.environ.get("TEST_TORCH_IMAGE"), reason="needs TEST_TORCH_IMAGE=1"),
]

# transformers imports a family's code only when it is used, so the build's own check misses it.
IMPORT_EVERY_FAMILY = """
import json
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as names
import transformers

failed = {}
for family, name in names.items():
    try:
        getattr(transformers, name).config_class
    except Exception as error:
        failed[family] = repr(error.__cause__ or error)
print(json.dumps([len(names), failed]))
"""
RUN_ENGINES = """
import json, sys, types
sys.path.insert(0, "opt/app")
import numpy as np
from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.enclave.engines.choice import open_engine

ids, cases = json.load(sys.stdin)
results = []
for depth, case in cases:
    unsealed = {
        name: types.SimpleNamespace(
            spec=types.SimpleNamespace(dtype=dtype, shape=tuple(shape)),
            data=memoryview(bytearray.fromhex(data)),
        )
        for name, (dtype, shape, data) in case.items()
    }
    engine = open_engine(unsealed, depth)
    output = engine.run(Tokens(np.array(ids), None, None), "float32", None, True)[0]
    results.append([repr(engine.batching("float32")), np.frombuffer(output, "f4").tolist()])
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def torch_image(image_home, tmp_path_factory):
    return build_with_kept_inputs(tmp_path_factory.mktemp("torch") / "image", "torch", image_home)


@pytest.fixture(scope="module")
def in_its_python(torch_image, tmp_path_factory):
    folder = tmp_path_factory.mktemp("initrd")
    tree = Tree(unpack_with_cpio(torch_image, folder / "root"))

    def run(script, given=None):
        (folder / "given").write_text(json.dumps(given))
        command = [tree.python, "-IB", "-c", script]
        environment = {"HF_HUB_OFFLINE": "1", "HOME": str(folder), "TMPDIR": str(folder)}
        with (
            (folder / "given").open() as stdin,
            tree.running(command, environment=environment, stdin=stdin) as process,
        ):
            output, errors = process.communicate()
        assert process.returncode == 0, errors.decode()
        return json.loads(output.splitlines()[-1])

    return run


def test_it_boots_and_gives_the_stock_logits(torch_image, image_home, tmp_path, monkeypatch):
    monkeypatch.setenv("SEMIOPEN_HOME", str(image_home))
    source = save_model(tmp_path / "no-graph", "qwen3")
    stock = AutoModelForCausalLM.from_pretrained(source)
    package = pack_for("torch", source, tmp_path / "package")
    with contextlib.closing(Deployment(tmp_path, package, image_home)) as deployment:
        license, file = deployment.issue()[1], tmp_path / "enclave.json"
        deployment.start_broker()
        vm = deployment.start(
            deployment.customer_home,
            *("enclave", "launch", torch_image, package, "--license", license, "--emulate"),
            *("--connection-file", file, "--listen", f"127.0.0.1:{free_port()}"),
        )
        wait_until(lambda: file.exists() or vm.process.poll() is not None, 1800)
        assert file.exists(), vm.log
        assert semiopen.enclave_status(file).engine == "torch"
        model = deployment.load(enclave=file)
        with torch.no_grad():
            found, expected = model(prompts()).logits, stock(prompts()).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert generated(model, left_padded()) == generated(stock, left_padded())
        assert vm.stop() == 0, vm.log


def test_every_causal_model_of_transformers_imports(in_its_python):
    families, failed = in_its_python(IMPORT_EVERY_FAMILY)
    assert families > 100
    assert failed == {}


def test_its_engine_computes_what_a_whole_installation_does(in_its_python, tmp_path):
    ids, cases, expected = prompts().numpy(), [], []
    for number, name in enumerate([*FAMILIES, *RELEASED, *CASES]):
        source = tmp_path / f"source-{number}"
        if name in CASES:
            save_quantised(source, *CASES[name])
        else:
            save_model(source, name.partition("/")[0], **RELEASED.get(name, {}))
        depth = {"granitemoehybrid": 4, "nemotron_h": 6}.get(name, 2)
        unsealed = opened(pack_for("torch", source, tmp_path / f"package-{number}", depth))
        tensors = {n: (t.spec.dtype, t.spec.shape, t.data.hex()) for n, t in unsealed.items()}
        cases.append((depth, tensors))
        engine = TorchEngine(unsealed, depth)
        output = engine.run(Tokens(ids, None, None), "float32", None, True)[0]
        expected.append((name, repr(engine.batching("float32")), np.frombuffer(output, "f4")))
    found = in_its_python(RUN_ENGINES, [ids.tolist(), cases])
    for (name, batching, output), (its_batching, its_output) in zip(expected, found, strict=True):
        assert its_batching == batching, name
        np.testing.assert_allclose(its_output, output, atol=1e-4 * abs(output).max(), err_msg=name)
