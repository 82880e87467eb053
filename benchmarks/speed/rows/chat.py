"""What a licence is charged for a chat whose client sends the whole history with each turn."""

from collections.abc import Iterator

import semiopen
from benchmarks.speed import models, vllm_servers
from benchmarks.speed.enclaves import serving
from benchmarks.speed.harness import Bench, Series, Trial, peak_bytes
from benchmarks.speed.table import Result

_TURNS = (
    "I am planning three days in Lisbon. What should I see first?",
    "How do I get there from the airport?",
    "Suggest something to eat nearby.",
    "What if it rains on the second day?",
    "Is a day trip to Sintra worth the time?",
    "Sum up the plan in two sentences.",
)


def measure(bench: Bench) -> Iterator[Result]:
    package, file = models.package(bench, 1, f"{models.MODEL}-Instruct"), bench.folder / "chat.json"
    settings, messages, sent = {"SEMIOPEN_ENCLAVE": file}, [], 0
    with (
        serving(package, file),
        vllm_servers.starting(bench, package, settings, enforce_eager=True) as server,
    ):
        for turn in _TURNS:
            messages.append({"role": "user", "content": turn})
            reply = server.ready().client.chat.completions.create(
                model="model", messages=messages, temperature=0, max_tokens=4 if bench.quick else 64
            )
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            sent += reply.usage.total_tokens
        peak = peak_bytes(server.process.pid)
        charged = Series("charged", [Trial(semiopen.enclave_status(file).tokens_used, None, peak)])
    distinct = Series("its distinct tokens", [Trial(reply.usage.total_tokens, None, peak)])
    note = f"its requests and replies came to {sent:,} tokens in all."
    yield Result(
        "A six-turn chat through vLLM", charged, distinct, "tokens", "the tokens", 1.05, note
    )
