"""The ways in which transformers would send a stitched model's weights somewhere unfit."""

import functools
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from semiopen.formats.errors import SealedError, SemiOpenError
from semiopen.runtime.compat.transformers import saves_only_its_adapter
from semiopen.runtime.guards.hooks import intercept
from semiopen.runtime.hub.endpoint import HubAccess, client_failures
from semiopen.runtime.stitching.proxies import holds_proxy


def require_private_repo(repo_id: str, token: str | bool | None) -> None:
    """Creates it if need be. A repo that exists keeps its visibility, and some hubs ignore ours."""
    from huggingface_hub import HfApi

    access = HubAccess.resolve(None, token)
    api = HfApi(**access.client_options)
    try:
        with access.confined():
            created = api.create_repo(repo_id, private=True, exist_ok=True)
            is_private = api.model_info(created.repo_id).private
    except client_failures() as error:
        raise SemiOpenError(f"Nothing was pushed to {repo_id}: {access.describe(error)}.") from None
    if is_private is not True:
        raise SemiOpenError(
            f"{repo_id} is not private on {access.endpoint}, and this would publish the vendor's "
            "package there.",
            "Make it private, or if your licence allows that, pass private=False.",
        )


def keep_parts_from_being_saved(model: Any) -> None:
    """Its own inner models, and any stock model that is later built around one of them."""
    for part in model.modules():
        if part is not model and isinstance(part, PreTrainedModel):
            intercept(part, "save_pretrained", _save_only_an_adapter)
    _watch_for_wrappers()


@functools.cache
def _watch_for_wrappers() -> None:
    # A module is not told when it is given to another, and only this hook of torch's sees that.
    nn.modules.module.register_module_module_registration_hook(_on_adoption)


def _on_adoption(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    is_stock = getattr(type(parent), "save_pretrained", None) is PreTrainedModel.save_pretrained
    if is_stock and child is not None and holds_proxy(child):
        intercept(parent, "save_pretrained", _save_only_an_adapter)


def _save_only_an_adapter(model: nn.Module, save: Any, *args: Any, **options: Any) -> Any:
    if saves_only_its_adapter(model):
        return save(model, *args, **options)
    raise SealedError(
        "This cannot be saved as a stock model: loaders would run it with random bottom layers.",
        "Save the whole model that SemiOpenModel loaded, and any head of your own beside it.",
    )
