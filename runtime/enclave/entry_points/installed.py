"""`semiopen enclave serve` where all of semiopen is installed, and so perhaps a key store."""

from collections.abc import Sequence

from semiopen.formats.files import StrPath
from semiopen.formats.home import statements_folder
from semiopen.formats.vendor_key import read_public_key
from semiopen.runtime.enclave.lease.local_grants import LocalGrantSource
from semiopen.runtime.enclave.standalone import IMAGE_ROOT_KEY, ServeOptions, serve


def serve_enclave(
    package: StrPath,
    connection_file: StrPath = ServeOptions.connection_file,
    *,
    license: StrPath | None = None,
    listen: Sequence[str] = (),
    advertise: Sequence[str] = (),
    exchange: StrPath | None = None,
    broker: str | None = None,
    vendor_key: StrPath | None = None,
    metrics: str | None = None,
    cache_mib: int = ServeOptions.cache_mib,
    step_mib: int = ServeOptions.step_mib,
    max_clients: int = ServeOptions.max_clients,
    max_steps_per_second: int = ServeOptions.max_steps_per_second,
    access_token_file: StrPath | None = None,
) -> None:
    """Make this process the enclave of a package's folder, until interrupted or the lease ends.

    The process then holds the sealed weights, so run nothing else in it. Clients find it through
    the `connection_file` that it writes. Each keyword is the option of `semiopen enclave serve`
    that has the same name.
    """
    chosen = {name: value for name, value in locals().items() if name != "vendor_key"}
    serve(
        ServeOptions(**chosen),
        statements=statements_folder(),
        image_root=read_public_key(IMAGE_ROOT_KEY) if IMAGE_ROOT_KEY.exists() else None,
        pinned_root=None if vendor_key is None else read_public_key(vendor_key),
        own_keys=LocalGrantSource,
    )
