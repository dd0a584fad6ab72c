"""The default method: a challenger trains beside the fixed recipe, and is the model only while it wins.

The two runs take turns on one model. Trainer's loop trains the leader. After each interval the other run, which waits
in a snapshot, catches up on the same rows. Neither run ever takes the other's weights, so the fixed run stays what it
would have been alone, and a challenger that starts slowly may still win.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from hf_optim.trainers.fit.disk import Machine
from hf_optim.trainers.mat_agent.multilabel import has_won, jackknife_map, paired_lead
from hf_optim.trainers.mat_agent.snapshot import Snapshot
from hf_optim.trainers.mat_agent.switching import Method, Recipe, read_state, write_state
from hf_optim.trainers.upstream import train_unobserved
from hf_optim.utils.logging import get_logger
from hf_optim.utils.ranks import gather_over_ranks

logger = get_logger(__name__)

_WAITING_NAME = "mat_agent_waiting.pt"
# The challenger starts with these, where they are offered. An augmentation slows learning before it helps, so a short
# try seldom chooses one.
_FIRST_CHOICES = ("masking", "cutout", "asl")
# The shares of the run after which the agents try their options. Early switches matter most.
_ROUNDS = (0.1, 0.3, 0.6)
# In standard errors. A round makes a dozen or more comparisons, so one would let luck through.
_TRY_MARGIN = 2.0


@dataclass
class Contest:
    """What a checkpoint must hold beside Trainer's own files and the waiting run."""

    options: dict[str, list[str]]
    fixed: Recipe
    challenger: Recipe
    has_forked: bool  # until their recipes differ, the two runs are one
    challenger_leads: bool = False
    rounds: int = 0
    extra_steps: int = 0  # of the waiting run and the tries
    decisions: list[dict[str, Any]] = field(default_factory=list)
    tries: list[dict[str, Any]] = field(default_factory=list)


class Challenger(Method):
    def __init__(
        self, trainer: Any, options: dict[str, list[str]], fixed: Recipe, checkpoint: Path | None = None
    ) -> None:
        super().__init__(trainer)
        if checkpoint is None:
            first = fixed | {agent: name for agent in options for name in options[agent] if name in _FIRST_CHOICES}
            self.contest = Contest(options, fixed, first, has_forked=first != fixed)
        else:
            with read_state(checkpoint) as (_, content):
                self.contest = Contest(**content)
        self.choice, self._checkpoint = self._leading_recipe, checkpoint
        self._waiting: Snapshot | None = None
        self._loader: Any = None

    @property
    def options(self) -> dict[str, list[str]]:
        return self.contest.options

    @property
    def decisions(self) -> list[dict[str, Any]]:
        return self.contest.decisions

    def details(self, step: int) -> dict[str, Any]:
        contest, decisions = self.contest, [decision for decision in self.decisions if decision["step"] <= step]
        is_kept = bool(decisions) and decisions[-1]["kept"]
        restart = max((decision["step"] for decision in decisions if decision["undone"]), default=0)
        recipes = [decision if is_kept and decision["step"] > restart else contest.fixed for decision in decisions]
        return {
            "choices": {agent: dict(Counter(r[agent] for r in recipes).most_common()) for agent in contest.options},
            "winner": "challenger" if is_kept else "fixed recipe",
            "extra_steps": contest.extra_steps,
        }

    def save(self, folder: Path, resumable: bool) -> None:
        write_state(folder, "challenger", asdict(self.contest))
        if resumable and self._waiting is not None:
            self._waiting.save(folder / _WAITING_NAME)

    def begin(self) -> None:
        trainer = self._trainer
        self._use(self._leading_recipe)
        if self._alternatives == 0:
            return
        _check_host_memory(trainer)
        _rank_checkpoints_by_map(trainer.args)
        start = Snapshot.take(trainer, trainer.state.global_step)
        self._loader = trainer.get_train_dataloader()  # a second one, as Trainer's may be in the middle of an epoch
        start.restore_random_state(trainer.args)
        if self.contest.has_forked:
            self._waiting = start if self._checkpoint is None else Snapshot.load(self._checkpoint / _WAITING_NAME)

    def end(self) -> None:
        self._waiting = self._loader = None

    def interval_ended(self) -> None:
        """Compare the two runs, perhaps try other options, and leave the leader in the model."""
        trainer, contest, step = self._trainer, self.contest, self._trainer.state.global_step
        recipe, lead, is_undone = contest.challenger, 0.0, False
        if contest.has_forked or self._is_round_due:
            # `self._waiting` is let go on the way, so that there are never more than two snapshots.
            fixed = challenger = Snapshot.take(trainer, step)
            if contest.has_forked:
                fixed, challenger, lead, is_undone = self._compare(fixed)
            if self._is_round_due:
                self._try_options(challenger)
            leader, other = (challenger, fixed) if contest.challenger_leads else (fixed, challenger)
            self._waiting = other if contest.has_forked else None
            leader.restore(trainer)
            self._use(self._leading_recipe)
        kept = contest.challenger_leads
        contest.decisions.append({"step": step, **recipe, "reward": lead, "undone": is_undone, "kept": kept})

    def evaluated(self, metrics: Mapping[str, float]) -> None:
        if self.decisions:  # not sooner, as Trainer would then leave out its own log of this step
            latest, extra_steps = self.decisions[-1], self.contest.extra_steps
            recipe = {agent: latest[agent] for agent in self.options}
            self._log(recipe, reward=latest["reward"], kept=int(latest["kept"]), extra_steps=extra_steps)
        if not np.isfinite(metrics["eval_loss"]):
            raise FloatingPointError(
                f"Training has diverged by step {self._trainer.state.global_step}. Lower `learning_rate`, use bf16 for "
                "fp16, or check the training rows for NaN."
            )

    def _compare(self, leader: Snapshot) -> tuple[Snapshot, Snapshot, float, bool]:
        """The fixed run and the challenger at the leader's step, the challenger's lead in mAP, and if it diverged."""
        contest, start, self._waiting = self.contest, self._waiting, None
        assert start is not None
        scores = [self._score()]
        scores.append(
            self._train(start, contest.fixed if contest.challenger_leads else contest.challenger, leader.step)
        )
        del start
        runs = [leader, Snapshot.take(self._trainer, leader.step)]
        if contest.challenger_leads:
            runs.reverse()
            scores.reverse()
        (fixed, challenger), (fixed_scores, challenger_scores) = runs, scores
        contest.challenger_leads = has_won(challenger_scores, fixed_scores, self._trainer.args.win_margin)
        if np.isnan(challenger_scores[0]):
            logger.warning("The challenger diverged with %s, and starts again from the fixed run.", contest.challenger)
            contest.challenger, contest.has_forked = contest.fixed, False
            return fixed, fixed, 0.0, True
        return fixed, challenger, paired_lead(challenger_scores, fixed_scores)[0], False

    def _try_options(self, start: Snapshot) -> None:
        """Each agent in turn trains briefly with each of its options, and switches to the best one that wins."""
        contest = self.contest
        contest.rounds = self._rounds_passed
        stop = min(start.step + self._try_steps, self._trainer.state.max_steps)
        current = self._train(start, contest.challenger, stop)
        for agent, names in contest.options.items():
            others = [name for name in names if name != contest.challenger[agent]]
            scores = {name: self._train(start, contest.challenger | {agent: name}, stop) for name in others}
            winners = [name for name in others if has_won(scores[name], current, _TRY_MARGIN)]
            best = max(winners, key=lambda name: scores[name][0], default=None)
            for name in others:
                lead, error = paired_lead(scores[name], current)
                contest.tries.append(
                    {"step": start.step, agent: name, "lead": lead, "error": error, "kept": name == best}
                )
            if best is not None:
                contest.challenger, contest.has_forked, current = contest.challenger | {agent: best}, True, scores[best]

    def _train(self, start: Snapshot, recipe: Recipe, stop: int) -> np.ndarray:
        """Train from the snapshot up to step `stop`, and score the result."""
        trainer, args = self._trainer, self._trainer.args
        start.restore(trainer)
        self._use(recipe)
        is_quiet = args.disable_tqdm or args.process_index > 0
        with tqdm(
            desc=", ".join(recipe.values()), total=stop - start.step, delay=2, leave=False, disable=is_quiet
        ) as bar:
            train_unobserved(
                trainer, self._loader, start.step, stop, lambda: start.restore_random_state(args), bar.update
            )
        self.contest.extra_steps += stop - start.step
        return self._score()

    def _score(self) -> np.ndarray:
        # All ranks use rank 0's scores: hosts may round differently, but must make the same choice.
        return gather_over_ranks(jackknife_map(*self._trainer._validation_logits()))[0]

    def _use(self, recipe: Recipe) -> None:
        self.choice, scheduler = recipe, self._trainer.lr_scheduler
        scheduler.switch(recipe["optimizer"], recipe["schedule"], scheduler.last_epoch)

    @property
    def _leading_recipe(self) -> Recipe:
        return self.contest.challenger if self.contest.challenger_leads else self.contest.fixed

    @property
    def _alternatives(self) -> int:
        return sum(len(names) - 1 for names in self.options.values())

    @property
    def _try_steps(self) -> int:
        trainer = self._trainer
        return int(trainer.args.try_budget * trainer.state.max_steps / (len(_ROUNDS) * (self._alternatives + 1)))

    @property
    def _rounds_passed(self) -> int:
        state = self._trainer.state
        return sum(state.global_step >= share * state.max_steps for share in _ROUNDS)

    @property
    def _is_round_due(self) -> bool:
        state = self._trainer.state
        can_try = self._alternatives > 0 and self._try_steps > 0 and state.global_step < state.max_steps
        return can_try and self._rounds_passed > self.contest.rounds


def _rank_checkpoints_by_map(args: Any) -> None:
    """Transformers' default, the loss, would pass over a better model that was not trained on cross-entropy."""
    if args.metric_for_best_model == "loss":
        logger.warning("The best checkpoint is chosen by mAP. For the loss, set `metric_for_best_model='eval_loss'`.")
        args.metric_for_best_model, args.greater_is_better = "map", True


def _check_host_memory(trainer: Any) -> None:
    """Each process holds two snapshots, each with the trainable weights and at least Adam's two moments."""
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    machine = Machine.of(trainer.args.device)
    needed = 2 * machine.processes * sum(weight.numel() * (weight.element_size() + 8) for weight in weights)
    if needed > machine.host:
        raise ValueError(
            f"The challenger's snapshots need {needed / 2**30:.1f} GiB of the host's memory, which has "
            f"{machine.host / 2**30:.1f}. Train fewer weights with a `peft_config`, or offer each agent a single "
            "option, which trains that recipe alone."
        )
