"""A bundle's entry point: `enclave serve` with a fixed root key, and with no key store to ask."""

import argparse
import sys
from dataclasses import fields, replace
from pathlib import Path

from semiopen.formats.errors import SemiOpenError, SourceError
from semiopen.formats.files import read_given, user_path
from semiopen.formats.licensing.license import read_license
from semiopen.formats.signing import PublicKey
from semiopen.runtime.enclave.standalone import ServeOptions, serve
from semiopen.runtime.process.console import one_line, until_stopped

_MAX_KEY_BYTES = 64 << 10


def main(root_key: Path) -> None:
    options = ServeOptions(**vars(_parser().parse_args()))
    try:
        with until_stopped():
            root = PublicKey.load(
                read_given(root_key, _MAX_KEY_BYTES, "The root key"), str(root_key)
            )
            # An image has no home, and this is the one folder that it must be able to write.
            statements = user_path(options.connection_file).absolute().parent / "statements"
            # The unit limits its starts, and a failure that costs no token must not use one up.
            serve(
                _for_either_route(options), statements=statements, image_root=root, is_patient=True
            )
    except (SemiOpenError, OSError) as error:
        sys.exit(one_line(f"Error: {error}"))


def _for_either_route(options: ServeOptions) -> ServeOptions:
    """An image's command line is measured, so the same one must suit a broker and an air gap."""
    has_route = options.exchange is not None or options.broker is not None
    if has_route or options.license is None or read_license(options.license).terms.broker:
        return options
    exchange = user_path(options.connection_file).parent / "exchange"
    if exchange.is_symlink():  # It is the host's, and could lead to any folder of the VM.
        raise SourceError(f"{exchange} is a link.", "Replace it with a folder, or remove it.")
    return replace(options, exchange=exchange)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="semiopen-enclave",
        description="Serve a package's sealed layers. The options are `semiopen enclave serve`'s.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("package")
    for option in fields(ServeOptions)[1:]:
        flag = "--" + option.name.replace("_", "-")
        if isinstance(option.default, int):
            parser.add_argument(flag, metavar="N", type=int, help=f"[{option.default}]")
        elif isinstance(option.default, tuple):
            parser.add_argument(flag, action="append")
        else:
            parser.add_argument(flag, required=option.name == "license")
    return parser
