"""What the site needs beyond docs/: the repository's own pages, and the help texts of config fields."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

_PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files: Files, config: Any) -> None:
    root = Path(config.config_file_path).parent
    for source, page in _PAGES.items():
        text = (root / source).read_text(encoding="utf-8")
        text = re.sub(r"\]\((?:docs/)?([^)#]+)", lambda link: f"]({_PAGES.get(link[1], link[1])}", text)
        files.append(File.generated(config, page, content=text))


class ConfigFields(griffe.Extension):
    """Show a field's default and its `--help` text, in place of the call that declares it."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        is_dataclass = any(decorator.callable_path == "dataclasses.dataclass" for decorator in cls.decorators)
        if not is_dataclass or cls.parent is None or not cls.parent.is_module:
            return
        for field in dataclasses.fields(griffe.dynamic_import(cls.path)):
            attribute = cls.members.get(field.name)
            if isinstance(attribute, griffe.Attribute) and "help" in field.metadata:
                factory = field.default_factory
                attribute.value = repr(field.default if factory is dataclasses.MISSING else factory())
                choices = ", ".join(f"`{choice!r}`" for choice in field.metadata.get("choices", ()))
                text = field.metadata["help"].replace("%%", "%") + f" One of {choices}." * bool(choices)
                attribute.docstring = griffe.Docstring(text, parent=attribute)
