import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import semiopen
from support.tiny import save_model


class Vendor:
    """A home of its own, with a model that is wide enough for a mark to outlive quantising."""

    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        sizes = {"hidden_size": 128, "intermediate_size": 320, "num_hidden_layers": 4}
        self.source = save_model(folder / "source", dtype=torch.bfloat16, **sizes)
        self.config = AutoConfig.from_pretrained(self.source)
        self.package = semiopen.pack(self.source, folder / "package", layers=1).output
        self.copies = {
            name: semiopen.mark(self.package, customer=name).output
            for name in ("Ada", "Bo", "Cy", "Di", "Ed")
        }

    def weights(self, customer=None):
        weights = load_file(self.source / "model.safetensors")
        if customer:
            weights |= load_file(self.copies[customer] / "model-00001-of-00001.safetensors")
        return {name: weight.float() for name, weight in weights.items()}


@pytest.fixture(scope="session")
def _vendor(tmp_path_factory, clean_environment):
    folder = tmp_path_factory.mktemp("marking")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEMIOPEN_HOME", str(folder / "home"))
        return Vendor(folder)


@pytest.fixture
def vendor(_vendor, own_home, monkeypatch):
    monkeypatch.setenv("SEMIOPEN_HOME", str(_vendor.home))
    torch.manual_seed(0)
    return _vendor


@pytest.fixture
def traced(vendor, tmp_path):
    def traced(weights, **options):
        path = tmp_path / "leak.safetensors"
        save_file({name: each.bfloat16().contiguous() for name, each in weights.items()}, path)
        return semiopen.trace(path, vendor.package, **options)

    return traced
