"""MAT-Agent's config."""

# ruff: noqa: RUF009  (`option` is `field`)

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from hf_optim._fields import option
from hf_optim._options import COUNT, DECAY_RATE, NOT_NEGATIVE, POSITIVE, SHARE, Rule, one_of, optional
from hf_optim.losses._multilabel import asymmetric, binary_cross_entropy, class_balanced, focal, squared_error
from hf_optim.trainers._arguments import CheckedArguments, as_mapping
from hf_optim.trainers._mat_agent.agents import Rates
from hf_optim.trainers._mat_agent.augmentations import OFFERED
from hf_optim.trainers._mat_agent.optimizers import RATE_FACTORS
from hf_optim.trainers._mat_agent.reward import Weights
from hf_optim.trainers._mat_agent.schedules import SCHEDULES
from hf_optim.trainers._sharding import refuse_sharding

_LOSSES: dict[str, Any] = {"bce": binary_cross_entropy, "focal": focal, "asl": asymmetric, "mse": squared_error}
_OPTIONS = {
    "augmentations": list(dict.fromkeys(name for names in OFFERED.values() for name in names)),
    "optimizers": list(RATE_FACTORS),
    "schedules": list(SCHEDULES),
    "losses": [*_LOSSES, "class_balanced"],
}
_COSTS = {"randaugment": 0.1, "autoaugment": 0.1}
_RULES = {
    **dict.fromkeys(("epsilon", "fast_rate", "slow_rate", "count_decay"), SHARE),
    **dict.fromkeys(("ucb_weight", "focal_gamma", "asl_gamma_positive", "asl_gamma_negative"), NOT_NEGATIVE),
    **dict.fromkeys(("asl_margin", "class_balanced_beta"), DECAY_RATE),
    "decision_steps": optional(COUNT),
}
_NEEDS_LOGITS = "the agents need the logits of all validation rows"
_UNSUPPORTED = {
    **dict.fromkeys(("optim", "optim_args", "optim_target_modules"), "an agent chooses among `optimizers`"),
    **dict.fromkeys(("lr_scheduler_type", "lr_scheduler_kwargs"), "an agent chooses among `schedules`"),
    **dict.fromkeys(("prediction_loss_only", "batch_eval_metrics", "eval_do_concat_batches"), _NEEDS_LOGITS),
    "label_smoothing_factor": "an agent chooses among `losses`",
    "eval_delay": "the agents need an evaluation after every interval",
    "parallelism_config": "only DDP is supported",
}


@dataclass
class MATAgentConfig(CheckedArguments, TrainingArguments):
    """`transformers.TrainingArguments` with the agents' options. An agent with a single option is switched off."""

    _unsupported = _UNSUPPORTED

    num_train_epochs: float = option(50.0, "As in Transformers. The agents need some dozens of decisions.")
    eval_strategy: str = option("epoch", "As in Transformers. Each decision evaluates in any case.")
    logging_nan_inf_filter: bool = option(False, "True would log a diverged loss as 0.")
    decision_steps: int | None = option(None, "Steps between decisions. By default an epoch.")

    augmentations: list[str] | None = option(None, f"By default all that suit the inputs: {OFFERED}.")
    optimizers: list[str] | None = option(None, f"By default all of {_OPTIONS['optimizers']}.")
    schedules: list[str] | None = option(None, f"Some of {_OPTIONS['schedules']}. By default all but the last.")
    losses: list[str] | None = option(None, f"By default all of {_OPTIONS['losses']}.")
    rate_factors: dict[str, float] | str | None = option(
        None, f"Each optimizer's rate over `learning_rate`. It updates {RATE_FACTORS}."
    )

    reward_weights: dict[str, float] | str | None = option(None, f"It updates {Weights()._asdict()}.")
    option_costs: dict[str, float] | str | None = option(None, f"What the reward charges. It updates {_COSTS}.")
    epsilon: float = option(Rates.epsilon, "The probability of a random choice. 1 is random switching.")
    ucb_weight: float = option(Rates.ucb_weight, "The weight of the bonus for options seldom chosen of late.")
    fast_rate: float = option(Rates.fast_rate, "The rate of the average that is an option's value.")
    slow_rate: float = option(Rates.slow_rate, "The rate of the average that rewards are compared with.")
    count_decay: float = option(Rates.count_decay, "What the options' counts are multiplied by at each decision.")

    focal_gamma: float = option(2.0, "The focal loss's exponent.")
    asl_gamma_positive: float = option(0.0, "The asymmetric loss's exponent for positives.")
    asl_gamma_negative: float = option(4.0, "The asymmetric loss's exponent for negatives.")
    asl_margin: float = option(0.05, "The probability below which the asymmetric loss ignores a negative.")
    class_balanced_beta: float = option(0.999, "The nearer to 1, the more `class_balanced` favours rare labels.")

    model_init_kwargs: dict[str, Any] | str | None = option(None, "For `from_pretrained`, if the model is a name.")
    trust_remote_code: bool = option(False, "Run code from the model's repository.")

    def _check(self) -> None:
        refuse_sharding(self, "the agents switch optimizers")
        super()._check()
        if self.label_names not in (None, ["labels"]):
            raise ValueError(f"`label_names={self.label_names!r}` is not supported. Name the column `labels`.")
        if self.model_init_kwargs is not None:
            self.model_init_kwargs = as_mapping("model_init_kwargs", self.model_init_kwargs)
        for name, rule in _RULES.items():
            rule.check(name, getattr(self, name))
        for name, known in _OPTIONS.items():
            _check_options(name, getattr(self, name), known)
        self._learning_rates(), self._reward_weights(), self._costs()

    def _is_set(self, name: str) -> bool:
        """An empty mapping is how a flag or Transformers says "nothing"."""
        return super()._is_set(name) and getattr(self, name) != {}

    def _rates(self) -> Rates:
        return Rates(**{item.name: getattr(self, item.name) for item in fields(Rates)})

    def _schedules(self) -> list[str]:
        return list(self.schedules or _OPTIONS["schedules"][:-1])

    def _learning_rates(self) -> dict[str, float]:
        factors = RATE_FACTORS | self._numbers("rate_factors", RATE_FACTORS, POSITIVE)
        return {name: self.learning_rate * factors[name] for name in self.optimizers or RATE_FACTORS}

    def _reward_weights(self) -> Weights:
        return Weights(**self._numbers("reward_weights", Weights._fields, NOT_NEGATIVE))

    def _costs(self) -> dict[str, float]:
        names = [name for known in _OPTIONS.values() for name in known]
        return _COSTS | self._numbers("option_costs", names, NOT_NEGATIVE)

    def _loss_functions(self, counts: Tensor) -> dict[str, Any]:
        gammas: dict[str, Any] = {"gamma_positive": self.asl_gamma_positive, "gamma_negative": self.asl_gamma_negative}
        functions = _LOSSES | {
            "focal": partial(focal, gamma=self.focal_gamma),
            "asl": partial(asymmetric, **gammas, margin=self.asl_margin),
            "class_balanced": partial(class_balanced, counts=counts, beta=self.class_balanced_beta),
        }
        return {name: functions[name] for name in self.losses or functions}

    def _numbers(self, name: str, keys: Iterable[str], rule: Rule) -> dict[str, float]:
        given = as_mapping(name, getattr(self, name))
        for key, value in given.items():
            if key not in keys:
                raise ValueError(f"`{name}` has the unknown key {key!r}. Choose from {list(keys)}.")
            rule.check(f"{name}[{key!r}]", value)
        return given


def _check_options(name: str, given: Any, known: list[str]) -> None:
    if given is None:
        return
    if not isinstance(given, list | tuple) or not given or len(set(map(str, given))) < len(given):
        raise ValueError(f"`{name}` must be a list of distinct names, such as {known[:2]}, got {given!r}.")
    for choice in given:
        one_of(*known).check(name, choice)


def as_mat_agent_config(args: TrainingArguments) -> MATAgentConfig:
    if not isinstance(args, TrainingArguments):
        raise TypeError(f"`args` must be a `MATAgentConfig` or `TrainingArguments`, not {type(args).__name__}.")
    return args if isinstance(args, MATAgentConfig) else MATAgentConfig._adopt(args)
