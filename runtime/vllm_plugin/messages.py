"""What the scheduler and the workers add to vLLM's messages between them."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from vllm.v1.outputs import ModelRunnerOutput

# On a step: the cache salt of each request that is new in it. The steps with which vLLM warms up
# pose as real ones, but no scheduler makes them, so they lack this and spend no tokens.
SALTS = "semiopen_salts"

Failures = dict[str, str]
"""By request, why the enclave gave no output for it, as `replies.as_reason` words that."""


@dataclass
class SealedOutput(ModelRunnerOutput):
    """The output of a step whose input came from the enclave. The scheduler accepts no other."""

    failures: Failures = field(default_factory=dict)

    @classmethod
    def of(cls, output: Any, failures: Failures) -> Self:
        stock = {each.name: getattr(output, each.name) for each in fields(ModelRunnerOutput)}
        return cls(**stock, failures=failures)
