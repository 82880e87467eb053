"""Which families of transformers can be sealed. docs/results/families.md gives the method."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

sys.path.append(str(ROOT / "tests"))  # The shapes of released checkpoints are the tests' own.
