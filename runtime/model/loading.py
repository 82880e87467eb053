"""SemiOpenModel: a package's open layers, stitched to an enclave that runs the sealed ones."""

import functools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from semiopen.formats.environment import is_switched_on
from semiopen.formats.errors import (
    EnclaveError,
    IntegrityError,
    SealedError,
    SemiOpenError,
)
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.package.derived import Head
from semiopen.formats.package.manifest import Manifest
from semiopen.formats.package.shard import RESERVED_PREFIX
from semiopen.runtime.architecture.heads import stock_class
from semiopen.runtime.architecture.layer_output import expects_tuple, token_shape
from semiopen.runtime.architecture.stack import build_config, find_stack
from semiopen.runtime.client.calls import Boundary
from semiopen.runtime.client.sequences.boundary import ReusingBoundary
from semiopen.runtime.compat.peft import CONFIGS_ATTRIBUTE
from semiopen.runtime.compat.transformers import (
    JUDGED_BY_MODULE,
    is_from_auto_class,
    saves_only_its_adapter,
    skip_when_loading,
    take_adapter,
)
from semiopen.runtime.guards.media import guarded_generate
from semiopen.runtime.guards.stem import Stem, untie_head
from semiopen.runtime.hub.options import Hub
from semiopen.runtime.model.direct_calls import always_hooked
from semiopen.runtime.model.heads import checked_head, options_for_head, require_filled
from semiopen.runtime.output_cache.cache import OutputCache, Store, open_store
from semiopen.runtime.packages.config_rules import (
    checked_derived_config,
    refuse_other_weights,
    with_checked_config,
)
from semiopen.runtime.packages.opening import LoadOptions, OpenedPackage, open_for_use
from semiopen.runtime.packages.vendor_files import VendorFiles
from semiopen.runtime.stitching.stitch import Link, Stitch
from semiopen.runtime.tuning.adapters import AdapterGuard
from semiopen.runtime.tuning.provenance import Provenance
from semiopen.runtime.tuning.publishing import keep_parts_from_being_saved, require_private_repo
from semiopen.runtime.tuning.saving import refuse_other_layouts, refuse_package, save_derived


@dataclass(frozen=True)
class _Parts:
    """All that a stitched model is built from, beside its config."""

    link: Link
    vendor_files: VendorFiles
    provenance: Provenance


class SemiOpenModel:
    """A package's open layers, stitched to an enclave that runs the sealed ones.

    Make one with `from_pretrained`. It is also an instance of the stock model's class, so
    `generate`, Trainer and PEFT take it as they take that. Its `semiopen_manifest` describes the
    package, and its `semiopen_folder` is where the package's files are.
    """

    config: PreTrainedConfig
    semiopen_manifest: Manifest
    semiopen_folder: Path
    _head: Head | None = None  # Each stitched class has its own.

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        if type(self) is SemiOpenModel:
            raise SemiOpenError("A SemiOpenModel is made only by SemiOpenModel.from_pretrained.")
        if not (args and isinstance(parts := args[0], _Parts)):
            raise EnclaveError(
                "A model built from a config has no enclave.",
                "Load it with SemiOpenModel.from_pretrained, or copy one with copy.deepcopy.",
            )
        super().__init__(config, *args[1:], **kwargs)  # type: ignore[call-arg]
        self._vendor_files = files = parts.vendor_files
        self.semiopen_manifest, self.semiopen_folder = files.manifest, files.folder
        self._stem = Stem(files)
        self._stitch = Stitch(self, parts.link, self._stem)
        self._adapters = AdapterGuard(self, parts.provenance)
        keep_parts_from_being_saved(self)
        # The index lists the shard, so that stock loaders fail. This one passes over it.
        skip_when_loading(self, [re.escape(RESERVED_PREFIX), self._adapters.sealed_name.pattern])

    @classmethod
    def from_pretrained(
        cls,
        path_or_repo_id: StrPath,
        enclave: StrPath | Sequence[StrPath] | None = None,
        license: StrPath | None = None,
        vendor_key: StrPath | None = None,
        allow_derived: bool = False,
        *,
        head: Head | None = None,
        allow_other_package: bool = False,
        output_cache: int | str | None = None,
        output_cache_dir: StrPath | None = None,
        **hf_options: Any,
    ) -> Any:
        """Verify a package, reach its enclave and return the stitched model.

        Args:
            path_or_repo_id: The package's folder, or its repo on a hub.
            enclave: A running enclave's connection file, or several. With none, a simulated
                enclave is started, under `license` or from this machine's key store.
            license: The licence file. A client of a running enclave needs none.
            vendor_key: The file of the vendor's public key, which must have signed the package.
            allow_derived: Accept a fine-tune that someone else saved.
            head: What stands on the layers: "causal-lm", "bare" (nothing, as with AutoModel),
                "sequence-classification", "token-classification" or "question-answering".
                By default it is the head that the folder was saved with.
            allow_other_package: Accept an adapter or checkpoint tuned on another package.
            output_cache: A size such as "2GB", up to which the enclave's outputs are kept for
                later epochs.
            output_cache_dir: The folder that keeps those outputs. By default they stay in memory.
            **hf_options: Options of transformers' own `from_pretrained`, such as `dtype`,
                `device_map`, `revision` and `token`, and the hub's `endpoint`.
        """
        refuse_other_weights(hf_options)
        head = cls._head if head is None else checked_head(head)
        if head is None and is_from_auto_class(hf_options):
            head = "causal-lm"  # A stub names a head for every other auto class.
        store = open_store(output_cache, output_cache_dir)
        adapter, adapter_options = take_adapter(hf_options)
        package = open_for_use(
            path_or_repo_id,
            LoadOptions.read(enclave, license, vendor_key, allow_derived),
            Hub.take(hf_options),
            hf_options.pop("subfolder", None) or "",
        )
        allows_others = allow_other_package is True or is_switched_on(
            "SEMIOPEN_ALLOW_OTHER_PACKAGE"
        )
        # A tool may be rebuilding a model from its path alone, as TRL does for a reference.
        with package.connect(may_borrow=is_from_auto_class(hf_options)) as client:
            model, loading_info = cls._load(package, client, hf_options, store, allows_others, head)
            if not user_path(path_or_repo_id).is_dir():
                model.name_or_path = model.config.name_or_path = str(path_or_repo_id)
            if adapter is not None:
                model.load_adapter(adapter, adapter_kwargs=adapter_options)
        return (model, loading_info) if hf_options.get("output_loading_info") else model

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """An auto class calls this on a package's stub. There is nothing to record."""

    def save_pretrained(
        self, save_directory: StrPath, is_main_process: bool = True, *args: Any, **options: Any
    ) -> None:
        """Save a fine-tune: the open weights as they are now, with the vendor's sealed files.

        If transformers has attached an adapter to the model, only that adapter is saved.
        """
        stock: Any = super()

        def save_stock(folder: StrPath) -> None:
            # Stock saving puts the stock class's name here, and TRL would then build that.
            architectures = self.config.architectures
            try:
                stock.save_pretrained(folder, is_main_process, *args, **options)
            finally:
                self.config.architectures = architectures

        if saves_only_its_adapter(self):
            refuse_package(user_path(save_directory))
            save_stock(save_directory)
            return
        refuse_other_layouts(options)
        options["save_original_format"] = False  # Trainer resumes by the model's own names.
        if stock.should_save_on_this_rank(is_main_process):
            folder, head = user_path(save_directory), self._head or "causal-lm"
            save_derived(self, head, self._vendor_files, self._stem, folder, save_stock)
        else:
            save_stock(save_directory)  # Writes nothing, but may have shards to contribute.

    def push_to_hub(self, repo_id: str, *args: Any, **options: Any) -> Any:
        """Push as transformers does, but only to a private repo unless `private` is False."""
        is_adapter = saves_only_its_adapter(self)
        if options.get("private") is not False and not is_adapter:
            require_private_repo(repo_id, options.get("token"))
        stock: Any = super()
        return stock.push_to_hub(repo_id, *args, **options)

    def load_adapter(
        self,
        peft_model_id: StrPath | None = None,
        adapter_name: str | None = None,
        peft_config: Any = None,
        adapter_state_dict: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        """Load an adapter as transformers does, unless it would change a sealed layer."""
        peft_options = {
            "local_files_only": options.get("local_files_only", False),
            **(options.get("download_kwargs") or {}),
            **(options.get("adapter_kwargs") or {}),
        }
        self._adapters.check_before_loading(
            peft_model_id, peft_config, adapter_state_dict, peft_options
        )
        stock: Any = super()
        return stock.load_adapter(
            peft_model_id, adapter_name, peft_config, adapter_state_dict, *args, **options
        )

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
        **_: Any,
    ) -> Any:
        """Refuse any size but the present one, since the enclave runs its own embedding."""
        size = self.config.vocab_size
        wanted = size if new_num_tokens is None else new_num_tokens
        if wanted + -wanted % (pad_to_multiple_of or 1) != size:
            raise SealedError(
                f"The embedding cannot be resized from {size:,}: the enclave runs its own copy.",
                "Reuse tokens that the vocabulary already has.",
            )
        stock: Any = super()
        return stock.get_input_embeddings()

    def init_continuous_batching(self, *args: Any, **options: Any) -> Any:
        """Refuse, since the enclave does not read a paged cache."""
        raise SealedError(
            "Continuous batching cannot be used: the enclave does not read a paged cache.",
            "Call generate with a padded batch, or serve the package with vLLM.",
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == CONFIGS_ATTRIBUTE:
            self._stem.check(find_stack(self).owner, is_training=False)
            self._stem.allow_for_adapted_head(self)
            self._adapters.attach(value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == CONFIGS_ATTRIBUTE:
            self._adapters.configs = {}
            self._stem.note_adapters_gone(self)
        super().__delattr__(name)

    def _guard_stem(self, *, is_derived: bool) -> None:
        model: Any = self
        self._stem.freeze(model)
        # Another shard could hold it too, under a name that transformers would take for the same.
        if is_derived and self._stem.differs_from_the_vendors(model):
            raise IntegrityError(
                f"In {self.semiopen_folder}: the input embedding is not the vendor's."
            )
        if is_derived and getattr(model, "is_quantized", False):
            # Quantised weights load as they were stored, and the stem was stored as the vendor's.
            for tensor in map(model.get_parameter_or_buffer, self._stem.names.values()):
                tensor.data = tensor.data.to(self.config.dtype)

    @staticmethod
    def _load(
        package: OpenedPackage,
        boundary: Boundary,
        options: dict[str, Any],
        store: Store | None = None,
        allows_others: bool = False,
        head: Head | None = None,
    ) -> tuple[Any, Any]:
        """The model and transformers' loading info. The package's files must have been checked."""
        signed, derived, manifest = package.signed, package.derived, package.signed.manifest
        files = VendorFiles(signed, derived)
        vendors = build_config(json.loads(files.vendor_config))
        own = checked_derived_config(derived) if derived else vendors
        options = with_checked_config(own, options)
        head, may_resize = head or files.head, bool(options.get("ignore_mismatched_sizes"))
        if store is not None and head == "question-answering":
            raise SealedError(
                "output_cache cannot be used with this head: its loss reads the states at padding.",
                "Load it without output_cache.",
            )
        options |= options_for_head(own, files.head, head, files.stored_stem)
        # The files hold no head of its own, so it is loaded tied and parted afterwards.
        unties = head == "causal-lm" and _is_tied(own) and not _is_tied(options["config"])
        if unties:
            options["config"].tie_word_embeddings = True
        link = Link(
            boundary=boundary,
            depth=manifest.sealed_layers,
            returns_tuples=expects_tuple(vendors),
            # Finding it takes as long as building the model, so only where the vendor found need.
            token_shape=token_shape(vendors) if "streams" in manifest.needs else None,
            package_id=manifest.package_id,
            outputs=None if store is None else OutputCache(store, signed.manifest_sha256, own),
        )
        stock: Any = super(SemiOpenModel, _stitched_class(stock_class(own, head), head))
        model, info = stock.from_pretrained(
            str(files.folder),
            _Parts(link, files, Provenance(manifest, allows_others)),
            **options | {"output_loading_info": True, "trust_remote_code": False},
        )
        require_filled(model, info, files.head, head, may_resize)
        SemiOpenModel._guard_stem(model, is_derived=derived is not None)
        if unties:
            untie_head(model)
        return model, info


def reuse_prefixes(model: SemiOpenModel) -> ReusingBoundary:
    """For a model that holds conversations, each turn of which repeats those before it."""
    return model._stitch.reuse_prefixes(model.config)  # noqa: SLF001


@functools.cache
def _stitched_class(stock: Any, head: Head) -> Any:
    # transformers and Trainer look things up by class name, so it stays the stock one.
    answered_by_stock = {name: getattr(stock, name) for name in JUDGED_BY_MODULE}
    own = {"_head": head, "__module__": __name__, **guarded_generate(stock)}
    if head == "bare":
        own |= always_hooked(stock)
    return type(stock.__name__, (SemiOpenModel, stock), answered_by_stock | own)


def _is_tied(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))
