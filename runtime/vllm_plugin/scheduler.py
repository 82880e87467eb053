"""What vLLM's scheduler does besides: it ends each request that a package cannot answer."""

from collections.abc import Iterable
from typing import Any, cast

from vllm.logger import init_logger
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
from vllm.v1.request import RequestStatus

from semiopen.formats.errors import SealedError, SemiOpenError
from semiopen.runtime.vllm_plugin.adapters import Adapters
from semiopen.runtime.vllm_plugin.messages import SALTS, Failures, SealedOutput
from semiopen.runtime.vllm_plugin.replies import as_reason
from semiopen.runtime.vllm_plugin.served import Served
from semiopen.runtime.vllm_plugin.stored import StoredModel

_log = init_logger("vllm.semiopen")


class SealedScheduler:
    """Every front end's requests come through here, so this is where they are checked."""

    vllm_config: Any
    requests: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._adapters = Adapters(StoredModel(Served.by(self.vllm_config).reopen()))
        self._untold: list[tuple[Any, str]] = []  # Requests that were ended, and why.

    @property
    def _stock(self) -> Any:
        return cast(Any, super())

    def add_request(self, request: Any) -> None:
        self._stock.add_request(request)
        try:
            if request.prompt_embeds is not None or request.mm_features:
                raise SealedError(
                    "Prompt embeddings cannot be used: the enclave takes only token ids.",
                    "Send the prompt as text or as token ids.",
                )
            if request.resumable:  # It holds its blocks while it waits, so none could be discarded.
                raise SealedError(
                    "Streamed input cannot be used with a package.", "Send the whole prompt."
                )
            if request.lora_request:
                self._adapters.check(request.lora_request)
        except SemiOpenError as error:
            self._end({request.request_id: as_reason(error)})

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        step = self._stock.schedule(*args, **kwargs)
        new = (each.req_id for each in step.scheduled_new_reqs)
        setattr(step, SALTS, {each: self.requests[each].cache_salt for each in new})
        return step

    def update_from_output(self, step: Any, output: Any) -> dict[int, Any]:
        if step.total_num_scheduled_tokens:
            if not isinstance(output, SealedOutput):
                raise RuntimeError("vLLM ran the open layers without the sealed ones.")
            if output.failures:
                self._end(output.failures)
                self._discard_all_that_was_computed()
                for reason in set(output.failures.values()):
                    _log.error("Requests have failed. %s", reason)
        by_client: dict[int, Any] = self._stock.update_from_output(step, output)
        for request, reason in self._take_untold():
            by_client.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(
                EngineCoreOutput(
                    request.request_id, [], finish_reason=FinishReason.ERROR, stop_reason=reason
                )
            )
        return by_client

    def _end(self, failures: Failures) -> None:
        ended = self._stock.finish_requests(failures, RequestStatus.FINISHED_ERROR)
        self._untold += [(request, failures[request.request_id]) for request in ended]

    def _take_untold(self) -> Iterable[tuple[Any, str]]:
        untold, self._untold = self._untold, []
        return untold

    def _discard_all_that_was_computed(self) -> None:
        """The open layers have run on zeros for the failed requests, and cached the result.

        Any other request may have read that, in this step or in one that is under way. So those
        steps' tokens are dropped, and the requests start again from the tokens that they had.
        """
        self._stock.reset_prefix_cache(reset_running_requests=True)
        for request in self.requests.values():  # That leaves out those which were preempted.
            if request.num_stale_output_tokens:
                request.drop_stale_output = True
