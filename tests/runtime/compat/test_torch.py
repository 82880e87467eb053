"""Each private name still does what we use it for."""

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.fx.experimental.proxy_tensor import make_fx

from semiopen.runtime.compat import torch as compat


@pytest.mark.parametrize(
    ("run", "is_traced"),
    [
        (lambda module, x: module(x), False),
        (lambda module, x: make_fx(module)(x), True),
        (lambda module, x: torch.export.export(module, (x,)), True),
        (lambda module, x: torch.jit.trace(module, x, check_trace=False), True),
    ],
)
def test_tracing_is_noticed(run, is_traced):
    seen = set()

    class Watching(nn.Module):
        def forward(self, x):
            seen.add(compat.is_being_traced())
            return x + 1

    run(Watching(), torch.ones(1))
    assert seen == {is_traced}


def test_nested_values_are_taken_apart_and_rebuilt():
    leaves, structure = compat.tree_flatten(((1,), {"a": [2]}))
    assert leaves == compat.tree_leaves(((1,), {"a": [2]})) == [1, 2]
    assert compat.tree_unflatten([3, 4], structure) == ((3,), {"a": [4]})


def test_what_fsdp_wraps_and_flattens_is_recognised(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    module = nn.Linear(2, 2)
    assert not compat.is_flattened_by_fsdp(module.weight)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = FullyShardedDataParallel(
            module, device_id=torch.device("cpu"), use_orig_params=True
        )
    finally:
        distributed.destroy_process_group()
    assert compat.inside_fsdp(wrapped) is compat.inside_fsdp(module) is module
    assert compat.is_flattened_by_fsdp(module.weight)


def test_shapes_are_worked_out_with_no_memory_for_values():
    column = torch.ones(1 << 20, 1)
    with compat.shapes_only():
        assert (column @ column.T).shape == (1 << 20, 1 << 20)


def test_a_meta_tensor_knows_where_its_bytes_are_in_the_file(tmp_path):
    torch.save({"values": torch.tensor(list(b"weights"), dtype=torch.uint8)}, tmp_path / "saved")
    loaded = torch.load(tmp_path / "saved", map_location="meta", weights_only=True)
    start = compat.offset_in_checkpoint(loaded["values"])
    assert (tmp_path / "saved").read_bytes()[start:].startswith(b"weights")


def test_a_subclass_can_be_used_as_a_plain_tensor():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            raise NotImplementedError

    tensor = torch.ones(2).as_subclass(Refusing)
    with compat.as_plain_tensors():
        assert tensor.sum().item() == 2
    with pytest.raises(NotImplementedError):
        tensor.sum()
