"""The recipe's own flags."""

from dataclasses import dataclass, field

from trl import ModelConfig

from hf_optim._cli.common.arguments import RecipeArguments
from hf_optim._fields import option
from hf_optim.trainers._mat_agent.config import MATAgentConfig


@dataclass
class MultiLabelArguments(RecipeArguments):
    label_columns: list[str] = field(
        default_factory=lambda: ["labels"],
        metadata={"help": "A column of 0s and 1s for each label, such as 'Class*'; or one column of lists."},
    )
    feature_columns: list[str] | None = field(
        default=None,
        metadata={"help": "Columns of numbers, or of lists of numbers. By default `features`, or one numbered series."},
    )
    image_column: str | None = option(None, "For a vision model: images, or their paths. By default `image`.")
    validation_split_size: float = option(
        0.2, "Training rows to hold out for the agents, if no split is named `validation`."
    )


@dataclass
class NetworkArguments:
    hidden_size: int = option(256, "The width of the network for a table.")
    hidden_dropout: float = option(0.5, "Its dropout.")


def refuse_idle(
    recipe: MultiLabelArguments, args: MATAgentConfig, model: ModelConfig, network: NetworkArguments
) -> None:
    recipe.refuse_streaming("The labels are counted first")
    has_model = model.model_name_or_path is not None
    unused = network if has_model else model
    idle = [name for name, value in vars(type(unused)()).items() if getattr(unused, name) != value]
    if has_model:
        idle += ["feature_columns"] * bool(recipe.feature_columns)
    else:
        idle += ["image_column"] * bool(recipe.image_column) + ["model_init_kwargs"] * bool(args.model_init_kwargs)
    if idle:
        use = "a table, which takes no" if has_model else "images, which need a"
        raise ValueError(f"`{idle[0]}` is for {use} `model_name_or_path`. Correct one of the two.")
