"""From what the vendor typed to a model, whether that is whole or an adapter."""

from contextlib import AbstractContextManager

from semiopen.formats.errors import SourceError
from semiopen.formats.files import StrPath
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.compat.peft import SETTINGS_FILE
from semiopen.vendor_sdk.sources.adapters.model import read_adapter
from semiopen.vendor_sdk.sources.checkpoint import SourceModel, locate, read_model


def find_source(
    source: StrPath, hub: Hub, trust_remote_code: bool = False, base: StrPath | None = None
) -> AbstractContextManager[SourceModel]:
    location = locate(source, hub)
    if SETTINGS_FILE in location.names:
        return read_adapter(location, hub, trust_remote_code, base)
    if base is not None:
        raise SourceError(
            f"{source} has no {SETTINGS_FILE}, so it is no adapter, and takes no base.",
            "To attack a whole model with its base, give that as --donor.",
        )
    return read_model(location, trust_remote_code)
