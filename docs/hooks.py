"""What the site needs beyond docs/: the repository's own pages, and the help texts of config fields."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: Any) -> None:
    root = Path(config.config_file_path).parent
    for source, page in _PAGES.items():
        text = (root / source).read_text(encoding="utf-8")
        text = re.sub(r"\]\((?:docs/)?([^)#]+)", lambda link: f"]({_PAGES.get(link[1], link[1])}", text)
        files.append(File.generated(config, page, content=text))


class ConfigFields(griffe.Extension):
    """Show a config's fields as one table of defaults and `--help` texts."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        is_dataclass = any(decorator.callable_path == "dataclasses.dataclass" for decorator in cls.decorators)
        if not is_dataclass or cls.parent is None or not cls.parent.is_module:
            return
        config = griffe.dynamic_import(cls.path)
        ours = {name for base in config.__mro__ if _is_ours(base) for name in inspect.get_annotations(base)}
        fields = [field for field in dataclasses.fields(config) if field.name in ours and "help" in field.metadata]
        if not fields:
            return
        for name in ours & set(cls.members):
            cls.del_member(name)
        # The generated signature would lack the inherited fields, which come first.
        options = griffe.Parameter("options", kind=griffe.ParameterKind.var_keyword)
        is_trainers = hasattr(config, "per_device_train_batch_size")
        leading = [griffe.Parameter("output_dir", default="None")] if is_trainers else []
        parameters = griffe.Parameters(griffe.Parameter("self"), *leading, options)
        cls.set_member("__init__", griffe.Function("__init__", parameters=parameters))
        table = "\n".join(["| Field | Default | Meaning |", "|---|---|---|", *map(_row, fields)])
        cls.docstring = griffe.Docstring(f"{inspect.cleandoc(config.__doc__)}\n\n{table}", parent=cls)


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("hf_optim")


def _row(field: dataclasses.Field[Any]) -> str:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    choices = ", ".join(f"`{choice!r}`" for choice in field.metadata.get("choices", ()))
    text = field.metadata["help"].replace("%%", "%").replace("|", "\\|") + f" One of {choices}." * bool(choices)
    return f"| `{field.name}` | `{default!r}` | {text} |"
