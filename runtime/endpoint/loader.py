"""Loading a package, or an adapter of one, for the server."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from semiopen.formats.errors import SourceError
from semiopen.formats.files import read_given
from semiopen.formats.package.file_kinds import has_tokenizer
from semiopen.runtime.endpoint.health import report_trouble
from semiopen.runtime.model.loading import SemiOpenModel, reuse_prefixes

_MAX_CONFIG_BYTES = 1 << 20


class PackageLoader:
    """Stands in for the server's own loader. A copy goes to each process that the server starts."""

    def __init__(self, stock: Any, health_folder: Path) -> None:
        self._stock, self.health_folder = stock, health_folder

    def load_config(self, name: str) -> Any:
        return self._stock.load_config(_adapted_model(name) or name)

    def load_processor(self, name: str) -> Any:
        base = _adapted_model(name)
        return self._stock.load_processor(base if base and not has_tokenizer(Path(name)) else name)

    def load_model_and_processor(
        self, name: str, on_progress: Callable[..., None] | None = None
    ) -> tuple[Any, Any]:
        base = _adapted_model(name)
        model, processor = self._stock.load_model_and_processor(base or name, on_progress)
        if base is not None:
            model.load_adapter(name)
            processor = self.load_processor(name)
        if isinstance(model, SemiOpenModel):
            report_trouble(self.health_folder, reuse_prefixes(model).trouble)
        return model, processor


def _adapted_model(name: str) -> str | None:
    """The server's name for the base, if `name` is a folder that holds only an adapter."""
    file = Path(name, "adapter_config.json")
    if not file.is_file() or Path(name, "config.json").exists():
        return None
    try:
        config = json.loads(read_given(file, _MAX_CONFIG_BYTES, "The adapter's config"))
        base, revision = config["base_model_name_or_path"], config.get("revision")
    except (ValueError, KeyError, TypeError):
        base = revision = None
    hint = f"Set base_model_name_or_path in {file} to the package's folder or repo."
    if not (base and isinstance(base, str)):
        raise SourceError(f"The adapter {name} does not name its package.", hint)
    if Path(base).is_dir():
        return base
    if base.count("/") != 1 or base.startswith(("/", ".")):
        raise SourceError(f"The adapter {name} was tuned on {base}, which is not here.", hint)
    return f"{base}@{revision}" if revision else base
