"""A package's model card: the vendor's own, with instructions that work for a sealed model."""

import contextlib
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import metadata_load, metadata_save

import semiopen
from semiopen.formats.arguments import as_list
from semiopen.formats.errors import SemiOpenWarning
from semiopen.formats.package.manifest import Manifest
from semiopen.formats.text import decode_to_edit, encode_edited

CARD_FILE = "README.md"

_METADATA = re.compile(r"\s*(---[ \t]*\n.*?\n---)[ \t]*(\n|\Z)", re.DOTALL)
_CODE_BLOCK = re.compile(
    r"^(?P<indent>[ \t]*)(?P<fence>`{3,}+|~{3,}+)[^`\n]*\n.*?^[ \t]*(?P=fence)[`~]*[ \t]*$",
    re.MULTILINE | re.DOTALL,
)
_HEADING = re.compile(
    r"^(?:(?P<marks>#{1,6})[ \t]+\S.*|\S.*\n=+[ \t]*)$|<h1\b(?s:.{0,2000}?)</h1>(?:\s*</\w+>)*",
    re.MULTILINE,
)
_LOADS_A_MODEL = re.compile(
    r"""\b(?!\w*(?:Tokenizer|Config|Processor|SemiOpen))\w+\.from_pretrained\(
      | \bpipeline\( | \bLLM\( | \bvllm[ .](?:serve|entrypoints) | \bsglang\.launch_server
      | \b(?:trl|transformers(?:-cli)?)[ ](?:chat|serve)\b | \bollama[ ]run | \bllama-(?:cli|server)
      | \btext-generation-launcher""",
    re.VERBOSE,
)
_LINK = re.compile(
    r"""\]\(\s*<([^>\n]+)> | \]\(\s*([^\s)]+) | \b(?:src|href|srcset)=["']([^"'\n]+)
      | ^(?:\s*\[[^\]\n]+\]|license_link|thumbnail):[ \t]*["']?([^\s"']+)""",
    re.VERBOSE | re.MULTILINE,
)
_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_POINTER = "See [Using this model](#using-this-model) for how to load this package."
_INSTRUCTIONS = """\
## Using this model

This is a semi-open model. {sealed} of its {total} layers {are} encrypted, and only an \
enclave can run {them}. An enclave is a separate process that gets the key from the vendor under a \
licence. {rest} are ordinary weights, which you can run and fine-tune.

1. **Install** semiopen {version} or later, from the wheel that the vendor gives you.

   ```sh
   pip install semiopen-*.whl
   ```

2. **Get a licence** from the vendor. It is a file, called `license.json` below. Keep it private, \
since whoever holds it can spend its tokens.

3. **Check the signer** and the files. `PACKAGE` is this repo's id, or a folder that holds a copy.

   ```sh
   semiopen verify PACKAGE --license license.json
   ```

   The result must be `ok`, with the signer `{fingerprint}`. Anyone can copy this page, so confirm \
that fingerprint with the vendor.

4. **Load** the model. A licence for confidential hardware comes with the vendor's image, in which \
the enclave runs and writes a connection file, `enclave.json`. With a licence for a simulated \
enclave, pass `license="license.json"` in place of `enclave`, and one starts by itself.

   ```python
   from semiopen import SemiOpenModel
   from transformers import AutoTokenizer

   model = SemiOpenModel.from_pretrained("PACKAGE", enclave="enclave.json")
   tokenizer = AutoTokenizer.from_pretrained("PACKAGE")
   output = model.generate(**tokenizer("The sky is", return_tensors="pt"), max_new_tokens=10)
   print(tokenizer.decode(output[0]))
   ```

If a step fails, `semiopen doctor PACKAGE --license license.json` says why. Other loaders stop \
with a size mismatch, on purpose. Do not pass them `ignore_mismatched_sizes=True`, or the bottom \
layers will be random. {audit}"""


def write_card(source: Path, package: Path, manifest: Manifest) -> None:
    text = _read(source)
    metadata = _METADATA.match(text)  # The hub reads this only from the very top.
    body = _without_loading_code(text[metadata.end() :] if metadata else text)
    opening, rest = _split_at_first_section(body, manifest.name)
    _write(package, metadata[1] if metadata else "", opening, _instructions(manifest), rest)


def note_text_only(folder: Path, towers: Sequence[str]) -> None:
    """The card of a multimodal model promises more than its package does."""
    parts = ", ".join(f"`{tower}`" for tower in towers)
    note = "**This package is text only.** It takes no images, video or sound"
    note += f", and leaves out these parts of the original model: {parts}." if parts else "."
    _add_note(folder, note, {"pipeline_tag": "text-generation"})


def note_merged(folder: Path, base_name: str) -> None:
    """PEFT's card calls the model an adapter, and may give a path on the vendor's machine."""
    path = folder / CARD_FILE
    with contextlib.suppress(Exception):  # A card is free text, and need not have valid metadata.
        metadata = dict(metadata_load(path) or {})
        if metadata.get("library_name") == "peft":
            metadata["library_name"] = "transformers"
        if not all(_REPO_ID.fullmatch(each) for each in as_list(metadata.get("base_model", []))):
            del metadata["base_model"]
        metadata.pop("base_model_relation", None)
        if isinstance(tags := metadata.get("tags"), list):
            metadata["tags"] = [tag for tag in tags if not str(tag).startswith("base_model:")]
        if metadata:
            metadata_save(path, metadata)
    _add_note(folder, "The adapter is merged into the weights, so no base model is needed.", {})
    if "/" in base_name.strip("/") and not _REPO_ID.fullmatch(base_name):
        _write(folder, _read(folder).replace(base_name, Path(base_name).name))


def note_marked(folder: Path) -> None:
    """It names nobody, since a card is passed around and anyone can edit it."""
    note = (
        "**This copy is marked.** Its open weights carry a faint pattern, by which the vendor can "
        "tell which customer's copy they came from. Fine-tuned and quantised models keep it."
    )
    _add_note(folder, note, {})


def _add_note(folder: Path, note: str, replaced: Mapping[str, str]) -> None:
    """End the card's introduction with `note`, and give those keys of its metadata new values."""
    text = _read(folder)
    metadata = _METADATA.match(text)
    top, body = (metadata[1], text[metadata.end() :]) if metadata else ("", text)
    for key, value in replaced.items():
        top = re.sub(rf"^{key}:[ \t]*\S.*$", f"{key}: {value}", top, flags=re.MULTILINE)
    rest = _split_at_first_section(body, "")[1]
    _write(folder, top, body.removesuffix(rest), note, rest)


def _write(folder: Path, *parts: str) -> None:
    card = "\n\n".join(part.strip("\n") for part in parts if part.strip()) + "\n"
    (folder / CARD_FILE).write_bytes(encode_edited(card))


def linked_files(folder: Path) -> list[str]:
    """What the card in `folder` links to, as far as that could be a path beside it."""
    targets = ("".join(groups) for groups in _LINK.findall(_read(folder)))
    paths = (unquote(re.split("[?#]", target)[0]).removeprefix("./") for target in targets)
    return sorted({path for path in paths if path and not re.search(r"^/|:|\.\.", path)})


def _read(folder: Path) -> str:
    path = folder / CARD_FILE
    return decode_to_edit(path.read_bytes()).replace("\r\n", "\n") if path.is_file() else ""


def _without_loading_code(body: str) -> str:
    replaced = 0

    def checked(block: re.Match[str]) -> str:
        nonlocal replaced
        if not _LOADS_A_MODEL.search(block[0]) or "semiopen" in block[0].lower():
            return block[0]
        replaced += 1
        return block["indent"] + _POINTER

    body = _CODE_BLOCK.sub(checked, body)
    if replaced:
        warnings.warn(
            f"The model card's code for other loaders ({replaced} block{'s' * (replaced > 1)}) "
            "would not work on a package, so it now points to instructions that do. "
            f"Read {CARD_FILE}, and run `semiopen sign` if you edit it.",
            SemiOpenWarning,
            stacklevel=2,
        )
    return body


def _split_at_first_section(body: str, name: str) -> tuple[str, str]:
    """The title with its introduction, and the rest. A card with no title is given `name`."""
    # Blanked to the same length, since a comment in code looks like a heading.
    prose = _CODE_BLOCK.sub(lambda block: " " * len(block[0]), body)
    headings = list(_HEADING.finditer(prose))
    if headings and (headings[0]["marks"] or "#") == "#":
        del headings[0]
        title = ""
    else:
        title = "# " + re.sub(r"([\\`*\[\]<>&]|\b_|_\b)", r"\\\1", name) + "\n\n"
    sections = (each.start() for each in headings if not each[0].startswith("<"))
    end = next(sections, len(body))
    return title + body[:end].lstrip("\n"), body[end:]


def _instructions(manifest: Manifest) -> str:
    audit = "This package has not been audited against distillation."
    if manifest.audit:
        audit = "`semiopen inspect` shows its audit against distillation."
    is_one = manifest.sealed_layers == 1
    is_all = manifest.sealed_layers == manifest.total_layers
    return _INSTRUCTIONS.format(
        sealed="All" if is_all else f"The bottom {'one' if is_one else manifest.sealed_layers}",
        rest="The output head and the final norm" if is_all else "The other layers",
        total=manifest.total_layers,
        are="is" if is_one else "are",
        them="it" if is_one else "them",
        version=semiopen.__version__,
        fingerprint=manifest.root.fingerprint,
        audit=audit,
    )
