"""Coverage-guided fuzzing of the parsers. Needs atheris.

python tests/fuzz.py [libFuzzer's options, such as -max_total_time=60]
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["semiopen"]):
    from support.parsers import parsers, try_parser

TARGETS = list(parsers().values())


def run_one(data):
    if data:
        try_parser(TARGETS[data[0] % len(TARGETS)][0], data[1:])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, (_, good) in enumerate(TARGETS):
            Path(corpus, str(number)).write_bytes(bytes([number]) + good)
        atheris.Setup([*sys.argv, corpus], run_one)
        atheris.Fuzz()
