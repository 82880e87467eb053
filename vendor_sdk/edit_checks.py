"""Trying edited files as a customer's tools will, before they are signed."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from semiopen.formats.documents import parse_json_object
from semiopen.formats.errors import FormatError
from semiopen.formats.package import CONFIG_FILE, GENERATION_FILE, has_tokenizer, is_tokenizer_file


def check_edits(folder: Path, names: Collection[str]) -> None:
    """transformers takes seconds to import, so an edit to the card alone goes without it."""
    if GENERATION_FILE in names and (folder / GENERATION_FILE).exists():
        from transformers import GenerationConfig

        with _refusing(f"{folder / GENERATION_FILE} does not load"):
            GenerationConfig.from_pretrained(folder)
    if any(map(is_tokenizer_file, names)) and has_tokenizer(folder):
        _check_tokenizer(folder)


def _check_tokenizer(folder: Path) -> None:
    import jinja2
    from transformers import AutoTokenizer

    with _refusing(f"The tokenizer in {folder} does not load"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    size = parse_json_object((folder / CONFIG_FILE).read_bytes(), CONFIG_FILE).get("vocab_size")
    last, token = max((id_, token) for token, id_ in tokenizer.get_vocab().items())
    # Some models ship with such a token, in a vocabulary file that cannot have been edited.
    signed = (folder / name for name in ("tokenizer.json", "added_tokens.json"))
    was_shipped = any(path.exists() and token.encode() in path.read_bytes() for path in signed)
    if isinstance(size, int) and last >= size and not was_shipped:
        raise FormatError(
            f"The tokenizer in {folder} has {token!r} as token {last}, past the model's {size}.",
            "The embedding is sealed, so new tokens need a new `semiopen pack`.",
        )
    found = tokenizer.chat_template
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
