"""Trying edited files as a customer's tools will, before they are signed."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import FormatError
from semiopen.formats.package.file_kinds import TOKENIZER_SETTINGS, has_tokenizer, is_tokenizer_file
from semiopen.formats.package.signed import CONFIG_FILE, GENERATION_FILE

_OLDER_TEMPLATE_FILE = "chat_template.json"


def check_edits(folder: Path, names: Collection[str]) -> None:
    """transformers takes seconds to import, so an edit to the card alone goes without it."""
    if GENERATION_FILE in names and (folder / GENERATION_FILE).exists():
        from transformers import GenerationConfig

        with _refusing(f"{folder / GENERATION_FILE} does not load"):
            GenerationConfig.from_pretrained(folder)
    if any(map(is_tokenizer_file, names)) and has_tokenizer(folder):
        _check_tokenizer(folder, names)


def _check_tokenizer(folder: Path, edited: Collection[str]) -> None:
    from transformers import AutoTokenizer

    with _refusing(f"The tokenizer in {folder} does not load"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if TOKENIZER_SETTINGS in edited:
        _refuse_new_tokens(folder, tokenizer.get_vocab())
    _try_templates(folder, tokenizer, tokenizer.chat_template)
    if _OLDER_TEMPLATE_FILE in edited:  # Processors read it, but AutoTokenizer does not.
        _try_templates(
            folder, tokenizer, _fields(folder / _OLDER_TEMPLATE_FILE).get("chat_template")
        )


def _refuse_new_tokens(folder: Path, vocabulary: Mapping[str, int]) -> None:
    from tokenizers import Tokenizer

    size = _fields(folder / CONFIG_FILE).get("vocab_size")
    if not isinstance(size, int) or max(vocabulary.values()) < size:
        return
    # Some models ship with such a token, in a vocabulary file that cannot have been edited.
    shipped = set(_fields(folder / "added_tokens.json"))
    if (whole := folder / "tokenizer.json").exists():
        shipped.update(Tokenizer.from_file(str(whole)).get_vocab())
    for token, id_ in vocabulary.items():
        if id_ >= size and token not in shipped:
            raise FormatError(
                f"The tokenizer in {folder} has {token!r} as token {id_}, past the model's {size}.",
                "The embedding is sealed, so new tokens need a new `semiopen pack`.",
            )


def _fields(path: Path) -> dict[str, Any]:
    return parse_json_object(path.read_bytes(), str(path)) if path.exists() else {}


def _try_templates(folder: Path, tokenizer: Any, found: Any) -> None:
    import jinja2

    for template in found.values() if isinstance(found, dict) else filter(None, [found]):
        with _refusing(f"A chat template in {folder} is broken"):
            try:
                chat = [{"role": "user", "content": "Hello"}]
                tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
            except jinja2.TemplateSyntaxError as error:
                raise ValueError(f"at its line {error.lineno}, {error.message}") from None
            except (jinja2.TemplateError, TypeError):
                pass  # It compiles, and may need tools or a system message.


@contextlib.contextmanager
def _refusing(fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Loaders raise anything on settings of the wrong type.
        reason = str(error).strip().partition("\n")[0]
        raise FormatError(f"{fault}: {reason}", "Nothing was signed.") from None
