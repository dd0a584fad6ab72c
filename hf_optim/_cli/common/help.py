"""A recipe's `--help`, which would otherwise bury our options among some 200 inherited ones."""

import inspect
import textwrap

from trl import TrlParser

from hf_optim._cli.commands import COMMANDS

_LIBRARIES = ("trl.", "transformers.")
_USUAL = (
    *("model_name_or_path", "dataset_name", "test_split_size", "output_dir", "learning_rate", "max_length"),
    *("use_peft", "push_to_hub"),
)
_CONFIG = "Each flag is also a key of the YAML file, and overrides it."


class RecipeParser(TrlParser):
    def format_help(self) -> str:
        bases = [base for cls in self.dataclass_types for base in cls.__mro__]
        own = {key for base in bases if not _is_inherited(base) for key in inspect.get_annotations(base)}
        flags = [action for action in self._actions if action.dest != "help"]
        sections = {
            "options": [action for action in flags if action.dest in own],
            "common options of TRL and Transformers": [a for a in flags if a.dest in set(_USUAL) - own],
        }
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, [], [])
        command = COMMANDS.get(self.prog.removeprefix("hf-optim "))
        formatter.add_text(f"{command.sentence} {_CONFIG}" if command else _CONFIG)
        for title, actions in sections.items():
            formatter.start_section(title)
            formatter.add_arguments(actions)
            formatter.end_section()
        others = sorted({action.dest for action in flags} - own - set(_USUAL))
        if not others:
            return formatter.format_help()
        parents = [next((b for b in cls.__mro__ if _is_inherited(b)), None) for cls in self.dataclass_types]
        names = ", ".join(parent.__name__ for parent in parents if parent)
        listing = textwrap.fill(" ".join(f"--{name}" for name in others), 100, break_on_hyphens=False)
        title = f"further options, as documented for {names}"
        return f"{formatter.format_help()}\n{title}:\n{textwrap.indent(listing, '  ')}\n"


def _is_inherited(cls: type) -> bool:
    return cls.__module__.startswith(_LIBRARIES)
