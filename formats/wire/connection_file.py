"""What a client needs to reach a running enclave, and what to expect of its grant."""

import ipaddress
import re
from typing import Annotated

from pydantic import ConfigDict, Field

from semiopen.formats.documents import Base64, Document, Label, RandomId
from semiopen.formats.errors import SemiOpenError
from semiopen.formats.files import StrPath, read_given
from semiopen.formats.licensing.key_release import TeeName

MIN_TOKEN_LENGTH, MAX_TOKEN_LENGTH = 32, 256
_MAX_FILE_BYTES = 64 << 10
_HOST_AND_PORT = re.compile(
    r"(?:\[([\w:.%]{2,60})\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):(\d{1,5})", re.ASCII
)


class ConnectionFile(Document):
    FORMAT = "semiopen.connection"
    model_config = ConfigDict(extra="ignore")

    addresses: Annotated[list[str], Field(min_length=1, max_length=64)]
    access_token: Annotated[
        str, Field(min_length=MIN_TOKEN_LENGTH, max_length=MAX_TOKEN_LENGTH, repr=False)
    ]
    root_key: Base64
    name: Label
    version: Label
    hub_revision: Label | None
    package_id: RandomId
    seal_id: RandomId
    license_id: RandomId | None
    tee: TeeName


def read_connection_file(path: StrPath) -> ConnectionFile:
    data = read_given(path, _MAX_FILE_BYTES, "The connection file")
    return ConnectionFile.parse(data, f"The connection file {path}", is_carried=True)


def parse_address(address: str) -> str | tuple[str, int]:
    """The path of `unix:PATH`, or the host and port of `HOST:PORT` or `[IPV6]:PORT`."""
    if address.startswith("unix:") and len(address) > 5 and address.isprintable():
        return address.removeprefix("unix:")
    found = _HOST_AND_PORT.fullmatch(address)
    if found is None or int(found[3]) > 65_535:
        raise SemiOpenError(
            f"{address[:100]!r} is not an address.", "Write HOST:PORT or unix:PATH."
        )
    return found[1] or found[2], int(found[3])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
