"""What semiopen relies on in peft beyond its public interface."""

from dataclasses import dataclass
from typing import Any

# peft sets this on a model once it has put its modules in, and deletes it when it takes them out.
# The value is peft's own dict of configs, to which it adds later adapters unannounced.
CONFIGS_ATTRIBUTE = "peft_config"


def add_when_saved(config: Any, entries: dict[str, Any]) -> None:
    """Have an adapter's config write these in `auto_mapping`, since peft drops unknown fields.

    They are added only in the file, which leaves the config object free to be used elsewhere.
    """
    config.save_pretrained = _AddingSave(config, entries)


@dataclass(frozen=True, eq=False, repr=False)
class _AddingSave:
    config: Any
    entries: dict[str, Any]

    def __call__(self, save_directory: str, **options: Any) -> None:
        mapping = options.get("auto_mapping_dict") or self.config.auto_mapping or {}
        options["auto_mapping_dict"] = {**mapping, **self.entries}
        type(self.config).save_pretrained(self.config, save_directory, **options)
