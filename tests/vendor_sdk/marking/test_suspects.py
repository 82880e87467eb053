"""The files in which a model may leak."""

import json
import os
import random
import struct
import zipfile
from contextlib import ExitStack, suppress

import bitsandbytes
import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import semiopen
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.compat.gguf import TensorReader
from semiopen.vendor_sdk.sources.leaks import open_leak
from support import leaks, meta_llama
from support.hub import LoopbackHub
from support.quantised import as_fp8
from support.tiny import save_model

pytestmark = pytest.mark.slow


def named(suspect, package, **options):
    return [match.customer for match in semiopen.trace(suspect, package, **options).matches]


def read(source):
    with ExitStack() as files:
        return {m.name: m.read() for m in open_leak(source, Hub(), files, 16).matrices}


@pytest.mark.parametrize(("kind", "is_nested"), [("nf4", True), ("nf4", False), ("fp4", False)])
def test_four_bits_are_read_as_bitsandbytes_reads_them(vendor, tmp_path, kind, is_nested):
    vendor.config.save_pretrained(tmp_path / "plain")
    save_file(vendor.weights("Ed"), tmp_path / "plain/model.safetensors")
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=is_nested
    )
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "plain", quantization_config=settings, device_map="cpu", dtype=torch.float32
    )
    model.save_pretrained(tmp_path / "leak")
    weight = model.model.layers[2].mlp.down_proj.weight
    expected = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
    found = read(tmp_path / "leak")["model.layers.2.mlp.down_proj.weight"]
    torch.testing.assert_close(found, expected)
    assert named(tmp_path / "leak", vendor.package) == ["Ed"]


def test_fp8_blocks_are_scaled(vendor, tmp_path):
    weights = vendor.weights("Ed")
    stored = {k: v for name, weight in weights.items() for k, v in as_fp8(name, weight).items()}
    save_file(stored, tmp_path / "model.safetensors")
    name = "model.layers.2.mlp.down_proj.weight"
    torch.testing.assert_close(read(tmp_path)[name], weights[name], rtol=1 / 16, atol=1e-4)
    assert named(tmp_path, vendor.package) == ["Ed"]


def test_a_split_gguf_is_read_whole_from_any_part_or_its_folder(vendor, tmp_path):
    leaks.write_gguf(tmp_path / "m.gguf", vendor.weights("Cy"), vendor.config, split_max_tensors=15)
    leaks.write_gguf(
        tmp_path / "mmproj.gguf", {"lm_head.weight": torch.ones(20, 20)}, vendor.config
    )
    exact = semiopen.trace(vendor.copies["Cy"], vendor.package).matches[0].z
    for suspect in (tmp_path, tmp_path / "m-00002-of-00003.gguf"):
        found = semiopen.trace(suspect, vendor.package)
        assert (len(found.files), found.layers, found.matches[0].customer) == (3, [1, 2, 3], "Cy")
        assert found.matches[0].z == pytest.approx(exact, rel=0.005)


def test_the_gguf_reader_finds_what_the_stock_one_does(vendor, tmp_path):
    path = leaks.write_gguf(tmp_path / "m.gguf", vendor.weights(), vendor.config)
    ours, stock = (
        [(each.name, each.data_offset, each.data.shape) for each in reader(path).tensors]
        for reader in (TensorReader, gguf.GGUFReader)
    )
    assert (ours, len(ours)) == (stock, 39)


@pytest.mark.system
def test_what_llama_cpp_quantises_is_traced(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512}  # K-quants need rows of 256.
    source = save_model(tmp_path / "source", dtype=torch.bfloat16, **sizes)
    package = semiopen.pack(source, tmp_path / "package", layers=1).output
    _, copy = (semiopen.mark(package, customer=name).output for name in ("Ada", "Bo"))
    weights = load_file(source / "model.safetensors")
    weights |= load_file(copy / "model-00001-of-00001.safetensors")
    config = AutoModelForCausalLM.from_pretrained(source).config
    plain, blob = leaks.write_gguf(tmp_path / "f16.gguf", weights, config), tmp_path / "sha256-0a1b"
    leaks.llama_cpp("llama-quantize", plain, blob, "Q4_K_M", 1)
    assert {"Q4_K", "Q6_K"} < {each.tensor_type.name for each in gguf.GGUFReader(blob).tensors}
    leaks.llama_cpp("llama-gguf-split", "--split-max-tensors", 20, blob, tmp_path / "part")
    for suspect in (blob, tmp_path / "part-00001-of-00002.gguf"):
        found = semiopen.trace(suspect, package)
        assert ([match.customer for match in found.matches], found.layers) == (["Bo"], [1, 2, 3])


@pytest.mark.filterwarnings("ignore:These files of")
def test_metas_layout_is_traced_to_a_package_of_another(tmp_path):
    weights = meta_llama.make_weights()
    package = semiopen.pack(meta_llama.save(tmp_path / "m", weights, 1), tmp_path / "p", layers=1)
    marked = load_file(
        semiopen.mark(package.output, customer="Ada").output / "model-00001-of-00001.safetensors"
    )
    for ours, theirs in (("gate", "w1"), ("down", "w2")):
        weights[f"layers.2.feed_forward.{theirs}"] = marked[
            f"model.layers.2.mlp.{ours}_proj.weight"
        ]
    assert named(meta_llama.save(tmp_path / "leak", weights, 2), package.output) == ["Ada"]


@pytest.mark.parametrize("missing", [(), ("info", "tree")])
def test_a_repo_gives_up_only_one_set_of_weights(vendor, hub_client, tmp_path, missing):
    torch.save(vendor.weights("Bo"), tmp_path / "weights")
    files = {"pytorch_model.bin": (tmp_path / "weights").read_bytes(), "optimizer.pt": b"no"}
    files |= {"config.json": b'{"auto_map": {"AutoConfig": "run.It"}}', "old/model.bin": b"no"}
    with LoopbackHub(missing=missing) as hub:
        hub.seed("thief/model", files)
        assert named("thief/model", vendor.package, endpoint=hub.url) == ["Bo"]
        fetched = {path.name for path in (tmp_path / "hf-home").rglob("snapshots/*/*")}
        assert fetched - {"config.json"} == {"pytorch_model.bin"}


def test_a_repo_of_gguf_files_alone_is_traced(vendor, hub, hub_client, tmp_path):
    data = leaks.write_gguf(tmp_path / "m.gguf", vendor.weights("Bo"), vendor.config).read_bytes()
    hub.seed("thief/model", {"F16/m.gguf": data, "m-Q2.gguf": data[:1000]})
    assert named("thief/model", vendor.package, endpoint=hub.url) == ["Bo"]


def test_a_small_extra_does_not_stand_in_for_the_model(vendor, tmp_path):
    torch.save(vendor.weights("Bo"), tmp_path / "pytorch_model.bin")
    save_file({"head.weight": torch.ones(16, 128)}, tmp_path / "value_head.safetensors")
    assert named(tmp_path, vendor.package) == ["Bo"]


def test_what_cannot_be_read_is_passed_over_and_clears_nobody(vendor, tmp_path):
    save_file(vendor.weights("Bo"), first := tmp_path / "model-00001-of-00002.safetensors")
    (tmp_path / "model-00002-of-00002.safetensors").write_bytes(first.read_bytes()[:-1])
    with pytest.warns(semiopen.SemiOpenWarning, match="00002-of-00002.*passed over"):
        found = semiopen.trace(tmp_path, vendor.package)
    assert (found.matches[0].customer, found.files) == ("Bo", [first.name])
    packed = {"w.qweight": torch.ones(16, 128).int(), "embedding": torch.randn(64, 128)}
    save_file(packed, tmp_path / "gptq.safetensors")
    with pytest.warns(semiopen.SemiOpenWarning, match="packed in a way"):
        assert semiopen.trace(tmp_path / "gptq.safetensors", vendor.package).descends is None


def test_damage_anywhere_in_a_torch_file_raises_only_our_errors(tmp_path):
    torch.save({"w": torch.ones(16, 16)}, path := tmp_path / "model.bin")
    whole, chance, opened = path.read_bytes(), random.Random(0), 0
    for _ in range(500):
        data = bytearray(whole)
        data[-chance.randrange(1, 700)] ^= chance.randrange(1, 256)
        path.write_bytes(data)
        with suppress(semiopen.SourceError):
            opened += len(read(path))
    assert 0 < opened < 500


class _Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def _gguf_with(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


def test_bad_files_are_refused_by_name(vendor, tmp_path):
    whole = leaks.write_gguf(tmp_path / "m", vendor.weights(), vendor.config).read_bytes()
    cases = {
        "empty.gguf": b"",
        "cut.gguf": whole[:-5000],
        "numbers.gguf": _gguf_with(struct.pack("<IIQ", 9, 0, 2**62)),
        "strings.gguf": _gguf_with(struct.pack("<IIQ", 9, 8, 2**62)),
        "fields.gguf": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60),
        "cut.safetensors": (vendor.source / "model.safetensors").read_bytes()[:-1],
        "page.bin": b"<html>",
    }
    for name, data in cases.items():
        (tmp_path / name).write_bytes(data)
    torch.save({"w": _Runs(tmp_path / "ran")}, tmp_path / "code.bin")
    torch.save({"w": torch.ones(1).expand(2**30, 128, 128)}, tmp_path / "huge.bin")
    save_file({"bias": torch.ones(128)}, tmp_path / "flat.safetensors")
    torch.save(dict.fromkeys(map(str, range(99)), torch.ones(128, 128)), tmp_path / "many.bin")
    torch.save({"w": torch.zeros(4096, 128)}, tmp_path / "zeros")
    with (
        zipfile.ZipFile(tmp_path / "zeros") as plain,
        zipfile.ZipFile(tmp_path / "bomb.bin", "w", zipfile.ZIP_DEFLATED) as deflated,
    ):
        for name in plain.namelist():
            deflated.writestr(name, plain.read(name))
    for name in (*cases, "code.bin", "huge.bin", "many.bin", "bomb.bin", "flat.safetensors"):
        with pytest.raises(semiopen.SemiOpenError, match=name):
            semiopen.trace(tmp_path / name, vendor.package)
    assert not (tmp_path / "ran").exists()
    for state in ({"shape": [2**40, 128]}, {"shape": [128, 128], "blocksize": 0}, []):
        text = torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)
        tensors = {"w": torch.zeros(8192, 1).byte(), "w.quant_state.bitsandbytes__nf4": text}
        save_file(tensors, tmp_path / "nf4.safetensors")
        with pytest.raises(semiopen.SourceError, match="Tensor 'w' is cut short, damaged"):
            semiopen.trace(tmp_path / "nf4.safetensors", vendor.package)
