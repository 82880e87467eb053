"""What a file in a model's folder is, going by its path within that folder."""

import re
from pathlib import Path, PurePosixPath

TOKENIZER_SETTINGS = "tokenizer_config.json"

_VOCABULARY_PATTERNS = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",  # For one version of transformers.
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "tekken.json",
    "tiktoken.model",
    "vocab.json",
    "vocab.txt",
    "spiece.model",
    "spm.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    TOKENIZER_SETTINGS,  # A tokenizer of bytes has nothing else.
)
_TOKENIZER_PATTERNS = (
    *_VOCABULARY_PATTERNS,
    "merges.txt",
    "bpe.codes",
    "emoji.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
# What to ask a hub for by name, where it cannot list a repo.
USUAL_TOKENIZER_FILES = tuple(name for name in _TOKENIZER_PATTERNS if "*" not in name)
USUAL_LOADER_FILES = (
    *USUAL_TOKENIZER_FILES,
    *("semiopen-derived.json", "model.safetensors", "adapter_config.json"),
    "generation_config.json",
)

_TERMS = (
    r"licen[cs]e|notice|copying|copyright|eula|patent|(acceptable[-_ ])?use[-_ ]policy"
    r"|terms([-_ ](of[-_ ](use|service)|and[-_ ]conditions))?"
)
# Narrow, since license-acme.txt may be a customer's licence, and LICENSE.bin a checkpoint.
_LEGAL_TEXT = re.compile(
    rf"((model|code|weights|third[-_ ]?party)[-_ ]?)?({_TERMS})s?"
    r"([-_.](model|code|weights|apache|mit|[\d.]*\d))*(\.(txt|md|rst|pdf|html))?",
    re.IGNORECASE,
)
_SYSTEM_LITTER = re.compile(
    r"""(.*/)? ( \.DS_Store | \._[^/]* | Thumbs\.db | [Dd]esktop\.ini | \.directory
               | [^/]+:Zone\.Identifier | (__MACOSX | __pycache__) (/.*)? )""",
    re.VERBOSE | re.DOTALL,
)
_EDITORS_LITTER = re.compile(
    r"(.*/)?(\.#[^/]*|\.[^/]+\.sw[op]|\.nfs\w+|\.ipynb_checkpoints(/.*)?)", re.DOTALL
)
_LOADER_FOLDERS = ("additional_chat_templates", "custom_generate")
_LOADER_FILE = re.compile(
    r""".*\.(safetensors|gguf|distcp|py|jinja|model|tiktoken|index\.json)
      | (pytorch_model|adapter_model)([-.].*)?\.bin
      | ((adapter|generation|quant|tokenizer|.*processor).*)?config\.json
      | tokenizer.*\.(json|model\..*) | semiopen-derived\.json | \.metadata""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_DEEPSPEED_SCRIPT = "zero_to_fp32.py"  # Left in every checkpoint, and imported by nothing.
_WEIGHTS = re.compile(
    r"""(?!(.*/)?training_args\.bin$) .*\.
      ( safetensors | bin | pt | pth | ckpt | distcp | gguf | ggml | llamafile | h5 | keras | ot
      | msgpack | onnx | onnx[._]data | npz | npy | pkl | pb | tflite | mlmodel | nemo | pdparams
      | engine | zip | tar | tgz | tar\.\w+ | 7z
      ) ([.-](part|data|split)[\w-]*)?""",
    re.VERBOSE | re.IGNORECASE,
)


def is_tokenizer_file(name: str) -> bool:
    return _matches(name, _TOKENIZER_PATTERNS)


def has_tokenizer(folder: Path) -> bool:
    """With no vocabulary, transformers makes an empty tokenizer and does not complain."""
    return any(path.is_file() for pattern in _VOCABULARY_PATTERNS for path in folder.glob(pattern))


def is_legal_text(name: str) -> bool:
    return _LEGAL_TEXT.fullmatch(name) is not None


def may_be_legal_text(name: str) -> bool:
    return re.search(_TERMS, name, re.IGNORECASE) is not None


def may_be_weights(name: str) -> bool:
    """Archives count, since they may hold some."""
    return _WEIGHTS.fullmatch(name) is not None


def is_litter(name: str) -> bool:
    """Whether an operating system or an editor left it there unasked."""
    return is_disposable(name) or _EDITORS_LITTER.fullmatch(name) is not None


def is_disposable(name: str) -> bool:
    """Litter that holds none of anyone's work, as an editor's may."""
    return _SYSTEM_LITTER.fullmatch(name) is not None


def loader_would_read(name: str) -> bool:
    """Whether a file at this path fails a package's check unless it is signed."""
    top, slash, _ = name.partition("/")
    if is_tokenizer_file(name):
        return True  # Even macOS's "._" twin of a template, which AutoTokenizer takes for one.
    if is_litter(name) or name == _DEEPSPEED_SCRIPT:
        return False
    return bool(slash and top in _LOADER_FOLDERS) or bool(
        _LOADER_FILE.fullmatch(top) or is_tokenizer_file(top.lower())
    )


def loadable_files(folder: Path) -> list[str]:
    paths = list(folder.iterdir())
    for name in _LOADER_FOLDERS:
        paths += [path for path in (folder / name).rglob("*") if not path.is_dir()]
    names = (path.relative_to(folder).as_posix() for path in paths)
    return sorted(filter(loader_would_read, names))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(PurePosixPath("/", name).match(f"/{pattern}") for pattern in patterns)
