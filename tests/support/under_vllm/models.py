"""Tiny models that vLLM's CPU kernels take, with their prompts."""

import random

import pytest
import torch

import semiopen
from support.tiny import VOCABULARY, generated, save_model

WIDTH = 128
SEALED = 2
OPEN_LAYERS = [2, 3]


def save_wide_model(folder, family="llama", **settings):
    """The kernels take no head narrower than 32."""
    wide = {"hidden_size": WIDTH, "head_dim": 32, "max_position_embeddings": 2048}
    return save_model(folder / family, family, **wide | settings)


def source_and_package(folder, family="llama", **settings):
    source = save_wide_model(folder, family, **settings)
    return source, semiopen.pack(source, folder / f"{family}-package", layers=SEALED).output


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(3, VOCABULARY), k=length)


def greedy(model, ids, count):
    """What transformers generates, for tests in which a second vLLM would add only time."""
    return generated(model, torch.tensor([ids]), max_new_tokens=count)[0][len(ids) :]


def assert_same(ours, stock):
    assert [each["tokens"] for each in ours] == [each["tokens"] for each in stock]
    logprobs = [each["logprob"] for each in stock]
    assert [each["logprob"] for each in ours] == pytest.approx(logprobs, abs=0.01)
