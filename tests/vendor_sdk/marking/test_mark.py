import json
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

import semiopen
from semiopen import SemiOpenError, SemiOpenModel, SemiOpenWarning
from semiopen.vendor_sdk.home.home import Home
from semiopen.vendor_sdk.keys.store_file import StoreFile
from semiopen.vendor_sdk.marking import marking
from support.killing import contents
from support.leaks import pruned
from support.processes import cli, cli_json
from support.quantised import CASES, save_quantised
from support.released_shapes import RELEASED
from support.tiny import save_model
from support.training import logits

pytestmark = pytest.mark.slow

OPEN = "model-00001-of-00001.safetensors"


def named(suspect, package):
    return [match.customer for match in semiopen.trace(suspect, package).matches]


def changed(package, copy):
    before, after = load_file(package / OPEN), load_file(copy / OPEN)
    return {name for name in before if not before[name].equal(after[name])}


@pytest.fixture
def own_package(source, tmp_path):
    return semiopen.pack(source, tmp_path / "package", layers=1).output


def test_a_copy_differs_faintly_in_the_open_matrices_and_has_its_own_seal(vendor):
    package, copy = vendor.package, vendor.copies["Ada"]
    before, after = contents(package), contents(copy)
    differing = {name for name in before | after if before.get(name) != after.get(name)}
    assert differing == {OPEN, "README.md", "model.sig", "sealed.safetensors", "semiopen.json"}
    plain, marked = load_file(package / OPEN), load_file(copy / OPEN)
    assert changed(package, copy) == {name for name in plain if "_proj" in name}
    for name in changed(package, copy):
        assert 0.007 < (marked[name].float() - plain[name]).norm() / plain[name].norm() < 0.011
    one, other = semiopen.inspect(package), semiopen.inspect(copy)
    assert (one.package_id == other.package_id, one.seal_id == other.seal_id) == (True, False)
    assert semiopen.verify(copy).ok
    assert b"This copy is marked" in after["README.md"]
    assert not any(b"Ada" in data for name, data in after.items() if "safetensors" not in name)


def test_an_adapter_travels_between_copies_and_a_fine_tune_keeps_its_mark(vendor, tmp_path):
    first, second = (SemiOpenModel.from_pretrained(vendor.copies[name]) for name in ("Ada", "Bo"))
    settings = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, r=2)
    adapted = get_peft_model(first, settings)
    adapted.save_pretrained(tmp_path / "adapter")
    plain = logits(second)
    moved = logits(PeftModel.from_pretrained(second, tmp_path / "adapter"))
    assert (moved - logits(adapted)).norm() < (moved - plain).norm() / 3
    adapted.merge_and_unload().save_pretrained(tmp_path / "tuned")
    semiopen.reseal(tmp_path / "tuned", vendor.copies["Bo"])
    assert named(tmp_path / "tuned", vendor.package) == ["Ada"]
    with pytest.raises(semiopen.SourceError, match="is an adapter"):
        semiopen.trace(tmp_path / "adapter", vendor.package)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("gpt2", torch.float32),
        ("gpt_neox", torch.float16),
        ("phi3", torch.bfloat16),
        ("mixtral", torch.bfloat16),
        ("gpt_oss", torch.bfloat16),
        ("qwen3_5_text", torch.bfloat16),
    ],
)
def test_each_layout_is_marked_and_traced(family, dtype, tmp_path):
    source = save_model(tmp_path / "source", family, dtype, **RELEASED.get(family, {}))
    package = semiopen.pack(source, tmp_path / "package", layers=1).output
    ada, _ = (semiopen.mark(package, customer=name) for name in ("Ada", "Bo"))
    assert ada.layers == [1, 2, 3]
    assert changed(package, ada.output).isdisjoint(ada.manifest.stem_tensors)
    found = semiopen.trace(ada.output, package)
    assert ([match.customer for match in found.matches], found.layers) == (["Ada"], [1, 2, 3])


def test_a_large_model_has_one_carrier_in_64_and_keeps_its_grid_and_zeros(
    vendor, new_home, tmp_path, monkeypatch
):
    monkeypatch.setattr(marking, "_PARAMETERS_PER_SPACING", 1000)
    source = shutil.copytree(vendor.source, tmp_path / "source")
    save_file(pruned(vendor.weights()), source / "model.safetensors")  # In fp32, from bf16.
    package = semiopen.pack(source, tmp_path / "package", layers=1).output
    copy = semiopen.mark(package, customer="Ada").output
    name = "model.layers.2.mlp.up_proj.weight"
    plain, marked = load_file(package / OPEN)[name], load_file(copy / OPEN)[name]
    assert (plain != marked).view(-1, 64).sum(1).max() == 1
    assert (marked.dtype, marked.equal(marked.bfloat16().float())) == (torch.float32, True)
    assert (marked == 0).equal(plain == 0)
    assert named(copy, package) == ["Ada"]


def test_quantised_matrices_are_left_alone_and_a_package_of_only_those_is_refused(tmp_path):
    def packed(case):
        source = save_quantised(tmp_path / case, *CASES[case])
        return semiopen.pack(source, tmp_path / f"{case} package", layers=1).output

    with pytest.raises(semiopen.UnsupportedModelError, match="Pack the unquantised"):
        semiopen.mark(packed("fp8 by tensor"), customer="Ada")
    assert semiopen.KeyStore().catalog().marks == {}
    package = packed("mxfp4")
    with pytest.warns(SemiOpenWarning, match="only the others"):
        copy = semiopen.mark(package, customer="Ada").output
    assert all("self_attn" in name for name in changed(package, copy))
    with pytest.warns(SemiOpenWarning, match="packed in a way"):
        assert named(copy, package) == ["Ada"]


@pytest.mark.filterwarnings("ignore:This package seals layer 1")
def test_a_customer_never_gets_a_second_pattern(own_package, source, tmp_path):
    first = semiopen.mark(own_package, customer="Café Ltd").output
    again = semiopen.mark(own_package, tmp_path / "again", customer=" cafe\u0301  LTD")
    rekeyed = semiopen.rekey(first).output
    assert again.customer == "Café Ltd"
    assert changed(first, again.output) == changed(first, rekeyed) == set()
    deeper = semiopen.pack(source, tmp_path / "deeper", layers=2).output
    assert changed(semiopen.mark(deeper, customer="Café Ltd").output, first) == set()
    for copy in (first, rekeyed):
        with pytest.raises(SemiOpenError, match="Café Ltd's marked copy, and mark needs"):
            semiopen.mark(copy, customer="Bo")
        with pytest.raises(SemiOpenError, match="marked copy, and trace needs"):
            semiopen.trace(first, copy)
    found = semiopen.trace(rekeyed, deeper)
    assert (found.matches[0].customer, found.customers, found.layers) == ("Café Ltd", 1, [2, 3])


@pytest.mark.filterwarnings("ignore::semiopen.SemiOpenWarning")
def test_versions_share_a_mark_just_where_they_share_a_matrix(vendor, new_home, tmp_path):
    kept, tuned = (f"model.layers.2.mlp.{name}_proj.weight" for name in ("up", "down"))
    moves = []
    for version, customer in enumerate(("Ada", "ADA"), 1):
        source = shutil.copytree(vendor.source, tmp_path / f"source {version}")
        weights = load_file(source / "model.safetensors")
        weights[tuned] *= version
        save_file(weights, source / "model.safetensors")
        package = semiopen.pack(source, tmp_path / f"v{version}", layers=1).output
        marked = load_file(semiopen.mark(package, customer=customer).output / OPEN)
        moves.append({name: (marked[name] - weights[name]).sign() for name in (kept, tuned)})
    assert moves[0][kept].equal(moves[1][kept])
    assert moves[0][kept].abs().float().mean() > 0.5
    assert abs((moves[0][tuned] * moves[1][tuned]).float().mean()) < 0.03


def test_tracing_weights_that_were_never_marked_warns(own_package):
    with pytest.warns(SemiOpenWarning, match="no marked copy"):
        assert semiopen.trace(own_package, own_package).customers == 0


def test_a_backup_can_trace_after_every_seal_is_retired_and_a_broker_cannot(
    own_package, tmp_path, monkeypatch
):
    copy = semiopen.mark(own_package, customer="Ada").output
    contents = Home().keyring.read()
    (record,) = contents.catalog.marks.values()
    semiopen.Licensing().export_keys(copy, tmp_path / "export")
    exported = (tmp_path / "export").read_text()
    assert semiopen.inspect(copy).seal_id in exported
    secret = contents.model_dump(mode="json")["secrets"][record.secret]
    assert not any(text in exported for text in ("Ada", record.secret, secret))
    for each in (own_package, copy):
        semiopen.Licensing().retire(each)
    semiopen.KeyStore().backup(tmp_path / "backup")
    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "restored"))
    with pytest.raises(semiopen.MissingKeyError, match="keys restore"):
        semiopen.trace(copy, own_package)
    semiopen.KeyStore().restore(tmp_path / "backup")
    assert named(copy, own_package) == ["Ada"]


@pytest.mark.parametrize("name", [OPEN, "model.safetensors.index.json"])
@pytest.mark.parametrize("place", [20, -20])
def test_a_changed_package_is_neither_marked_nor_used_to_trace(vendor, tmp_path, name, place):
    package = shutil.copytree(vendor.package, tmp_path / "package")
    data = bytearray((package / name).read_bytes())
    data[place] ^= 0x80
    (package / name).write_bytes(data)
    with pytest.raises(semiopen.IntegrityError, match=name):
        semiopen.mark(package, customer="Ada")
    with pytest.raises(semiopen.IntegrityError, match=name):
        semiopen.trace(vendor.copies["Ada"], package)
    assert list(tmp_path.iterdir()) == [package]


@pytest.mark.parametrize("name", ["", "  ", "two\nlines", "x" * 201])
def test_a_bad_name_is_refused(vendor, name):
    with pytest.raises(SemiOpenError, match="customer's name"):
        semiopen.mark(vendor.package, customer=name)


def test_a_seal_is_never_stored_without_its_mark(own_package, monkeypatch):
    write, unmarked = StoreFile.write, []

    def watched(self, contents, **options):
        catalog = contents.catalog
        unmarked.append(len({*catalog.seals, *catalog.unfinished} - catalog.marks.keys()))
        write(self, contents, **options)

    monkeypatch.setattr(StoreFile, "write", watched)
    semiopen.rekey(semiopen.mark(own_package, customer="Ada").output)
    assert (set(unmarked), len(semiopen.KeyStore().catalog().seals)) == ({1}, 3)


def test_the_commands(own_package):
    shown = cli_json("mark", own_package, "--customer", "../[b]Ada")
    copy = own_package.with_name("package-b-Ada")
    assert (shown["output"], shown["marked_layers"]) == (str(copy), [1, 2, 3])
    (copy / "README.md").write_text("# Edited\n")
    assert semiopen.sign(copy).changed == ["README.md"]
    (match,) = json.loads(cli("trace", copy, own_package, "--json").stdout)["matches"]
    assert (match["customer"], match["z"] > 100) == ("../[b]Ada", True)
    assert 0 < match["false_match_bound"] < 1e-9
    text = cli("trace", copy, own_package).stdout
    assert all(part in text for part in ("../[b]Ada", "1, 2, 3", "yes", "1 of 1"))


def test_a_licence_warns_of_each_copy_that_is_not_the_customers_own(own_package, tmp_path):
    licensing, files = semiopen.Licensing(), (tmp_path / str(n) for n in range(9))
    terms = {"expires": "9d", "tokens": 1000, "tee": "simulated", "disclose_weights": True}

    def said(work, *arguments, **options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            work(*arguments, next(files), **options)
        return " ".join(text for each in caught if "marked" in (text := str(each.message)))

    assert said(licensing.issue, own_package, customer="Ada", **terms) == ""
    ada, bo = (semiopen.mark(own_package, customer=name).output for name in ("Ada", "Bo"))
    assert said(licensing.issue, bo, customer="bo", **terms) == ""
    assert said(licensing.renew, "bo", add_seal=semiopen.rekey(bo).output) == ""
    assert "also has a licence for Bo's marked copy" in said(licensing.renew, "bo", add_seal=ada)
    assert "licence for the unmarked" in said(licensing.issue, ada, customer="Ada", **terms)
    assert "would name Ada" in said(licensing.issue, ada, customer="Cy", **terms)
    assert "gives Di the unmarked" in said(licensing.issue, own_package, customer="Di", **terms)


@pytest.mark.filterwarnings("ignore::semiopen.SemiOpenWarning", "ignore:Use 'content=")
def test_a_push_warns_of_each_other_copy_in_the_repo(
    vendor, hub, hub_client, tmp_path, monkeypatch
):
    def said(folder, repo, **options):
        result = semiopen.push(folder, repo, endpoint=hub.url, token=hub.token, **options)
        return " ".join(result.warnings)

    ada, bo = vendor.copies["Ada"], vendor.copies["Bo"]
    assert said(ada, "acme/ada") == ""
    assert said(semiopen.rekey(ada, tmp_path / "rekeyed").output, "acme/ada") == ""
    assert "also fetch Ada's marked copy" in said(bo, "acme/ada", revision="other")
    assert "Let none of them read" in said(vendor.package, "acme/plain")
    assert "also fetch the unmarked package" in said(bo, "acme/plain")
    hub.seed("acme/public")
    assert "Anyone can read" in said(bo, "acme/public", allow_public=True)
    (tmp_path / "key").write_text(semiopen.KeyStore().public_key())
    monkeypatch.setenv("SEMIOPEN_HOME", str(tmp_path / "no keys"))
    assert "differently marked" in said(ada, "acme/plain", vendor_key=tmp_path / "key")
