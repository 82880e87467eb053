"""The public surface as plain data: all that a program written against a release may use."""

import dataclasses
import importlib
import inspect

import click
import pydantic

import semiopen
from semiopen.cli import main

DOCUMENTED_ELSEWHERE = (
    "semiopen.vendor_sdk.samples.read_samples",
    "semiopen.vendor_sdk.samples.default_samples",
)


def describe():
    objects = {f"semiopen.{name}": getattr(semiopen, name) for name in semiopen.__all__}
    for path in DOCUMENTED_ELSEWHERE:
        module, _, name = path.rpartition(".")
        objects[path] = getattr(importlib.import_module(module), name)
    classes = {path: each for path, each in objects.items() if inspect.isclass(each)}
    functions = {path: each for path, each in objects.items() if path not in classes}
    for path, kind in classes.items():
        functions |= {f"{path}.{name}": method for name, method in _methods(kind)}
    return {
        "classes": {path: _class(kind) for path, kind in classes.items()},
        "functions": {path: _parameters(function) for path, function in functions.items()},
        "commands": dict(_commands(main, "semiopen")),
    }


def losses(released, now):
    """A sentence for each thing in one description that the other no longer offers."""
    found = [
        f"{name} is gone"
        for kind in ("classes", "functions", "commands")
        for name in released[kind].keys() - now[kind].keys()
    ]
    for kind, compare in (
        ("classes", _class_losses),
        ("functions", _function_losses),
        ("commands", _command_losses),
    ):
        for name in released[kind].keys() & now[kind].keys():
            found += [f"{name}: {loss}" for loss in compare(released[kind][name], now[kind][name])]
    return sorted(found)


def _own_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("semiopen")]


def _own_names(kind):
    names = {name for base in _own_bases(kind) for name in vars(base)}
    return sorted(name for name in names if not name.startswith(("_", "model_")))


def _methods(kind):
    for name in ["__init__", *_own_names(kind)]:
        member = getattr(kind, name, None)
        if inspect.isroutine(member) and getattr(member, "__module__", "").startswith("semiopen"):
            yield name, member


def _class(kind):
    attributes = set(_own_names(kind))
    if dataclasses.is_dataclass(kind):
        attributes |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, pydantic.BaseModel):
        attributes |= kind.model_fields.keys()
    public = {*semiopen.__all__, "Exception", "UserWarning"}
    bases = [base.__name__ for base in kind.__mro__[1:] if base.__name__ in public]
    return {"attributes": sorted(attributes), "bases": bases}


def _class_losses(old, new):
    return [f"lacks {name}" for key in old for name in old[key] if name not in new[key]]


def _parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "required": each.default is each.empty and not each.kind.name.startswith("VAR"),
            "default": each.default if isinstance(each.default, int | float | str) else None,
        }
        for each in inspect.signature(function).parameters.values()
        if not each.name.startswith("_")
    ]


def _function_losses(old, new):
    def positional(parameters):
        return [each["name"] for each in parameters if each["kind"].startswith("POSITIONAL")]

    if positional(new)[: len(positional(old))] != positional(old):
        yield "its positional parameters have moved"
    before, after = ({each["name"]: each for each in listed} for listed in (old, new))
    for name, was in before.items():
        if was["kind"].startswith("VAR"):
            if was["kind"] not in {each["kind"] for each in new}:
                yield f"no longer takes *{name}"
        elif name not in after:
            yield f"lacks {name}"
        elif not was["required"] and after[name]["default"] != was["default"]:
            yield f"{name} has another default"
    for name, parameter in after.items():
        if parameter["required"] and not before.get(name, {}).get("required"):
            yield f"now requires {name}"


def _commands(command, path):
    def shape(each):
        return {
            "required": each.required,
            "repeats": each.multiple or each.nargs == -1,
            "is_flag": getattr(each, "is_flag", False),
            "choices": list(getattr(each.type, "choices", ())),
        }

    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    words = {f"argument {place}": shape(each) for place, each in enumerate(arguments, 1)}
    for each in command.params:
        if each not in arguments:
            words |= dict.fromkeys([*each.opts, *each.secondary_opts], shape(each))
    yield path, words
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


def _command_losses(old, new):
    for word, was in old.items():
        if (now := new.get(word)) is None:
            yield f"lacks {word}"
        elif (
            now["is_flag"] != was["is_flag"]
            or now["repeats"] < was["repeats"]
            or (now["choices"] and not set(was["choices"] or [None]) <= set(now["choices"]))
        ):
            yield f"{word} takes other values"
    for word, now in new.items():
        if now["required"] and not old.get(word, {}).get("required"):
            yield f"now requires {word}"
