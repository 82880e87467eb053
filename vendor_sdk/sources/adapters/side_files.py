"""The small files of a merged model: the adapter's own, and its base's where it has none."""

import contextlib
import json
import shutil
import warnings
from pathlib import Path

from semiopen.formats.errors import SemiOpenWarning
from semiopen.formats.package.file_kinds import (
    TOKENIZER_SETTINGS,
    USUAL_TOKENIZER_FILES,
    has_tokenizer,
    is_legal_text,
    is_tokenizer_file,
)
from semiopen.formats.package.signed import CONFIG_FILE, GENERATION_FILE
from semiopen.vendor_sdk.plain_files.card import CARD_FILE
from semiopen.vendor_sdk.sources import tokenizer_files
from semiopen.vendor_sdk.sources.location import Location, files_in
from semiopen.vendor_sdk.sources.side_files import copy_files

_BESIDE_A_VOCABULARY = (TOKENIZER_SETTINGS, "special_tokens_map.json", "added_tokens.json")
_OF_THE_BASE = "THIRD_PARTY_"  # For a licence text whose name the adapter uses too.


def gather(adapter: Location, bases: Path, folder: Path, trust_remote_code: bool) -> None:
    """`bases` holds the base's side files. `folder` holds the config that tokenizers go by."""
    adapter.look_for(USUAL_TOKENIZER_FILES)
    own = set(filter(is_tokenizer_file, adapter.names))
    has_vocabulary = any(not _is_template(name) for name in own.difference(_BESIDE_A_VOCABULARY))
    inherited = [name for name in files_in(bases) if name not in (CARD_FILE, CONFIG_FILE)]
    # The base's template file would win over a template within the adapter's settings.
    has_template = any(map(_is_template, own)) or (
        TOKENIZER_SETTINGS in own and "chat_template" in adapter.read_json(TOKENIZER_SETTINGS)
    )
    inherited = [
        name
        for name in inherited
        if not (has_template if _is_template(name) else has_vocabulary and is_tokenizer_file(name))
    ]
    copy_files(bases, inherited, folder)
    tokenizer_files.gather(adapter, folder, trust_remote_code)
    for name in filter(is_legal_text, inherited):
        if (folder / name).read_bytes() != (bases / name).read_bytes():
            shutil.copyfile(bases / name, folder / f"{_OF_THE_BASE}{name}")
    if TOKENIZER_SETTINGS in own and has_tokenizer(folder):
        _warn_of_another_end(folder)


def _is_template(name: str) -> bool:
    return "chat_template" in name


def _warn_of_another_end(folder: Path) -> None:
    """Tuning for chat often picks a new end token, and an adapter has no config to record that."""
    tokenizer, stops = tokenizer_files.load_tokenizer(folder), None
    for name in (CONFIG_FILE, GENERATION_FILE):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stops = json.loads((folder / name).read_bytes()).get("eos_token_id", stops)
    ends = stops if isinstance(stops, list) else [stops]
    if None not in (tokenizer.eos_token_id, stops) and tokenizer.eos_token_id not in ends:
        warnings.warn(
            f"The adapter's tokenizer ends a text with {tokenizer.eos_token}, at which the model "
            f"will not stop generating. To have it stop, put a {GENERATION_FILE} with "
            f"eos_token_id {tokenizer.eos_token_id} beside the adapter.",
            SemiOpenWarning,
            stacklevel=2,
        )
