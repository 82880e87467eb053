"""Telling a client why its request failed. vLLM itself would say only "Internal server error".

The reason travels from the scheduler as the request's `stop_reason`, which is plain text.
"""

import functools
import re
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from semiopen.formats import errors

_REASON = re.compile(r"semiopen (\w+Error): (.*)", re.DOTALL)
_OF_THE_REQUEST = (errors.SealedError, errors.WrongPackageError, errors.SourceError)


def as_reason(error: errors.SemiOpenError) -> str:
    kind = next(each for each in type(error).__mro__ if each.__module__ == errors.__name__)
    return f"semiopen {kind.__name__}: {error}"


def _error_in(output: Any) -> errors.SemiOpenError | None:
    reason = getattr(output, "stop_reason", None)
    # A user's stop string is a stop reason too.
    if isinstance(reason, str) and str(output.finish_reason) == "error":
        found = _REASON.fullmatch(reason)
        return getattr(errors, found[1])(found[2]) if found else None
    return None


@functools.cache
def explain_failures() -> None:
    """For this process's server, and its `LLM` objects."""
    from vllm import LLM
    from vllm.v1.engine.output_processor import OutputProcessor

    OutputProcessor.process_outputs = _failing_streams(OutputProcessor.process_outputs)
    LLM._run_engine = _raising_at_the_end(LLM._run_engine)


def _failing_streams(process: Callable[..., Any]) -> Callable[..., Any]:
    from vllm.exceptions import GracefulHTTPError

    @functools.wraps(process)
    def process_outputs(processor: Any, outputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        failed = [each for each in outputs if each.stop_reason and _error_in(each)]
        if not failed:
            return process(processor, outputs, *args, **kwargs)
        for output in failed:
            state, error = processor.request_states.get(output.request_id), _error_in(output)
            if state:
                state.streaming_input = False  # Or vLLM would wait for its next part for ever.
            if state and state.queue:
                is_bad = isinstance(error, _OF_THE_REQUEST)
                status = HTTPStatus.BAD_REQUEST if is_bad else HTTPStatus.SERVICE_UNAVAILABLE
                state.queue.put(GracefulHTTPError(str(error), status))
        # They come last, and the step's other arguments, such as its logprobs, do not cover them.
        result = process(processor, outputs[: -len(failed)], *args, **kwargs)
        result.request_outputs.extend(process(processor, failed).request_outputs)
        return result

    return process_outputs


def _raising_at_the_end(run: Callable[..., Any]) -> Callable[..., Any]:
    """Or a script that never looks at `finish_reason` would take a broken text for a whole one."""

    @functools.wraps(run)
    def run_engine(*args: Any, **kwargs: Any) -> Any:
        results = run(*args, **kwargs)
        for result in results:
            for output in result.outputs if isinstance(result.outputs, list) else ():
                if error := _error_in(output):
                    vars(error)["outputs"] = results
                    raise error
        return results

    return run_engine
