"""Write one sample of all that this release stores, for later releases to open.

    PYTHONPATH=tests python tests/vectors/make_release.py tests/vectors/release-X.Y

Run it once, for a release that changes a format. Its keys protect only a tiny random model.
"""

import contextlib
import dataclasses
import json
import lzma
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

import semiopen
from semiopen.runtime.hub.options import HubOptions
from semiopen.vendor_sdk.audit.settings import AuditOptions
from support import surface
from support.deployment import SIMULATED, Server
from support.hub import LoopbackHub
from support.processes import wait_until
from support.tiny import make_tokenizer, prompts, save_model
from support.victim import sentences, teach

KEPT = (
    *("package", "tuned", "adapter", "outputs", "home/keys", "home/roots", "home/derived-v1"),
    *("home/ledger.sqlite3", "passphrase.txt", "keys.backup", "export.json", "vendor.pem"),
    *("license.json", "hardware-license.json", "enclave.json", "request.json", "answer.json"),
    *("statement.json", "audit/audit.json", "enclave.tar.xz", "expected.json"),
    *("dynamic-cache.pt", "static-cache.pt", "surface.json"),
)
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}


def last_logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=prompts(), use_cache=False).logits[0, -1, :16].tolist()


def tune(model):
    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight.mul_(1.5)
    return model


def adapt(model):
    config = LoraConfig(r=2, target_modules=["up_proj"], layers_to_transform=[1])
    adapted = get_peft_model(model, config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.copy_(torch.linspace(-0.3, 0.4, parameter.numel()).view_as(parameter))
    return adapted


def write_models():
    """Returns the stock model's logits, which owe nothing to semiopen."""
    save_model("sample", tie_word_embeddings=True, **SIZES)
    teach(AutoModelForCausalLM.from_pretrained("sample"), 60, 1e-2, 0).save_pretrained("sample")
    make_tokenizer().save_pretrained("sample")
    semiopen.pack("sample", "first", layers=1, version="v1", onnx=True)
    semiopen.rekey("first", "package")
    semiopen.Licensing().retire("first")

    load, stock = semiopen.SemiOpenModel.from_pretrained, AutoModelForCausalLM.from_pretrained
    tune(load("package")).save_pretrained("tuned")
    adapt(load("package")).save_pretrained("adapter")
    Path("adapter/README.md").unlink()
    cached = load("package", output_cache="1MB", output_cache_dir="outputs")
    last_logits(cached)
    return {
        "package": last_logits(stock("sample")),
        "tuned": last_logits(tune(stock("sample"))),
        "adapter": last_logits(adapt(stock("sample"))),
    }


@torch.no_grad()
def write_caches():
    """Each holds all but the last of the tokens for which `last_logits` is known."""
    model, ids = semiopen.SemiOpenModel.from_pretrained("package"), prompts()
    dynamic = DynamicCache(config=model.config)
    model(torch.cat([prompts(seed=2), ids])[:, :8], cache=dynamic)
    dynamic.batch_select_indices(torch.tensor([1]))
    dynamic.crop(-2)
    model(ids[:, 6:9], attention_mask=torch.ones(1, 9), cache=dynamic)
    torch.save(dynamic, "dynamic-cache.pt")
    torch.save(model(ids[:, :9], cache=StaticCache(model.config, 12)).cache, "static-cache.pt")


def write_surface():
    """With the keywords that pass through `**options`, which no signature shows."""
    hub = dict.fromkeys(HubOptions.__annotations__)
    keywords = {"hub": hub, "audit": dataclasses.asdict(AuditOptions())}
    Path("surface.json").write_text(json.dumps(surface.describe() | {"keywords": keywords}) + "\n")


def write_history():
    Path("text.txt").write_text("\n".join(sentences(300, seed=1)))
    small = {"data": "text.txt", "queries": "2k", "length": 32, "eval_tokens": 512}
    semiopen.audit("sample", "audit", layers=1, attacks=["sem"], **small)
    with LoopbackHub() as hub:
        semiopen.push("package", "acme/sample", tag="v1", endpoint=hub.url, token=hub.token)


def write_licenses():
    """One that has served 10 tokens across an air gap, and one for hardware that is revoked."""
    licensing, terms = semiopen.Licensing(), {"expires": "2999-01-01", "tokens": 1000}
    licensing.issue("package", "license.json", customer="Acme", nonces=3, **terms | SIMULATED)
    hardware = licensing.issue(
        "package",
        "hardware-license.json",
        customer="Bolt",
        broker="https://broker.example.com",
        tee="sev-snp",
        measurements=["ab" * 48],
        tcb_floors=["Milan:snp=24,microcode=219"],
        **terms,
    )
    licensing.revoke(hardware.terms.license_id)

    serve = ("enclave", "serve", "package", "--license", "license.json", "--exchange", "exchange")
    enclave = Server(Path.cwd(), "customer", (*serve, "--listen", "127.0.0.1:0"))
    with contextlib.ExitStack() as stack:
        stack.callback(enclave.kill)
        wait_until(Path("exchange/request.json").exists)
        licensing.grant(shutil.copy("exchange/request.json", "."), "answer.json")
        shutil.copy("answer.json", "exchange")
        enclave.ready()
        shutil.copy("enclave.json", "kept.json")
        last_logits(semiopen.SemiOpenModel.from_pretrained("package", enclave="enclave.json"))
        enclave.stop()
    shutil.copy("kept.json", "enclave.json")
    (statement,) = Path("exchange").glob("statement-*.json")
    licensing.settle(shutil.copy(statement, "statement.json"))


def write_keys():
    store = semiopen.KeyStore()
    store.rotate()
    Path("vendor.pem").write_text(store.public_key())
    Path("passphrase.txt").write_text("not a secret\n")
    store.backup("keys.backup", backup_passphrase_file="passphrase.txt")
    semiopen.bundle_enclave("enclave.tar")
    Path("enclave.tar.xz").write_bytes(lzma.compress(Path("enclave.tar").read_bytes()))
    # From a copy, since an export closes its licences in the ledger that it leaves.
    exporter = semiopen.Licensing(shutil.copytree("home", "exporter"))
    exporter.export_keys("package", "export.json")


def main():
    output = Path(sys.argv[1]).absolute()
    output.mkdir()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.environ["SEMIOPEN_HOME"] = str(Path("home").absolute())
        Path("expected.json").write_text(json.dumps(write_models(), indent=1))
        write_caches()
        write_surface()
        write_history()
        write_licenses()
        write_keys()
        for name in KEPT:
            (output / name).parent.mkdir(exist_ok=True)
            copy = shutil.copytree if Path(name).is_dir() else shutil.copy
            copy(name, output / name)
    (output / "home/keys/lock").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
