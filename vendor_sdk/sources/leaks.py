"""Finding a stranger's files of weights. No config, tokenizer or code of theirs is read."""

import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from semiopen.formats.errors import FormatError, SemiOpenWarning, SourceError
from semiopen.formats.files import StrPath, open_regular, require_room, user_path
from semiopen.formats.package.manifest import SHARD_FILE
from semiopen.formats.package.signed import CONFIG_FILE
from semiopen.formats.package.tensor_files import TensorSource
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.compat.peft import SETTINGS_FILE
from semiopen.vendor_sdk.sources.checkpoint import look_for_weights
from semiopen.vendor_sdk.sources.location import Location
from semiopen.vendor_sdk.sources.matrices import Matrix, gguf_matrices, matrices_of, refusing
from semiopen.vendor_sdk.sources.meta_layout import PARAMS_FILE
from semiopen.vendor_sdk.sources.weight_files import Computed, open_weights

_KINDS = (".safetensors", ".bin", ".pth", ".pt", ".gguf")  # In order of preference.
_NO_MODEL = re.compile(r"(adapter_|optimizer|scheduler|scaler|rng_state|training_args|\._)")
_SPLIT = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_MOST_GROWTH = 10


class Leak(NamedTuple):
    files: list[str]  # The names of those that were read.
    matrices: list[Matrix]
    is_all_read: bool


def open_leak(source: StrPath, hub: Hub, files: ExitStack, min_side: int) -> Leak:
    """Any part of a model will do, so a damaged file is passed over if there are others."""
    folder, names = _find(source, hub)
    matrices: list[Matrix] = []
    tensors: dict[str, TensorSource] = {}
    computed, faults = Computed(), {}
    for number, name in enumerate(names):
        try:
            if _is_gguf(folder / name):
                matrices += gguf_matrices(folder / name, min_side)
                continue
            for tensor in _bounded_tensors(folder / name, files, computed):
                # Meta's files each hold a slice of every tensor, under the same name.
                is_new = tensor.spec.name not in tensors
                tensors[tensor.spec.name if is_new else f"{number}/{tensor.spec.name}"] = tensor
        except (SourceError, FormatError) as error:
            faults[name] = error
    if len(faults) == len(names):
        raise faults[names[0]]
    unread = [f"{fault.message} It was passed over." for fault in faults.values()]
    if packed := [name for name in tensors if name.endswith(("qweight", "_packed", "_blocks"))]:
        unread.append(
            f"{len(packed)} tensors, such as {packed[0][:100]!r}, are packed in a way that "
            "semiopen cannot read. To have them examined, save the model unquantised."
        )
    for message in unread:
        warnings.warn(message, SemiOpenWarning, stacklevel=3)
    matrices += matrices_of(tensors, min_side)
    if not matrices:
        raise SourceError(f"{source} holds no matrices that can be read.")
    return Leak([name for name in names if name not in faults], matrices, not unread)


def _find(source: StrPath, hub: Hub) -> tuple[Path, list[str]]:
    if (path := user_path(source)).is_file():
        model = _SPLIT.sub("", path.name)
        if model == path.name:
            return path.parent, [path.name]
        others = (each.name for each in path.parent.iterdir())
        return path.parent, sorted(name for name in others if _SPLIT.sub("", name) == model)
    location = Location(source, hub, (CONFIG_FILE, PARAMS_FILE))
    names = _chosen_files(location)
    require_room(location.folder, location.bytes_to_download(names), "Free some, or move HF_HOME.")
    location.fetch(names)
    return location.folder, names


def _bounded_tensors(path: Path, files: ExitStack, computed: Computed) -> list[TensorSource]:
    """A torch file can be compressed, and can show the same bytes any number of times."""

    def require_in_bounds(sizes: Iterable[int]) -> None:
        if sum(sizes) > _MOST_GROWTH * path.stat().st_size:
            raise SourceError(f"{path} claims to hold over {_MOST_GROWTH} times its own size.")

    with refusing(str(path)):
        if path.suffix != ".safetensors" and zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                require_in_bounds(member.file_size for member in archive.infolist())
        tensors = open_weights(path, files, computed)
    require_in_bounds(tensor.spec.nbytes for tensor in tensors)
    return tensors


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
    sizes = {key: sum(map(location.size, names)) for key, names in models.items()}
    # One that is far smaller than the largest is an extra, such as a reward head.
    least = max(sizes.values()) / 10
    whole = (key for key, size in sizes.items() if size >= least)
    return models[min(whole, key=lambda key: (key[0], -sizes[key]))]
