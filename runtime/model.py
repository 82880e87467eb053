"""SemiOpenModel: a package's open layers, stitched to an enclave that runs the sealed ones."""

import functools
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar, NoReturn

from transformers import PreTrainedConfig

from semiopen.formats.errors import IntegrityError, SealedError, SemiOpenError, SemiOpenWarning
from semiopen.formats.files import StrPath, user_path
from semiopen.formats.manifest import Manifest
from semiopen.formats.package import CONFIG_FILE, SignedPackage, open_package
from semiopen.formats.shard import RESERVED_PREFIX
from semiopen.runtime.access import Access, connect_or_forget, shared_client
from semiopen.runtime.enclave.torch_engine.anatomy import build_config, causal_lm_class, find_stack
from semiopen.runtime.enclave.torch_engine.skeleton import KeyMap
from semiopen.runtime.hub import HUB_OPTIONS, package_folder
from semiopen.runtime.options import refuse_other_weights, with_checked_config
from semiopen.runtime.stitching import Stitch, stitch
from semiopen.runtime.verification import check_signer, unchecked_signer


class SemiOpenModel:
    """Loads a package. The result is an instance of this class and of the stock model's."""

    _sealed_layers: ClassVar[int]
    _stitch: Stitch
    semiopen_manifest: Manifest

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        if type(self) is SemiOpenModel:
            raise SemiOpenError("A SemiOpenModel is made only by SemiOpenModel.from_pretrained.")
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        self._stitch = stitch(self, self._sealed_layers)
        # The index lists the shard, so that stock loaders fail. This one passes over it.
        stack_name = find_stack(self).path.rpartition(".")[2]
        indexes = "|".join(map(str, range(self._sealed_layers)))
        self._keys_to_ignore_on_load_unexpected: set[str] = {
            *self._keys_to_ignore_on_load_unexpected,
            re.escape(RESERVED_PREFIX),
            rf"(^|\.){stack_name}\.({indexes})\.",
        }

    @classmethod
    def from_pretrained(
        cls,
        path_or_repo_id: StrPath,
        enclave: StrPath | Sequence[StrPath] | None = None,
        license: StrPath | None = None,
        vendor_key: StrPath | None = None,
        allow_derived: bool = False,
        **hf_options: Any,
    ) -> Any:
        """Verify a package, reach its enclave and return the stitched model.

        `enclave` is a running enclave's connection file, or several. With none, a simulated one
        is started, under the `license` file or from this machine's key store. `vendor_key` is the
        vendor's public key file. `hf_options`, such as `dtype` and `device_map`, go to
        transformers; `revision`, `token`, `endpoint`, `cache_dir` and `local_files_only` go to the
        hub. docs/loading.md and docs/hub.md have the details.
        """
        refuse_other_weights(hf_options)
        hub_options = {name: hf_options.pop(name, None) for name in HUB_OPTIONS}
        subfolder = hf_options.pop("subfolder", None) or ""
        package = open_package(
            package_folder(
                path_or_repo_id,
                hub_options,
                subfolder,
                before_download=lambda signed: check_signer(signed, vendor_key),
            )
        )
        signer = check_signer(package, vendor_key)
        access = Access.resolve(package, enclave, license)
        package.require_intact()
        if signer == "unchecked" and not access.names_signer:
            warnings.warn(unchecked_signer(package), SemiOpenWarning, stacklevel=2)

        client = shared_client(package, access)
        model, loading_info = _load_open_layers(package, hf_options)
        connect_or_forget(client)
        model._stitch.boundary = client
        model._stitch.package_id = package.manifest.package_id
        model.semiopen_manifest = package.manifest
        if not user_path(path_or_repo_id).is_dir():
            model.name_or_path = model.config.name_or_path = str(path_or_repo_id)
        return (model, loading_info) if hf_options.get("output_loading_info") else model

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Called on the package's stub by AutoModelForCausalLM. There is nothing to record."""

    def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SealedError(
            "This model cannot be saved: stock loaders would run the folder with random bottom "
            "layers.",
            "Save an adapter, or the state_dict, and apply it to the package.",
        )

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SealedError(
            "The embedding cannot be resized: the enclave runs its own copy.",
            "Reuse a token that the vocabulary already has.",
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


def _load_open_layers(package: SignedPackage, options: dict[str, Any]) -> tuple[Any, Any]:
    manifest = package.manifest
    signed = build_config(json.loads((package.folder / CONFIG_FILE).read_bytes()))
    stitched = _stitched_class(causal_lm_class(signed), manifest.sealed_layers)
    model, info = super(SemiOpenModel, stitched).from_pretrained(
        str(package.folder),
        **with_checked_config(signed, options)
        | {"output_loading_info": True, "trust_remote_code": False},
    )
    if unfilled := sorted({*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])}):
        raise IntegrityError(f"The package has no weights that fit {', '.join(unfilled[:3])}.")
    # The enclave runs its own copy of these, so training them would only let the two drift apart.
    stem = set(map(KeyMap(model).target, manifest.stem_tensors))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in stem:
            parameter.requires_grad_(False)
    model.register_load_state_dict_pre_hook(functools.partial(_refuse_other_stem, stem))
    return model, info


def _refuse_other_stem(
    stem: set[str | None], model: Any, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    frozen = {id(parameter) for name, parameter in parameters.items() if name in stem}
    for name, parameter in parameters.items():
        given = state.get(prefix + name)
        if (
            id(parameter) in frozen
            and given is not None
            and not given.to(parameter).equal(parameter)
        ):
            raise SealedError(
                f"{name} cannot take other values: the enclave runs its own copy.",
                "Leave it out, and load with strict=False.",
            )
