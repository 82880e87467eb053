"""SemiOpenModel: a package's open layers, stitched to an enclave that runs the sealed ones."""

import functools
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

from transformers import PreTrainedConfig, PreTrainedModel

from semiopen.formats.derived import DerivedPackage, open_derived
from semiopen.formats.errors import IntegrityError, SealedError, SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.manifest import Manifest
from semiopen.formats.package import SignedPackage, open_package
from semiopen.formats.shard import RESERVED_PREFIX
from semiopen.runtime.access import Access, shared_client
from semiopen.runtime.adapters import AdapterGuard
from semiopen.runtime.enclave.torch_engine.anatomy import build_config, causal_lm_class, find_stack
from semiopen.runtime.hub import HUB_OPTIONS, package_folder
from semiopen.runtime.options import (
    checked_derived_config,
    refuse_other_weights,
    with_checked_config,
)
from semiopen.runtime.origin import Origin
from semiopen.runtime.output_cache import OutputCache, open_store
from semiopen.runtime.provenance import Provenance
from semiopen.runtime.saving import refuse_other_layouts, refuse_package, save_derived
from semiopen.runtime.stem import Stem, has_other_values, untie_head
from semiopen.runtime.stitching import Stitch, stitch
from semiopen.runtime.verification import (
    Signer,
    check_signer,
    is_allowed,
    require_allowed,
    unchecked_signer,
)


class SemiOpenModel:
    """Loads a package. The result is an instance of this class and of the stock model's."""

    _sealed_layers: ClassVar[int]
    _stitch: Stitch
    _stem: Stem
    _origin: Origin
    config: PreTrainedConfig
    semiopen_manifest: Manifest

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        if type(self) is SemiOpenModel:
            raise SemiOpenError("A SemiOpenModel is made only by SemiOpenModel.from_pretrained.")
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        self._stitch = stitch(self, self._sealed_layers)
        self._adapters = AdapterGuard(self, self._sealed_layers)
        stock: Any = super()
        for part in stock.modules():
            if part is not self and isinstance(part, PreTrainedModel):
                vars(part)["save_pretrained"] = _refuse_to_save_a_part
        # The index lists the shard, so that stock loaders fail. This one passes over it.
        self._keys_to_ignore_on_load_unexpected: set[str] = {
            *self._keys_to_ignore_on_load_unexpected,
            re.escape(RESERVED_PREFIX),
            self._adapters.sealed_name.pattern,
        }

    @classmethod
    def from_pretrained(
        cls,
        path_or_repo_id: StrPath,
        enclave: StrPath | Sequence[StrPath] | None = None,
        license: StrPath | None = None,
        vendor_key: StrPath | None = None,
        allow_derived: bool = False,
        *,
        allow_other_package: bool = False,
        output_cache: int | str | None = None,
        output_cache_dir: StrPath | None = None,
        **hf_options: Any,
    ) -> Any:
        """Verify a package, reach its enclave and return the stitched model.

        `enclave` is a running enclave's connection file, or several. With none, a simulated one
        is started, under the `license` file or from this machine's key store. `vendor_key` is the
        vendor's public key file. `allow_derived` accepts a fine-tune that someone else saved.
        `allow_other_package` accepts an adapter or checkpoint that was tuned on another package.
        `output_cache`, a size such as "2GB", keeps the enclave's outputs for later epochs.
        `hf_options`, such as `dtype` and `device_map`, go to transformers; `revision`, `token`,
        `endpoint`, `cache_dir` and `local_files_only` go to the hub. docs/loading.md and
        docs/fine-tuning.md have the details.
        """
        refuse_other_weights(hf_options)
        store = open_store(output_cache, output_cache_dir)
        # AutoModelForCausalLM, given an adapter's folder, passes it here beside its base.
        adapter_options = dict(hf_options.pop("adapter_kwargs", None) or {})
        adapter = adapter_options.pop("_adapter_model_path", None)
        hub_options = {name: hf_options.pop(name, None) for name in HUB_OPTIONS}
        subfolder = hf_options.pop("subfolder", None) or ""

        def admit(package: SignedPackage) -> tuple[Signer, Access]:
            return check_signer(package, vendor_key), Access.resolve(package, enclave, license)

        package = open_package(
            package_folder(path_or_repo_id, hub_options, subfolder, before_download=admit)
        )
        signer, access = admit(package)
        if hf_options.get("_from_auto") and not access.names_signer:
            # A tool is rebuilding a model from its path alone, as TRL does for a reference.
            access = Access.in_use(package) or access
        derived = open_derived(package)
        if derived:
            require_allowed(derived, allow_derived)
        if signer == "unchecked" and not access.names_signer:
            warnings.warn(unchecked_signer(package), SemiOpenWarning, stacklevel=2)

        # An enclave authenticates all that it reads, so it may start while the files are hashed.
        with shared_client(package, access) as client:
            (derived or package).require_intact()
            origin = Origin(package, derived)
            model, loading_info = _load_open_layers(origin, derived, hf_options)
            model._stitch.boundary = client
            model._stitch.package_id = package.manifest.package_id
            if store is not None:
                model._stitch.outputs = OutputCache(store, package.manifest_sha256, model.config)
            model._origin, model.semiopen_manifest = origin, package.manifest
            model._adapters.provenance = Provenance(
                package.manifest, is_allowed(allow_other_package, "SEMIOPEN_ALLOW_OTHER_PACKAGE")
            )
            if not user_path(path_or_repo_id).is_dir():
                model.name_or_path = model.config.name_or_path = str(path_or_repo_id)
            if adapter is not None:
                model.load_adapter(adapter, adapter_kwargs=adapter_options)
        return (model, loading_info) if hf_options.get("output_loading_info") else model

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Called on the package's stub by AutoModelForCausalLM. There is nothing to record."""

    def save_pretrained(
        self, save_directory: StrPath, is_main_process: bool = True, *args: Any, **options: Any
    ) -> None:
        """Write a derived package, or just the adapter if transformers has attached one."""
        stock: Any = super()

        def save_stock(folder: StrPath) -> None:
            # Stock saving puts the stock class's name here, and TRL would then build that.
            architectures = self.config.architectures
            try:
                stock.save_pretrained(folder, is_main_process, *args, **options)
            finally:
                self.config.architectures = architectures

        if getattr(self, "_hf_peft_config_loaded", False):
            refuse_package(user_path(save_directory))
            save_stock(save_directory)
            return
        refuse_other_layouts(options)
        options["save_original_format"] = False  # Trainer resumes by the model's own names.
        if stock.should_save_on_this_rank(is_main_process):
            save_derived(self, self._origin, self._stem, user_path(save_directory), save_stock)
        else:
            save_stock(save_directory)  # Writes nothing, but may have shards to contribute.

    def load_adapter(
        self,
        peft_model_id: StrPath | None = None,
        adapter_name: str | None = None,
        peft_config: Any = None,
        adapter_state_dict: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        hub_options = {
            "local_files_only": options.get("local_files_only", False),
            **(options.get("download_kwargs") or {}),
            **(options.get("adapter_kwargs") or {}),
        }
        self._adapters.check_before_loading(
            peft_model_id, peft_config, adapter_state_dict, hub_options
        )
        stock: Any = super()
        return stock.load_adapter(
            peft_model_id, adapter_name, peft_config, adapter_state_dict, *args, **options
        )

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, **_: Any
    ) -> Any:
        size = self.config.vocab_size
        if new_num_tokens not in (None, size) or size % (pad_to_multiple_of or 1):
            raise SealedError(
                f"The embedding cannot be resized from {size:,}: the enclave runs its own copy.",
                "Reuse tokens that the vocabulary already has.",
            )
        stock: Any = super()
        return stock.get_input_embeddings()

    def init_continuous_batching(self, *args: Any, **options: Any) -> Any:
        raise SealedError(
            "Continuous batching cannot be used: the enclave does not read a paged cache.",
            "Call generate with a padded batch, or serve without --continuous-batching.",
        )

    def __setattr__(self, name: str, value: Any) -> None:
        # PEFT sets this once it has put its modules in, and removes it when it takes them out.
        if name == "peft_config":
            self._stem.check(find_stack(self).owner, is_training=False)
            self._adapters.attach(value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "peft_config":
            self._adapters.configs = {}
        super().__delattr__(name)


def _refuse_to_save_a_part(*args: Any, **options: Any) -> None:
    raise SealedError(
        "This part cannot be saved alone: stock loaders would run it with random bottom layers.",
        "Save the whole model.",
    )


@functools.cache
def _stitched_class(stock: Any, depth: int) -> Any:
    # transformers and Trainer look things up by class name, so it stays the stock one. These
    # methods judge a class by the module it comes from, so the stock class answers for it.
    delegated = (
        "is_custom_code",
        "_can_set_attn_implementation",
        "_can_set_experts_implementation",
    )
    namespace = {name: getattr(stock, name) for name in delegated}
    return type(
        stock.__name__,
        (SemiOpenModel, stock),
        {**namespace, "__module__": __name__, "_sealed_layers": depth},
    )


def _load_open_layers(
    origin: Origin, derived: DerivedPackage | None, options: dict[str, Any]
) -> tuple[Any, Any]:
    manifest = origin.manifest
    if derived:
        own = checked_derived_config(derived)
    else:
        own = build_config(json.loads(origin.vendor_config))
    options = with_checked_config(own, options)
    # The files hold no head of its own, so it is loaded tied and parted afterwards.
    unties = _is_tied(own) and not _is_tied(options["config"])
    if unties:
        options["config"].tie_word_embeddings = True
    stitched = _stitched_class(causal_lm_class(own), manifest.sealed_layers)
    model, info = super(SemiOpenModel, stitched).from_pretrained(
        str(origin.folder), **options | {"output_loading_info": True, "trust_remote_code": False}
    )
    if unfilled := sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}):
        raise IntegrityError(f"The package has no weights that fit {', '.join(unfilled[:3])}.")
    # After loading, which undoes any earlier freeze.
    model._stem = Stem(model, manifest.stem_tensors)
    # Another shard could hold it too, under a name that transformers would take for the same.
    if derived and any(
        has_other_values(model.get_parameter_or_buffer(name), origin.stem_tensor(signed))
        for signed, name in model._stem.names.items()
    ):
        raise IntegrityError(f"In {origin.folder}: the input embedding is not the vendor's.")
    if unties:
        untie_head(model)
    return model, info


def _is_tied(config: PreTrainedConfig) -> bool:
    return bool(getattr(config, "tie_word_embeddings", False))
