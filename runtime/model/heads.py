"""Loading a folder with another head than it was saved with. Only that head may start afresh."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import PreTrainedConfig

from semiopen.formats.errors import IntegrityError, SemiOpenError
from semiopen.formats.package.derived import AUTO_CLASSES, Head
from semiopen.runtime.architecture.heads import body_prefix, finds_body, no_such_head, weightless
from semiopen.runtime.architecture.stack import find_stack
from semiopen.runtime.compat.transformers import KeyMap

_TASK_HEADS = ("sequence-classification", "token-classification", "question-answering")


def checked_head(head: object) -> Head:
    if not isinstance(head, str) or head not in AUTO_CLASSES:
        raise SemiOpenError(
            f"There is no head {head!r}.", f"Give one of {', '.join(AUTO_CLASSES)}."
        )
    return head


def options_for_head(
    config: PreTrainedConfig, saved: Head, wanted: Head, stored_stem: Iterable[str]
) -> dict[str, Any]:
    """What transformers needs to be told, to fill the wanted model from the saved one's files."""
    options: dict[str, Any] = {}
    if wanted in _TASK_HEADS:
        options["ignore_mismatched_sizes"] = True  # `require_filled` judges them, and says why.
    if saved == wanted:
        return options
    before, after = weightless(config, saved), weightless(config, wanted)
    # The enclave runs the causal model's layers, so no other class may stand in for their owner.
    if type(find_stack(before).owner) is not type(find_stack(after).owner):
        raise no_such_head(config, wanted)
    if wanted == "causal-lm":
        _require_tied_head(after, saved)
    prefix, renames = body_prefix(before), {}
    if saved == "causal-lm":  # A checkpoint may hold a tied matrix under the head's name alone.
        keys, embedding = KeyMap(before), before.get_input_embeddings().weight
        own = next(name for name, tensor in before.named_parameters() if tensor is embedding)
        for name in stored_stem:
            if not (keys.target(name) or "").startswith(prefix):
                renames[f"^{re.escape(name)}$"] = own
    if prefix and not finds_body(after, prefix):  # Llama's for questions calls it "transformer".
        renames[f"^{re.escape(prefix)}"] = body_prefix(after)
    return options | ({"key_mapping": renames} if renames else {})


def _require_tied_head(causal: Any, saved: Head) -> None:
    if set(filter(_in_head(causal).match, causal.state_dict())) - {*causal.all_tied_weights_keys}:
        raise SemiOpenError(
            f"This fine-tune was saved from {AUTO_CLASSES[saved]}, so it has no output head "
            "with which to predict tokens.",
            f"Load it with that class, or with head={saved!r}.",
        )


def _in_head(model: Any) -> re.Pattern[str]:
    return re.compile(rf"(?!{re.escape(find_stack(model).path.partition('.')[0])}\.)")


def require_filled(
    model: Any, info: Mapping[str, Any], saved: Head, wanted: Head, may_resize: bool
) -> None:
    """`info` is transformers' account of the loading, which it has also reported to the user."""
    missing = set(info["missing_keys"])
    resized = {name: shapes for name, *shapes in info["mismatched_keys"]}
    unfilled = missing | resized.keys()
    if wanted in _TASK_HEADS:
        may_start_afresh = {*resized} if saved == wanted else unfilled
        unfilled = unfilled - {*filter(_in_head(model).match, may_start_afresh)}
    if unfilled:
        names = ", ".join(sorted(unfilled)[:3])
        raise IntegrityError(f"The package has no weights that fit {names}.")
    find_stack(model).refuse_unused(info["unexpected_keys"])
    if resized and not may_resize:
        name, (stored, needed) = min(resized.items())
        raise SemiOpenError(
            f"The saved {name} has shape {list(stored)}, and this model needs {list(needed)}.",
            "Keep the saved labels, or pass ignore_mismatched_sizes=True to start a new head.",
        )
