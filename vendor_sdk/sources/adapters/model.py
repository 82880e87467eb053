"""An adapter and its base, as one model that is read like any other."""

import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from semiopen.formats.errors import SemiOpenError, SemiOpenWarning, SourceError
from semiopen.formats.files import StrPath
from semiopen.formats.package.signed import CONFIG_FILE
from semiopen.runtime.architecture.stack import build_config
from semiopen.runtime.hub.options import Hub
from semiopen.vendor_sdk.compat.peft import SETTINGS_FILE, WEIGHT_FILES
from semiopen.vendor_sdk.plain_files.card import note_merged, note_text_only
from semiopen.vendor_sdk.sources import tokenizer_files
from semiopen.vendor_sdk.sources.adapters import side_files
from semiopen.vendor_sdk.sources.adapters.merging import Merge
from semiopen.vendor_sdk.sources.adapters.places import Places
from semiopen.vendor_sdk.sources.adapters.settings import LoraSettings, read_settings, unmergeable
from semiopen.vendor_sdk.sources.checkpoint import (
    Checkpoint,
    SourceModel,
    holds_a_model,
    locate,
    read_model,
    without_training_prefixes,
    write_config,
)
from semiopen.vendor_sdk.sources.failures import refusing_failures
from semiopen.vendor_sdk.sources.location import Location, is_folder, split_revision
from semiopen.vendor_sdk.sources.weight_files import Computed, open_weights

_GIVE_THE_BASE = "Give the plaintext model that it was trained on as --base."


@dataclass(frozen=True, kw_only=True)
class AdaptedModel(SourceModel):
    """The location and the weight files are the adapter's, and the config is the base's."""

    base: SourceModel
    settings: LoraSettings

    @property
    def layout(self) -> str:
        return self.base.layout

    @property
    def weight_bytes(self) -> int:
        return self.base.weight_bytes + super().weight_bytes

    @property
    def text_bytes(self) -> int:
        return self.base.text_bytes

    @property
    def download_bytes(self) -> int:
        return self.base.download_bytes + super().download_bytes

    @property
    def download_folder(self) -> Path:
        return self.base.download_folder if self.base.download_bytes else self.location.folder

    @contextmanager
    def open(self) -> Iterator[Checkpoint]:
        with ExitStack() as stack:
            location, computed = self.location, Computed()
            (name,) = location.fetch(self.weight_files)
            location.keep_for_offline_use(has_weights=True)
            saved = without_training_prefixes(open_weights(location.folder / name, stack, computed))
            base = stack.enter_context(self.base.open())
            with refusing_failures(base.config, "its adapter cannot be matched to it"):
                # Each has its own cache, since a merged tensor reads others while it is made.
                places = Places(base.config, base.tensors, Computed())
                merge = Merge(location.label, self.settings, places, self.wrapper)
                merge.read(saved)
                tensors, fields = merge.result(base.config_fields, Computed())
            if merge.left_out:
                warnings.warn(
                    f"{len(merge.left_out)} tensors of the adapter, such as {merge.left_out[0]}, "
                    "are for parts that a text model lacks, and are left out.",
                    SemiOpenWarning,
                    stacklevel=3,
                )
            left_out = base.tower_tensors + merge.left_out
            config = build_config(fields)
            yield Checkpoint(
                self.side_files, location.source, fields, config, tensors, left_out, base
            )


@contextmanager
def read_adapter(
    location: Location, hub: Hub, trust_remote_code: bool, base: StrPath | None
) -> Iterator[AdaptedModel]:
    label = location.label
    settings = read_settings(location.read_json(SETTINGS_FILE), label)
    if not (weights := location.look_for(WEIGHT_FILES)):
        raise SourceError(f"{label} has no {' or '.join(WEIGHT_FILES)}.", "Fetch all of it.")
    if base is None and holds_a_model(location):
        raise SourceError(
            f"{label} holds both an adapter and a whole model, which may have it merged already.",
            f"If so, remove {SETTINGS_FILE}. Otherwise give the base, which may be {label} "
            "itself, as --base.",
        )
    with ExitStack() as stack:
        found = _locate_base(label, settings, hub, base)
        try:  # Trusting an adapter is not trusting whichever base its config names.
            model = stack.enter_context(read_model(found, trust_remote_code and base is not None))
        except SemiOpenError as error:
            if base is None and "--trust-remote-code" in (error.hint or ""):
                hint = "If you trust the base too, name it as --base, with --trust-remote-code."
                raise SourceError(error.message, hint) from None
            raise
        if model.config_fields.get("quantization_config"):
            reason = f"its base {found.label} is quantised, so the sum could not be stored"
            raise unmergeable(label, reason, "Give the unquantised model as --base.")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="semiopen-")))
        if wrapper := model.wrapper:
            write_config(folder, found.read_json(CONFIG_FILE))
        else:
            shutil.copyfile(model.side_files / CONFIG_FILE, folder / CONFIG_FILE)
        side_files.gather(location, model.side_files, folder, trust_remote_code)
        note_merged(folder, settings.base_model_name_or_path)
        if wrapper:
            with tokenizer_files.without_processor(location, folder):
                write_config(folder, model.config_fields)
            note_text_only(folder, wrapper.towers)
        location.keep_for_offline_use(has_weights=False)
        yield AdaptedModel(
            *(location, folder, model.config_fields, model.config, weights[:1], SETTINGS_FILE),
            wrapper=wrapper,
            base=model,
            settings=settings,
        )


def _locate_base(label: str, settings: LoraSettings, hub: Hub, given: StrPath | None) -> Location:
    """The hub's revision is the adapter's, so the base has its own."""
    name = settings.base_model_name_or_path
    if given is not None:
        name, revision = split_revision(given)
    elif not name:
        raise SourceError(f"The adapter {label} does not name its base.", _GIVE_THE_BASE)
    else:
        revision = settings.revision
    try:
        revision = None if given is None and is_folder(name) else revision
        found = locate(name, replace(hub, revision=revision))
    except SourceError as error:
        hint = " ".join(filter(None, [error.hint, _GIVE_THE_BASE * (given is None)]))
        raise SourceError(f"The base of {label} cannot be used. {error.message}", hint) from None
    except OSError as error:
        problem = f"The base of {label} cannot be used: {error.strerror}."
        raise SourceError(problem, _GIVE_THE_BASE) from None
    if SETTINGS_FILE in found.names and not holds_a_model(found):
        raise SourceError(
            f"The base of {label}, {name}, is an adapter too.",
            "Merge that one into its own base with PEFT, and give the result as --base.",
        )
    return found
