"""Packages for either of the enclave's engines."""

import contextlib
from unittest import mock

import semiopen
from semiopen.formats.files import sha256_file
from semiopen.formats.package.shard import Seal, unseal

_graphs = {}


@contextlib.contextmanager
def remembering_graphs():
    """A graph holds no weights and takes seconds to export, so each is exported once."""
    from semiopen.vendor_sdk.sealing.graph import export

    real = export.export_graph

    def remembered(config, entries, depth):
        key = (config.to_json_string(), repr(entries), depth)
        if key not in _graphs:
            _graphs[key] = real(config, entries, depth)
        return _graphs[key]

    with mock.patch.object(export, "export_graph", remembered):
        yield


def pack_for(engine, source, output, layers=2):
    with remembering_graphs():
        return semiopen.pack(source, output, layers=layers, onnx=engine == "onnx").output


def load_on(engine, package, **options):
    model = semiopen.SemiOpenModel.from_pretrained(package, **options)
    assert model._stitch.boundary._connection.welcome.status.engine == engine
    return model


def opened(package):
    manifest = semiopen.inspect(package)
    key = semiopen.KeyStore()._keyring.seal(manifest.seal_id)[1]
    seal = Seal(manifest.package_id, manifest.seal_id, manifest.shard_header_sha256, key)
    return unseal(package / "sealed.safetensors", seal, sha256_file(package / "sealed.safetensors"))
