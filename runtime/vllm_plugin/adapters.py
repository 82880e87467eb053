"""Refusing a request whose adapter reaches into the seal. vLLM would skip that part in silence."""

import functools
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors
import torch
from vllm.lora.utils import get_adapter_absolute_path

from semiopen.formats.documents import parse_json_object
from semiopen.formats.environment import is_switched_on
from semiopen.formats.errors import SealedError, SemiOpenError, SourceError, WrongPackageError
from semiopen.runtime.tuning.adapters import AdapterRules
from semiopen.runtime.tuning.provenance import Provenance
from semiopen.runtime.vllm_plugin.stored import StoredModel

_CONFIG_FILE = "adapter_config.json"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.pt")
_REMEMBERED = 4096


class Adapters:
    def __init__(self, stored: StoredModel) -> None:
        self._stored = stored
        self._folder_of = functools.lru_cache(_REMEMBERED)(get_adapter_absolute_path)
        self._check_once = functools.lru_cache(_REMEMBERED)(self._check_files)

    def check(self, request: Any) -> None:
        """Again whenever its files change, since vLLM may drop an adapter and load it anew."""
        try:
            folder = Path(self._folder_of(request.lora_path))
            weights = next(filter(Path.is_file, map(folder.joinpath, _WEIGHT_FILES)), None)
            files = folder / _CONFIG_FILE, weights or folder / _WEIGHT_FILES[0]
            self._check_once(*files, tuple(file.stat().st_ctime_ns for file in files))
        except WrongPackageError as error:
            hint = "Serve the package that it was tuned on, or set SEMIOPEN_ALLOW_OTHER_PACKAGE=1."
            raise WrongPackageError(error.message, hint) from None
        except SemiOpenError:
            raise
        except Exception as error:  # One user's files must not stop everyone's scheduler.
            raise SourceError(
                f"The adapter {request.lora_name} cannot be read ({type(error).__name__}).",
                f"Its folder must hold {_CONFIG_FILE} and {_WEIGHT_FILES[0]}, as PEFT saves them.",
            ) from error

    def _check_files(self, config: Path, weights: Path, _changed_at: object) -> None:
        fields, names = parse_json_object(config.read_bytes(), config.name), _tensor_names(weights)
        allows_others = is_switched_on("SEMIOPEN_ALLOW_OTHER_PACKAGE")
        provenance = Provenance(self._stored.manifest, allows_others)
        rules = AdapterRules(self._stored.skeleton.stack, provenance)
        rules.check_config(SimpleNamespace(**fields))
        rules.check_names(names)
        for module in (name.rpartition(".")[0] for name in self._stored.stem_names()):
            # The bare model's names lack the first part. PEFT also saves plain copies of these.
            part = f".{module.partition('.')[2]}."
            if any(part in f".{name}" and "lora_" in name for name in names):
                raise SealedError(
                    f"{module} cannot be adapted: the enclave runs its own copy.",
                    "Train the adapter without that module in target_modules.",
                )


def _tensor_names(path: Path) -> list[str]:
    if path.suffix != ".safetensors":
        return list(torch.load(path, "meta", weights_only=True))
    with safetensors.safe_open(path, "pt") as file:
        return list(file.keys())
