"""Under torchrun: runs each command in FOLDER/commands.json, and records what this rank did."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from click.testing import CliRunner

from semiopen.cli import main
from semiopen.vendor_sdk.packing import selecting
from semiopen.vendor_sdk.solid.scoring import Scorer


def run(arguments):
    """A command's status and output, with what this process scored and chose for it."""
    scored, chosen = [], []
    wholly_random, select_depth = Scorer.wholly_random, selecting.select_depth

    def choosing(*given):
        result = select_depth(*given)
        chosen.append(result.model_dump(mode="json"))
        return result

    def scoring(self, block, tick):
        scored.extend(block.samples)
        return wholly_random(self, block, tick)

    with (
        mock.patch.object(Scorer, "wholly_random", scoring),
        mock.patch.object(selecting, "select_depth", choosing),
    ):
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return {
        "status": result.exit_code,
        "stdout": result.stdout,
        "stderr": result.stderr,
        "scored": scored,
        "chosen": chosen,
    }


def _refuse_pickle(*_):
    raise AssertionError("An object was pickled for another rank.")


if __name__ == "__main__":
    folder, rank, results = sys.argv[1], os.environ["RANK"], {}
    # Every collective on objects goes through this function.
    assert dist.distributed_c10d._object_to_tensor
    dist.distributed_c10d._object_to_tensor = _refuse_pickle
    for name, arguments in json.loads(Path(folder, "commands.json").read_text()).items():
        results[name] = run([argument.replace("{rank}", rank) for argument in arguments])
    Path(folder, f"rank-{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
