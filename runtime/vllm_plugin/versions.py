"""The releases of vLLM that the tests run."""

import functools
import warnings

from semiopen.formats.environment import is_switched_on
from semiopen.formats.errors import SemiOpenError, SemiOpenWarning

TESTED = ("0.32", "0.35", "0.36")  # Each with its patch releases.


@functools.cache
def require_tested_vllm() -> None:
    from vllm import __version__ as version

    if ".".join(version.split(".")[:2]) in TESTED:
        return
    untested = f"semiopen is tested with vLLM {', '.join(TESTED)}, and this is vLLM {version}."
    if not is_switched_on("SEMIOPEN_ALLOW_UNTESTED_VLLM"):
        raise SemiOpenError(
            untested,
            f"Install 'vllm=={TESTED[-1]}.*', or upgrade semiopen. To try this one anyway, set "
            "SEMIOPEN_ALLOW_UNTESTED_VLLM=1.",
        )
    warnings.warn(f"{untested} Its answers may be wrong.", SemiOpenWarning, stacklevel=1)
