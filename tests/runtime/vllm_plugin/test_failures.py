"""When the enclave cannot answer, no token and no cached block comes of the step."""

import pytest

import semiopen
from support.processes import wait_until
from support.under_vllm.forks import Raised
from support.under_vllm.models import greedy, prompt
from support.under_vllm.releases import AS_ON_A_GPU, NEWEST, QUICK

pytestmark = pytest.mark.system

TOO_LONG = prompt(1100)  # For a cache of 1 MiB, at 1 KiB a token.
ROOM = {"max_model_len": 2048, "max_num_batched_tokens": 2048, "enable_prefix_caching": True}
IN_PROCESSES = {"distributed_executor_backend": "mp"}


@pytest.mark.parametrize(
    ("release", "settings", "options"),
    [
        pytest.param(QUICK, {}, {}, id="V1"),
        pytest.param(NEWEST, {AS_ON_A_GPU: 1}, {}, id="asynchronous"),
        pytest.param(NEWEST, {}, {"tensor_parallel_size": 2, **IN_PROCESSES}, id="tensor"),
        pytest.param(
            NEWEST,
            {"VLLM_PP_LAYER_PARTITION": "3,1"},
            {"pipeline_parallel_size": 2, **IN_PROCESSES},
            id="pipeline",
        ),
    ],
)
def test_a_sequence_that_the_enclave_refuses_spoils_no_other(
    vllm, wide_site, wide_stock, release, settings, options
):
    wide_site.start_broker()
    enclave = wide_site.start_enclave(wide_site.issue()[1], "--cache-mib", 1).ready()
    settings = settings | {"SEMIOPEN_ENCLAVE": enclave.file}
    with vllm(release).engine(wide_site.package, settings, **ROOM | options) as engine:
        ordinary = [prompt(length) for length in (1, 40, 7)]
        found = [each["tokens"] for each in engine.generate(ordinary, 5)]
        assert found == [greedy(wide_stock, each, 5) for each in ordinary]

        # vLLM gives the second the blocks that the first is to fill in the same step.
        with pytest.raises(Raised, match=r"EnclaveError: .*--cache-mib") as raised:
            engine.generate([TOO_LONG, TOO_LONG[:70]], 4)
        refused, beside = raised.value.outputs
        assert (refused["tokens"], refused["finish"]) == ([], "error")
        assert beside["tokens"] == greedy(wide_stock, TOO_LONG[:70], 4)

        (later,) = engine.generate([TOO_LONG[:300]], 4)
        assert later["tokens"] == greedy(wide_stock, TOO_LONG[:300], 4)


def test_a_spent_licence_is_named_and_a_top_up_brings_it_back(vllm, wide_site, wide_stock):
    wide_site.start_broker()
    license_id, license = wide_site.issue(tokens=50, lease_tokens=50)
    settings = {"SEMIOPEN_LICENSE": license, "SEMIOPEN_HOME": wide_site.customer_home}
    expected = greedy(wide_stock, prompt(40), 30)
    with vllm(QUICK).engine(wide_site.package, settings) as engine:
        with pytest.raises(Raised, match=r"LicenseError: .*tokens") as raised:
            engine.generate([prompt(40)], 30)
        assert raised.value.outputs[0]["tokens"] == expected[:11]

        wide_site.builder.renew(license_id, add_tokens=1000)
        wide_site.transfer()

        def answer():
            try:
                return engine.generate([prompt(40)], 30)[0]["tokens"]
            except Raised:
                return None

        assert wait_until(answer, 120) == expected
    assert wide_site.state(license_id).spent == 69  # The rest of the lease has come back.


@pytest.mark.parametrize("release", [QUICK, NEWEST])
def test_starting_spends_no_token_and_a_held_prefix_is_not_charged_again(vllm, wide_site, release):
    wide_site.start_broker()
    enclave = wide_site.start_enclave(wide_site.issue()[1]).ready()
    warming = {"kernel_config": {"enable_jit_warmup": True}, "kv_cache_memory_bytes": None}
    options = {"enable_prefix_caching": False, "max_num_seqs": 2, "num_gpu_blocks_override": 32}

    def used():
        return semiopen.enclave_status(enclave.file).tokens_used

    settings = {"SEMIOPEN_ENCLAVE": enclave.file}
    with vllm(release).engine(wide_site.package, settings, **warming | options) as engine:
        assert used() == 0
        engine.generate([prompt(20)], 1, n=2, temperature=1)
        assert used() == 20
        engine.generate([prompt(20) + prompt(3)], 1)
        assert used() == 23
        engine.generate([prompt(20)], 1, salt="another tenant")
        assert used() == 43
