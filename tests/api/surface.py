"""Everything that a release promises, one fact a line, so that an addition adds lines and only a break removes one.

`python -m tests.api.surface` adds what is new to the snapshot. What our classes and commands inherit from other
libraries is left out: our version bounds hold that.
"""

import argparse
import contextlib
import dataclasses
import inspect
import io
import pkgutil
import re
import sys
import tomllib
import typing
from abc import ABC
from functools import cached_property
from importlib import import_module
from pathlib import Path
from unittest import mock

from transformers import Trainer, TrainingArguments

import hf_optim
from hf_optim.cli.main import main
from hf_optim.cli.study_file import KEYS
from hf_optim.losses.dpo import LOSSES
from hf_optim.optim.names import gradient_optimizers

SNAPSHOT = Path(__file__).with_name("snapshot.txt")
EMPTY = inspect.Parameter.empty


def public_modules(package=hf_optim):
    """Those that export something. Other modules are not promised, whatever their name."""
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", []), f"{package.__name__}."):
        is_listed = (found.ispkg and package is hf_optim) or package is hf_optim.solvers
        is_listed |= found.name.rpartition(".")[2] in getattr(package, "__all__", ())
        if is_listed and getattr(module := import_module(found.name), "__all__", None):
            yield from public_modules(module)


def exports():
    """Pairs of a public path and its object, for classes and functions."""
    for module in public_modules():
        for name in getattr(module, "__all__", []):
            if not inspect.ismodule(item := getattr(module, name)):
                yield f"{module.__name__}.{name}", item


def is_ours(item):
    return str(getattr(item, "__module__", "")).startswith(("hf_optim", "<run_path>"))


def declared_members(cls):
    """The public methods and properties that we wrote, also in private base classes."""
    is_upstream = issubclass(cls, Trainer | TrainingArguments | hf_optim.PaZOMixin)
    overrides = {*dir(Trainer), *dir(TrainingArguments)} if is_upstream else set()
    for name in sorted(set(dir(cls)) - overrides):
        member = inspect.getattr_static(cls, name)
        is_property = isinstance(member, property | cached_property)
        function = next((getattr(member, key) for key in ("fget", "func", "__func__") if hasattr(member, key)), member)
        if (name == "__call__" or not name.startswith("_")) and inspect.isfunction(function) and is_ours(function):
            yield name, function, is_property


def declared_fields(cls):
    ours = {name for base in cls.__mro__ if is_ours(base) for name in inspect.get_annotations(base)}
    return [field for field in dataclasses.fields(cls) if field.name in ours and not field.name.startswith("_")]


def shown(value):
    return value.__name__ if inspect.isroutine(value) else repr(value)


def literals(annotation):
    parts = typing.get_args(annotation)
    return parts if typing.get_origin(annotation) is typing.Literal else [c for part in parts for c in literals(part)]


def documented_attributes(cls):
    section = re.search(r"^Attributes:\n((?:    .*\n?)+)", inspect.cleandoc(cls.__doc__), re.MULTILINE)
    return re.findall(r"^    (\w+):", section[1], re.MULTILINE) if section else []


def signature_facts(path, function, is_method=False):
    parameters = list(inspect.signature(function).parameters.values())[is_method:]
    if any(p.name.startswith("_") and p.default is EMPTY for p in parameters):
        return  # a constructor that only we call
    required = [p for p in parameters if p.default is EMPTY and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    yield f"{path}{inspect.Signature([p.replace(annotation=EMPTY) for p in required])}"
    for place, p in enumerate(parameters):
        yield from (f"{path}: {p.name} may be {choice!r}" for choice in literals(p.annotation))
        if p.default is not EMPTY and not p.name.startswith("_"):
            yield f"{path}: {p.name}={shown(p.default)}" + ("" if p.kind is p.KEYWORD_ONLY else f" at {place}")
        elif p.default is EMPTY and p not in required:
            yield f"{path}: {p.replace(annotation=EMPTY)}"


def field_facts(path, field):
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    yield f"{path}.{field.name}" + ("" if default is dataclasses.MISSING else f" = {shown(default)}")
    for choice in (*field.metadata.get("choices", ()), *literals(field.type)):
        yield f"{path}.{field.name} may be {choice!r}"


def class_facts(path, cls):
    parents = {parent for base in cls.__mro__ if is_ours(base) for parent in base.__bases__ if not is_ours(parent)}
    yield path
    yield from (f"{path} is a {parent.__name__}" for parent in parents if parent not in (object, ABC))
    yield from (f"{path}.{name}" for name in documented_attributes(cls))
    if dataclasses.is_dataclass(cls):
        yield from (fact for field in declared_fields(cls) for fact in field_facts(path, field))
    if hasattr(cls, "_fields"):
        yield f"{path} unpacks as {', '.join(cls._fields)}"
    is_config = any(map(dataclasses.is_dataclass, parents))
    if not is_config and inspect.isfunction(cls.__init__) and is_ours(cls.__init__):
        yield from signature_facts(path, cls.__init__, is_method=True)
    for name, function, is_property in declared_members(cls):
        is_static = isinstance(inspect.getattr_static(cls, name), staticmethod)
        yield from [f"{path}.{name}"] if is_property else signature_facts(f"{path}.{name}", function, not is_static)


def parser_of(*command):
    """The parser that answers `hf-optim COMMAND --help`."""
    with (
        mock.patch.object(sys, "argv", ["hf-optim", *command, "--help"]),
        mock.patch.object(argparse.ArgumentParser, "exit", autospec=True, side_effect=SystemExit) as leave,
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        main()
    return leave.call_args.args[0]


def command_facts(command):
    parser, path = parser_of(command), f"hf-optim {command}"
    classes = getattr(parser, "dataclass_types", [])
    ours = {field.name for cls in classes for field in declared_fields(cls)}
    inherited = {field.name for cls in classes for field in dataclasses.fields(cls)} - ours
    yield path
    if classes and "--config" in parser.format_usage():
        yield f"{path} --config"
    for base in (base for cls in classes for base in cls.__mro__ if dataclasses.is_dataclass(base)):
        if base.__module__.startswith(("trl.", "transformers.")) and not base.__name__.startswith("_"):
            yield f"{path} has the flags of {base.__name__}"
    for action in parser._actions:
        if action.dest in {*inherited, "help"}:
            continue
        name = action.option_strings[0] if action.option_strings else action.dest.upper()
        default = str(action.default) if isinstance(action.default, Path) else action.default
        yield f"{path} {name}" + (" is required" if action.required else f" = {shown(default)}")
        if action.nargs in ("+", "*"):
            yield f"{path} {name} takes several values"
        yield from (f"{path} {name} may be {choice!r}" for choice in action.choices or ())


def surface():
    facts, first_paths = set(), {}
    for path, item in exports():
        if (first := first_paths.setdefault(item, path)) != path:
            facts.add(f"{path} is {first}")
        else:
            facts.update((class_facts if inspect.isclass(item) else signature_facts)(path, item))
    (commands,) = (action.choices for action in parser_of()._actions if action.dest == "command")
    facts.update(fact for command in commands for fact in command_facts(command))
    facts.update(f"hf-optim tune: {part} has the key {key}" for part, keys in KEYS.items() for key in keys)
    facts.update(f"optimizer may be {name!r}" for name in gradient_optimizers())
    facts.update(f"loss_type may be {name!r}" for name in LOSSES)
    project = tomllib.loads((SNAPSHOT.parents[2] / "pyproject.toml").read_text())["project"]
    facts.update(f"{script} is installed" for script in project["scripts"])
    return facts | {f"hf-optim[{extra}]" for extra in project["optional-dependencies"]}


def promised():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{fact}\n" for fact in sorted(promised() | surface())), encoding="utf-8")
