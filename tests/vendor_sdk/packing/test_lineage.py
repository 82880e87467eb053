"""A later version must not give away what an earlier one sealed."""

import warnings

import pytest

import semiopen
from support.processes import cli
from support.tiny import save_model


@pytest.fixture
def pack(new_home, tmp_path):
    def run(source, version, **options):
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = semiopen.pack(source, tmp_path / version, version=version, **options)
        return result, [str(each.message) for each in caught if "layer" in str(each.message)]

    return run


def test_fewer_layers_are_refused_unless_told(pack, source, later_source, tmp_path):
    pack(source, "v1", layers=3)
    command = ("pack", later_source, "--layers", 1, "-o", tmp_path / "v2")
    refusal = cli(*command, check=False).stderr
    assert (
        "tiny-llama v1 seals 3 layers, so sealing only 1 would ship layers 1 to 2 open" in refusal
    )
    with pytest.raises(semiopen.SemiOpenError, match=r"seals 3 layers.* another --name"):
        pack(later_source, "v2", layers=2, name="Tiny-Llama")
    assert not (tmp_path / "v2").exists()
    cli(*command, "--allow-fewer-layers")
    assert semiopen.inspect(tmp_path / "v2").sealed_layers == 1
    assert pack(later_source, "other", layers=1, name="unrelated")[1] == []


def test_solids_choice_is_raised_to_the_earlier_depth(pack, source, later_source):
    pack(source, "v1", layers=2)
    result, (said, *_) = pack(later_source, "v2", epsilon=0.5)
    assert (result.manifest.selection.layers, result.layers) == (1, 2)
    assert "SOLID chose depth 1, but tiny-llama v1 seals 2" in said
    assert "deeper than SOLID's" in cli("inspect", result.output).stdout


def test_a_model_too_small_for_the_earlier_depth_is_refused_before_solid(pack, source, tmp_path):
    pack(source, "v1", layers=3)
    with pytest.raises(semiopen.SemiOpenError, match="seals 3 layers"):
        pack(save_model(tmp_path / "tiny-llama", num_hidden_layers=2), "v2")


def test_layers_that_shipped_open_are_named(pack, source, later_source):
    pack(source, "v1", layers=1)
    (said,) = pack(later_source, "v2", layers=2)[1]
    assert (
        "seals layer 1, of which an earlier version has already shipped open in tiny-llama v1"
        in said
    )
    (said,) = pack(source, "renamed", layers=3, name="renamed")[1]
    assert "layers 1 to 2, whose very weights have already shipped open in tiny-llama v1" in said


def test_the_same_weights_are_known_under_another_name(pack, source):
    pack(source, "v1", layers=3)
    (said,) = pack(source, "lite", layers=2, name="lite")[1]
    assert "leaves open layer 2, whose very weights tiny-llama v1 seals" in said
