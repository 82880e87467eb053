import pytest

from semiopen.formats.package.tensor_files import TensorSource
from semiopen.formats.wire.frames import Tokens
from semiopen.runtime.enclave.engines.torch_engine import TorchEngine
from semiopen.vendor_sdk.sealing.streamed_engine import StreamedEngine
from support.engines import opened, pack_for
from support.tiny import prompts, save_model


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_it_answers_as_the_enclave_does_and_keeps_no_layer(tmp_path, family):
    unsealed = opened(pack_for("torch", save_model(tmp_path / "source", family), tmp_path / "out"))
    entries = [TensorSource.from_bytes(each.spec, bytes(each.data)) for each in unsealed.values()]
    streamed, tokens = StreamedEngine(entries, 2), Tokens(prompts(2).numpy(), None, None)
    expected, _ = TorchEngine(unsealed, 2).run(tokens, "float32", None, False)
    assert streamed.run(tokens, "float32", None, False)[0] == expected
    assert all(each.is_meta for each in streamed._skeleton("float32").stack.layers.parameters())
