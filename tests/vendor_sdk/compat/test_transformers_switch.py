import torch

from semiopen.vendor_sdk.compat.transformers import unrepeated_heads
from support.tiny import left_padded, make_model


def test_masked_attention_is_given_each_head_of_keys_once(monkeypatch):
    model, attend, heads = make_model(), torch.nn.functional.scaled_dot_product_attention, []

    def noting(query, key, *rest, **options):
        heads.append(key.shape[1])
        return attend(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    with unrepeated_heads():
        actual = model(**left_padded()).logits
    expected = model(**left_padded()).logits
    assert heads == [2] * 4 + [4] * 4
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
