"""Loading a source's tokenizer, and turning an unusual one into a plain tokenizer.json."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from semiopen.formats.errors import SourceError
from semiopen.vendor_sdk.sources.location import Location
from semiopen.vendor_sdk.sources.meta_layout import USE_CONVERTED

SENTENCEPIECE_FILE = "tokenizer.model"

_PROBES = (
    "Hello, world! It costs $3.50.",
    "  two leading spaces,  and trailing ",
    "tabs\tand\nnew\n\nlines",
    "naïve café 東京 🙂 1234567890",
    "def f(x):\n    return x ** 2",
)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    hint = "Save the tokenizer into the model's folder, or give --layers to skip SOLID."
    # With no files, transformers makes an empty tokenizer and does not complain.
    if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab.*")):
        raise SourceError("The model has no tokenizer.", hint)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises bare exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise SourceError(f"The tokenizer cannot be loaded: {reason}", hint) from error


def needs_code(location: Location) -> bool:
    name = "tokenizer_config.json"
    fields = location.read_json(name) if name in location.sizes else {}
    stock_class = getattr(transformers, str(fields.get("tokenizer_class")), None)
    return bool(fields.get("auto_map")) and stock_class is None


def save_custom_as_plain(source: Path, folder: Path) -> None:
    """Runs the source's code. A package holds none, so its tokenizer must be data alone."""
    custom = load_tokenizer(source, trust_remote_code=True)
    if not hasattr(custom, "backend_tokenizer"):
        raise SourceError(
            "The tokenizer is written in Python, and a package holds no code.",
            "Convert it to a tokenizer.json first.",
        )
    plain = PreTrainedTokenizerFast(
        tokenizer_object=custom.backend_tokenizer,
        chat_template=custom.chat_template,
        padding_side=custom.padding_side,
        model_max_length=custom.model_max_length,
        **custom.special_tokens_map,
    )
    _save_checked(plain, folder, lambda text: custom(text)["input_ids"])


def save_sentencepiece_as_plain(path: Path, folder: Path) -> Any:
    from sentencepiece import SentencePieceProcessor

    try:
        reference = SentencePieceProcessor(model_proto=path.read_bytes())
    except RuntimeError:
        raise SourceError(f"{path} is not a SentencePiece model.", USE_CONVERTED) from None
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, SENTENCEPIECE_FILE).write_bytes(path.read_bytes())
        converted = LlamaTokenizer.from_pretrained(scratch, add_bos_token=True)
    fields = json.loads(converted.backend_tokenizer.to_str())
    backend = Tokenizer.from_str(json.dumps({**fields, "pre_tokenizer": None}))
    # Unlike transformers, SentencePiece adds its prefix even to text that starts with a space.
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    plain = PreTrainedTokenizerFast(
        tokenizer_object=backend, padding_side="left", **converted.special_tokens_map
    )
    return _save_checked(plain, folder, lambda text: [reference.bos_id(), *reference.encode(text)])


def _save_checked(tokenizer: Any, folder: Path, reference: Callable[[str], list[int]]) -> Any:
    tokenizer.save_pretrained(folder)
    saved = load_tokenizer(folder)
    if any(saved(text)["input_ids"] != reference(text) for text in _PROBES):
        raise SourceError(
            "The tokenizer gives other ids once it is saved as a plain tokenizer.json.",
            "Convert it yourself, and save it into the model's folder.",
        )
    return saved
