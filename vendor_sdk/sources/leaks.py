"""Finding a stranger's files of weights. No config, tokenizer or code of theirs is read."""

import re
import warnings
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

from semiopen.formats.errors import SemiOpenWarning, SourceError
from semiopen.formats.files import StrPath, open_regular, require_room, user_path
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signed import CONFIG_FILE
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.compat.peft import SETTINGS_FILE
from semiopen.vendor_sdk.sources.checkpoint import look_for_weights
from semiopen.vendor_sdk.sources.location import Location
from semiopen.vendor_sdk.sources.matrices import Matrix, gguf_matrices, matrices_of
from semiopen.vendor_sdk.sources.meta_layout import PARAMS_FILE
from semiopen.vendor_sdk.sources.weight_files import Computed, open_weights

_KINDS = (".safetensors", ".bin", ".pth", ".pt", ".gguf")  # In order of preference.
_NO_MODEL = re.compile(r"(adapter_|optimizer|scheduler|scaler|rng_state|training_args|\._)")
_SPLIT = re.compile(r"-\d{5}-of-\d{5}\.gguf$")


def open_leak(
    source: StrPath, hub: Hub, files: ExitStack, min_side: int
) -> tuple[list[str], list[Matrix]]:
    """The names of the files that were read, and their matrices. Any part of a model will do."""
    if (path := user_path(source)).is_file():
        folder, model = path.parent, _SPLIT.sub("", path.name)
        is_split = model != path.name
        parts = [p.name for p in folder.iterdir() if is_split and _SPLIT.sub("", p.name) == model]
        names = sorted(parts) or [path.name]
    else:
        location = Location(source, hub, (CONFIG_FILE, PARAMS_FILE))
        folder, names = location.folder, _chosen_files(location)
        require_room(folder, location.bytes_to_download(names), "Free some, or move HF_HOME.")
        location.fetch(names)
    matrices: list[Matrix] = []
    tensors, computed = {}, Computed()
    for number, name in enumerate(names):
        if _is_gguf(folder / name):
            matrices += gguf_matrices(folder / name, min_side)
            continue
        for tensor in open_weights(folder / name, files, computed):
            if tensor.spec.nbytes > 2 * (folder / name).stat().st_size:
                raise SourceError(f"{folder / name} claims a tensor that is larger than itself.")
            # Meta's files each hold a slice of every tensor, under the same name.
            is_new = tensor.spec.name not in tensors
            tensors[tensor.spec.name if is_new else f"{number}/{tensor.spec.name}"] = tensor
    if packed := [name for name in tensors if name.endswith(("qweight", "_packed", "_blocks"))]:
        warnings.warn(
            f"{len(packed)} tensors, such as {packed[0][:100]!r}, are packed in a way that "
            "semiopen cannot read. To have them examined, save the model unquantised.",
            SemiOpenWarning,
            stacklevel=3,
        )
    matrices += matrices_of(tensors, min_side)
    if not matrices:
        raise SourceError(f"{source} holds no matrices that can be read.")
    return names, matrices


def _is_gguf(path: Path) -> bool:
    """By its content too, since some tools keep models under their digests."""
    with open_regular(path) as file:
        return file.read(4) == b"GGUF" or path.suffix == ".gguf"


def _chosen_files(location: Location) -> list[str]:
    """Repos often hold a model several times. Of GGUF files, the largest is the most exact."""
    if not location.is_listed:
        look_for_weights(location)
    models = defaultdict(list)
    for name in sorted(location.names):
        path = Path(name)
        if path.suffix in _KINDS and path.name != SHARD_FILE and not _NO_MODEL.match(path.name):
            is_gguf = path.suffix == ".gguf"
            rank = (is_gguf, not is_gguf and len(path.parts), _KINDS.index(path.suffix))
            models[rank, _SPLIT.sub("", name) if is_gguf else str(path.parent)].append(name)
    if not models and location.look_for([SETTINGS_FILE]):
        raise SourceError(
            f"{location.label} is an adapter, which holds none of a model's own weights.",
            "Trace the model that it is used with.",
        )
    if not models:
        raise SourceError(f"{location.label} has no files of weights: {', '.join(_KINDS)}.")
    return models[min(models, key=lambda key: (key[0], -sum(map(location.size, models[key]))))]
