"""What a worker of vLLM does besides, to serve a package."""

import contextlib
from typing import Any, cast

from vllm import envs
from vllm.distributed import get_pp_group, get_tp_group

from semiopen.formats.errors import SealedError
from semiopen.formats.package.file_faults import refuse_faults
from semiopen.formats.wire.frames import Dtype
from semiopen.runtime.architecture.slots import bottom_slots
from semiopen.runtime.client.calls import EnclaveClient
from semiopen.runtime.client.sequences import Sequences
from semiopen.runtime.vllm_plugin.feeding import Feeder
from semiopen.runtime.vllm_plugin.loading import loading_open_layers
from semiopen.runtime.vllm_plugin.served import Served
from semiopen.runtime.vllm_plugin.steps import Steps
from semiopen.runtime.vllm_plugin.stored import StoredModel
from semiopen.runtime.vllm_plugin.versions import require_tested_vllm


class SealedWorker:
    """The first worker of the first stage is the enclave's only client."""

    vllm_config: Any
    model_runner: Any
    local_rank: int
    _enclave: EnclaveClient | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        require_tested_vllm()
        package, stock = Served.by(self.vllm_config).reopen(), cast(Any, super())
        stored = StoredModel(package)
        with contextlib.ExitStack() as loading:
            if get_pp_group().is_first_rank and get_tp_group().is_first_rank:
                self._enclave = loading.enter_context(package.connect())
            elif self.local_rank == 0:  # Each machine has its own copy of the files.
                refuse_faults(package.signed.folder, package.file_faults())
            inlets = loading.enter_context(loading_open_layers(self.vllm_config, stored))
            stock.load_model(*args, **kwargs)
        buffer, feeder = inlets[0].buffer if get_pp_group().is_first_rank else None, None
        if self._enclave and buffer is not None:
            sealed = bottom_slots(stored.config, stored.manifest.sealed_layers)
            sequences = Sequences(
                self._enclave,
                cast(Dtype, str(buffer.dtype).removeprefix("torch.")),
                buffer.shape[1],
                can_crop=all(slot.is_croppable for slot in sealed),
                # vLLM gives up on a slower worker, and its clients would never learn why.
                step_seconds=envs.VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS * 2 // 3,
            )
            feeder = Feeder(sequences, buffer)
        Steps(self.model_runner, buffer, feeder)

    def reload_weights(
        self, weights_iterator: Any = None, weights_path: str | None = None, **options: Any
    ) -> None:
        """vLLM does this on waking from its deepest sleep."""
        if weights_iterator is not None or weights_path is not None:
            raise SealedError("A package runs only with its own weights.")
        package = Served.by(self.vllm_config).reopen()
        refuse_faults(package.signed.folder, package.file_faults())
        cast(Any, super()).reload_weights(**options)

    def shutdown(self) -> None:
        if self._enclave:  # First, since a child enclave must hand its lease back.
            self._enclave.close()
        cast(Any, super()).shutdown()
