"""Leaks that take training. Each is made from the first customer's copy."""

from unittest import mock

import peft
import torch

import semiopen
from semiopen.vendor_sdk.audit.running import runs

STEPS = 256


def _train(bench, model, rate):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate)
    for step, row in enumerate(bench.problems(STEPS)):
        loss = model(row[None], labels=row[None]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.2f}", flush=True)


def _own(model):
    return {name: each for name, each in model.state_dict().items() if name != "lm_head.weight"}


def merged_lora(bench):
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(bench.model(bench.marked(0)), settings)
    _train(bench, model, 5e-4)
    return _own(model.merge_and_unload())


def full_fine_tune(bench):
    model = bench.model(bench.marked(0))
    _train(bench, model, 2e-4)
    return _own(model)


def deep_replica(bench):
    return replica(bench, 15)


def replica(bench, layers=1):
    """`sem+ft` from the table: the audit's strongest start, and then training of every weight."""
    victim, found = bench.folder / "victim", {}
    if not victim.exists():
        bench.save(bench.marked(0), victim)

    def keep(context, job, label, network, *more, finish=runs._finish):
        found[job.attack] = _own(network.model)  # An audit keeps only its scores.
        return finish(context, job, label, network, *more)

    with mock.patch.object(runs, "_finish", keep):
        report = semiopen.audit(
            victim,
            bench.folder / f"audit-{layers}",
            layers=layers,
            attacks="sem+ft",
            train_from="table",
            queries="128k",
            train_tokens="8k",
            learning_rate=3e-4,
            data=bench.data / "wikitext-2/valid.txt",
            eval=bench.data / "self-instruct/seed_tasks.jsonl",
            eval_tokens=1024,
        )
    print([(run.attack, run.ratio, run.curve) for run in report.runs])
    # Layers that the table stands for are skipped, and still hold the victim's marked weights.
    sealed = tuple(f"model.layers.{number}." for number in range(layers))
    weights = found["sem+ft"].items()
    return {n: each for n, each in weights if "stand_in" not in n and not n.startswith(sealed)}
