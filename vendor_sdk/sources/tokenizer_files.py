"""Loading a source's tokenizer, and turning an unusual one into a plain tokenizer.json."""

import contextlib
import json
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

from semiopen.formats.errors import SemiOpenWarning, SourceError, UnsupportedModelError
from semiopen.formats.package.file_kinds import TOKENIZER_SETTINGS, has_tokenizer, is_tokenizer_file
from semiopen.vendor_sdk.sources.location import Location
from semiopen.vendor_sdk.sources.meta_layout import USE_CONVERTED
from semiopen.vendor_sdk.sources.side_files import copy_side_files

SENTENCEPIECE_FILE = "tokenizer.model"

_TEMPLATE_FILE = "chat_template.jinja"
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")  # The first has precedence.
_TEXT_AS_PARTS = """\
{#- The template below takes each message's content only as a list of parts. -#}
{%- set given = namespace(messages=[]) -%}
{%- for message in messages -%}
    {%- set parts = [{'type': 'text', 'text': message['content']}] -%}
    {%- set whole = dict(message, content=parts) if message['content'] is string else message -%}
    {%- set given.messages = given.messages + [whole] -%}
{%- endfor -%}
{%- set messages = given.messages %}{{ '' }}"""
_PROBES = (
    "Hello, world! It costs $3.50.",
    "  two leading spaces,  and trailing ",
    "tabs\tand\nnew\n\nlines",
    "naïve café 東京 🙂 1234567890",
    "def f(x):\n    return x ** 2",
)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    hint = "Save the tokenizer into the model's folder, or give --layers to skip SOLID."
    if not has_tokenizer(folder):
        raise SourceError("The model has no tokenizer.", hint)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # The tokenizers library raises bare exceptions.
        reason = str(error).strip().partition("\n")[0]
        raise SourceError(f"The tokenizer cannot be loaded: {reason}") from error


def gather(location: Location, folder: Path, trust_remote_code: bool) -> None:
    """Copy the side files into `folder`, with a tokenizer that loads and needs no code."""
    fields = (
        location.read_json(TOKENIZER_SETTINGS) if location.look_for([TOKENIZER_SETTINGS]) else {}
    )
    has_code = bool(fields.pop("auto_map", None))
    is_stock = hasattr(transformers, str(fields.get("tokenizer_class")))
    if has_code and not (is_stock or trust_remote_code):
        raise UnsupportedModelError(
            f"The tokenizer of {location.label} is the repo's own code.",
            "Pass --trust-remote-code to run it once here and save it as plain data.",
        )
    runs_code = has_code and trust_remote_code
    copy_side_files(location, folder, with_tokenizer=not runs_code)
    if runs_code:
        location.fetch(
            n for n in location.names if is_tokenizer_file(n) or re.fullmatch(r"[^/]+\.py", n)
        )
        _save_custom_as_plain(location.folder, folder)
        return
    if has_code:
        warnings.warn(
            "The repo's own tokenizer is replaced by transformers' class of that name. "
            "--trust-remote-code would use the repo's.",
            SemiOpenWarning,
            stacklevel=2,
        )
        (folder / TOKENIZER_SETTINGS).write_text(json.dumps(fields, indent=2))
    if has_tokenizer(folder):
        load_tokenizer(folder)  # So that a damaged one is never signed.


@contextlib.contextmanager
def without_processor(location: Location, folder: Path) -> Iterator[None]:
    """Keep a multimodal model's tokenizer as it is, while its config gives way to a text one."""
    if not has_tokenizer(folder):
        yield
        return
    before = load_tokenizer(folder)
    if before.chat_template is None:
        files = map(location.read_json, location.look_for(_PROCESSOR_FILES))
        templates = (fields.get("chat_template") for fields in files)
        if template := next((each for each in templates if isinstance(each, str)), None):
            before.chat_template = template
            (folder / _TEMPLATE_FILE).write_text(template, "utf-8")
    if isinstance(own := before.chat_template, str) and not _shows_plain_text(before, own):
        adapted = _TEXT_AS_PARTS + own
        if _shows_plain_text(before, adapted):
            (folder / _TEMPLATE_FILE).write_text(adapted, "utf-8")
    yield
    path = folder / TOKENIZER_SETTINGS
    settings = json.loads(path.read_bytes()) if path.is_file() else {}
    # With this, AutoProcessor would look for the image processor, and tools load by that class.
    settings.pop("processor_class", None)
    settings["tokenizer_class"] = type(before).__name__
    path.write_text(json.dumps(settings, indent=2))
    after = load_tokenizer(folder)
    if any(after(text)["input_ids"] != before(text)["input_ids"] for text in _PROBES):
        before.chat_template = after.chat_template
        before.init_kwargs.pop("processor_class", None)
        _save_checked(before, folder, lambda text: before(text)["input_ids"])


def _shows_plain_text(tokenizer: Any, template: str) -> bool:
    """Tools give a text model's content as a string, which some templates drop in silence."""
    chat = [{"role": "user", "content": _PROBES[0]}]
    with contextlib.suppress(Exception):  # A template can raise anything.
        text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
        return _PROBES[0] in text
    return False


def _save_custom_as_plain(source: Path, folder: Path) -> None:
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
        reference.encode("An empty file fails only here.")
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
