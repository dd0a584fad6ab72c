"""MAT-Agent's options."""

# ruff: noqa: RUF009  (`option` is `field`)
from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from hf_optim.losses.multilabel import asymmetric, binary_cross_entropy, class_balanced, focal, squared_error
from hf_optim.trainers.arguments import CheckedArguments, as_mapping, refuse_options
from hf_optim.trainers.mat_agent.bandit import Rates, Weights
from hf_optim.trainers.mat_agent.choices import OFFERED, RATE_FACTORS, SCHEDULES
from hf_optim.trainers.sharding import refuse_sharding
from hf_optim.utils.options import COUNT, DECAY_RATE, NOT_NEGATIVE, POSITIVE, SHARE, Rule, one_of, option, optional

_LOSSES: dict[str, Any] = {"bce": binary_cross_entropy, "focal": focal, "asl": asymmetric, "mse": squared_error}
OPTIONS = {
    "augmentations": list(dict.fromkeys(name for names in OFFERED.values() for name in names)),
    "optimizers": list(RATE_FACTORS),
    "schedules": list(SCHEDULES),
    "losses": [*_LOSSES, "class_balanced"],
}
_FIXED = {"augmentation": "none", "optimizer": "adamw", "schedule": "cosine", "loss": "bce"}
# The options that only one method reads.
_METHODS = {
    "challenger": ("win_margin", "try_budget"),
    "bandit": ("reward_weights", "option_costs", *(item.name for item in fields(Rates))),
}
_COSTS = {"randaugment": 0.1, "autoaugment": 0.1}
_RULES = {
    **dict.fromkeys(("epsilon", "fast_rate", "slow_rate", "count_decay"), SHARE),
    **dict.fromkeys(("ucb_weight", "focal_gamma", "asl_gamma_positive", "asl_gamma_negative"), NOT_NEGATIVE),
    **dict.fromkeys(("asl_margin", "class_balanced_beta"), DECAY_RATE),
    **dict.fromkeys(("win_margin", "try_budget"), NOT_NEGATIVE),
    "decision_steps": optional(COUNT),
    "method": optional(one_of(*_METHODS)),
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
    """`transformers.TrainingArguments` with the agents' options. An agent with a single option is switched off.

    The fixed recipe takes the first option of each list that you give, and otherwise no augmentation, `adamw`, `cosine`
    and `bce`.

    - `augmentations`: `basic` shifts and zooms an image by up to 10%. `noise` adds 0.3 of a feature's spread in the
      batch, and `masking` sets 15% of the values to their feature's mean. Images are augmented on the device, after any
      normalisation, which the batch's range undoes.
    - `optimizers`: `sgd` and `lars` have a momentum of 0.9. One that is switched out keeps its state, and the three
      Adams share theirs. `weight_decay` is decoupled in `adamw` only, and so acts more strongly in the others.
    - `schedules`: each is a function of the whole run's progress, after any `warmup_steps`. `step` halves the rate each
      quarter, `multi_step` divides it by 10 at 60% and at 85%, and `warmup` rises for 10% and then stays level.

    Under `method="bandit"` an interval's reward R is compared with a slow average s: D = R − s, and s ← s + `slow_rate`
    · D. The chosen option's value moves as Q ← Q + `fast_rate` · (D − Q). Each agent takes its untried options first,
    then a random one with probability `epsilon`, and else the highest Q + `ucb_weight` · √(ln(1 + Σn) / n), where n
    counts an option's uses. R adds up, with `reward_weights`: tanh(Δ / 0.01) of the changes in `map` and `rare_f1`;
    `stability`, 1 / (1 + cv²) of the batch losses; `convergence`, the relative fall of `eval_loss`; and, as a
    `penalty`, the `option_costs`. These formulas are ours, and their constants are not tuned.
    """

    _unsupported = _UNSUPPORTED

    num_train_epochs: float = option(50.0, "As in Transformers. The agents need some dozens of decisions.")
    eval_strategy: str = option("epoch", "As in Transformers. Each decision evaluates in any case.")
    logging_nan_inf_filter: bool = option(False, "True would log a diverged loss as 0.")
    decision_steps: int | None = option(None, "Steps between decisions. By default an epoch.")
    method: str | None = option(
        None, "`challenger`, or the paper's `bandit`. By default the first, unless an option of the bandits is set."
    )
    win_margin: float = option(0.0, "The standard errors by which the challenger's mAP must beat the fixed recipe's.")
    try_budget: float = option(1.0, "The most steps that the challenger's tries may take, as a share of the run's.")

    augmentations: list[str] | None = option(None, f"By default all that suit the inputs: {OFFERED}.")
    optimizers: list[str] | None = option(None, f"By default all of {OPTIONS['optimizers']}.")
    schedules: list[str] | None = option(None, f"Some of {OPTIONS['schedules']}. By default all but the last.")
    losses: list[str] | None = option(None, f"By default all of {OPTIONS['losses']}.")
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
        given = [next(filter(self._is_set, names), None) for names in _METHODS.values()]
        if self.method is None and all(given):
            raise ValueError(f"`{given[0]}` is for the challenger, and `{given[1]}` for the bandits. Remove one.")
        for method in _METHODS.keys() - {self._chosen_method()}:
            refuse_options(
                self, dict.fromkeys(filter(self._is_set, _METHODS[method]), f"it is for `method={method!r}`")
            )
        for name, known in OPTIONS.items():
            _check_options(name, getattr(self, name), known)
        # Each of these checks the mapping that it reads.
        self._learning_rates()
        self._reward_weights()
        self._costs()

    def _is_set(self, name: str) -> bool:
        """An empty mapping is how a flag or Transformers says "nothing"."""
        return super()._is_set(name) and getattr(self, name) != {}

    def _chosen_method(self) -> str:
        return self.method or ("bandit" if any(map(self._is_set, _METHODS["bandit"])) else "challenger")

    def _fixed_recipe(self) -> dict[str, str]:
        given = dict(zip(_FIXED, (getattr(self, name) for name in OPTIONS), strict=True))
        return _FIXED | {agent: names[0] for agent, names in given.items() if names}

    def _rates(self) -> Rates:
        return Rates(**{item.name: getattr(self, item.name) for item in fields(Rates)})

    def _schedules(self) -> list[str]:
        return list(self.schedules or OPTIONS["schedules"][:-1])

    def _learning_rates(self) -> dict[str, float]:
        factors = RATE_FACTORS | self._numbers("rate_factors", RATE_FACTORS, POSITIVE)
        return {name: self.learning_rate * factors[name] for name in self.optimizers or RATE_FACTORS}

    def _reward_weights(self) -> Weights:
        return Weights(**self._numbers("reward_weights", Weights._fields, NOT_NEGATIVE))

    def _costs(self) -> dict[str, float]:
        names = [name for known in OPTIONS.values() for name in known]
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
