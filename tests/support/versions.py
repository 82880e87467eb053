"""For what the oldest transformers that we admit lacks, or gets wrong by itself."""

import transformers
from packaging.version import Version


def is_transformers_before(version):
    return Version(transformers.__version__) < Version(version)
