"""The small files of a package: copied from the source by allow-list, or written for it."""

import json
import re
import shutil
import warnings
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SemiOpenWarning, SourceError
from semiopen.formats.files import as_utf8, open_regular
from semiopen.formats.manifest import Manifest
from semiopen.formats.package import (
    CONFIG_FILE,
    GENERATION_FILE,
    MAX_METADATA_BYTES,
    STUB_FILE,
    TOKENIZER_PATTERNS,
    is_legal_text,
)

CARD_FILE = "README.md"

# An allow-list, since source repos often hold the same weights again in other formats.
_OTHER_PATTERNS = (
    CARD_FILE,
    GENERATION_FILE,
    "[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "NOTICE*",
    "Notice*",
    "COPYING*",
    "USE_POLICY*",
)
SIDE_FILE_PATTERNS = (*TOKENIZER_PATTERNS, *_OTHER_PATTERNS)
# "license*" also matches a customer's licence file or a stray checkpoint, which must not ship.
_LEGAL_FILE = re.compile(r"(licen[cs]e|notice|copying|use_policy).*", re.IGNORECASE)
_SECRET = re.compile(
    rb'"format":\s*"semiopen\.(license|keystore|backup|export|connection)"'
    rb"|PRIVATE KEY-----\s+[A-Za-z0-9+/]{40}"
)

_STUB_CODE = '''"""Lets AutoModelForCausalLM load this package when given trust_remote_code=True."""

from semiopen import SemiOpenModel

__all__ = ["SemiOpenModel"]
'''

_NOTICE = """\
# A semi-open model

The bottom {sealed} of this model's {total} layers are encrypted in `sealed.safetensors`, and run \
only in an enclave. Load it with the semiopen SDK:

```python
from semiopen import SemiOpenModel

model = SemiOpenModel.from_pretrained("path/to/this/package", vendor_key="vendor.pem")
```

Stock loaders stop with a size mismatch, on purpose. Do not pass `ignore_mismatched_sizes=True` to \
them: the bottom layers would be random. {audit}
"""


def copy_side_files(source: Path, folder: Path, with_tokenizer: bool) -> None:
    patterns = SIDE_FILE_PATTERNS if with_tokenizer else _OTHER_PATTERNS
    for path in sorted({path for pattern in patterns for path in source.glob(pattern)}):
        if _is_doubtful(path.name):
            message = f"{path.name} is left out, since it may not be a licence text."
            warnings.warn(message, SemiOpenWarning, stacklevel=4)
        elif path.is_file():
            refuse_disguise(path)
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def refuse_disguise(path: Path) -> None:
    """A LICENSE could be a customer's licence file, or a link to a key or the plaintext weights."""
    target = path.resolve()
    is_in_hub_cache = "snapshots" in path.parts and "blobs" in target.parts
    is_side_file = any(target.match(pattern) for pattern in SIDE_FILE_PATTERNS)
    if not (is_in_hub_cache or (is_side_file and not _is_doubtful(target.name))):
        raise SourceError(
            f"{path} is a link to {target}, which would be published under that name.",
            "If that is right, replace the link with a copy.",
        )
    with open_regular(target) as file:
        if _SECRET.search(as_utf8(file.read(MAX_METADATA_BYTES))):
            raise SourceError(f"{path} holds keys, which must not ship.", "Move it away.")


def _is_doubtful(name: str) -> bool:
    return _LEGAL_FILE.fullmatch(name) is not None and not is_legal_text(name)


def write_side_files(
    gathered: Path, package: Path, config_fields: dict[str, Any], manifest: Manifest
) -> None:
    copy_side_files(gathered, package, with_tokenizer=True)
    # A name that transformers lacks keeps tools from building the stock class from the config.
    config = {
        **config_fields,
        "architectures": ["SemiOpenModel"],
        "auto_map": {"AutoModelForCausalLM": f"{Path(STUB_FILE).stem}.SemiOpenModel"},
    }
    for points_elsewhere in ("transformers_weights", "configuration_files", "_name_or_path"):
        config.pop(points_elsewhere, None)
    (package / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
    (package / STUB_FILE).write_text(_STUB_CODE, "utf-8")
    (package / CARD_FILE).write_text(_card(gathered / CARD_FILE, manifest), "utf-8")


def _card(path: Path, manifest: Manifest) -> str:
    audit = "This package has not been audited against distillation."
    if manifest.audit:
        audit = "`semiopen inspect` shows its audit against distillation."
    notice = _NOTICE.format(sealed=manifest.sealed_layers, total=manifest.total_layers, audit=audit)
    if not path.is_file():
        return notice
    card = path.read_text("utf-8-sig", errors="replace")
    # The hub reads metadata only from the very top of the card.
    metadata = re.match(r"---\n.*?\n---(\n|\Z)", card, re.DOTALL)
    top = metadata.group() if metadata else ""
    return f"{top.rstrip()}\n\n{notice}\n---\n\n{card[len(top) :].lstrip()}".lstrip()
