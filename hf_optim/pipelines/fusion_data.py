"""The rows of a fusion pipeline, checked and sorted by who labels them: the user, the judge or the sources."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from datasets import Dataset

from hf_optim.pipelines import few_labels
from hf_optim.scoring.sources import Source
from hf_optim.synthesis.judging import MATH
from hf_optim.synthesis.sampling import Sampler
from hf_optim.synthesis.work import as_dataset


class FusionData:
    """Where no row needs the judge, this takes it out of the pipeline's settings.

    Attributes:
        problems: The prompts of each split.
        pairs: The splits that came as labelled pairs.
        unlabeled: The prompts whose answers the sources rank, if any.
    """

    def __init__(
        self, pipeline: Any, sources: Sequence[Source], splits: dict[str, Dataset], unlabeled: Dataset | None
    ) -> None:
        self._pipeline, self._recipe, self._sources = pipeline, pipeline.recipe, sources
        self.pairs = {} if unlabeled is None else self._labelled(splits)
        asked = {split: pipeline.as_problems(rows, split) for split, rows in splits.items() if split not in self.pairs}
        asked |= self.pairs
        self.problems = (
            self._beside_pairs(asked) if self.pairs else self._to_judge(asked, has_unlabeled=unlabeled is not None)
        )
        self.unlabeled = None if unlabeled is None else self._usable_prompts(unlabeled, asked.get("test"))

    def _labelled(self, splits: dict[str, Dataset]) -> dict[str, Dataset]:
        read = partial(few_labels.labelled_pairs, options=self._recipe, tokenizer=self._pipeline.start.tokenizer)
        if (train := read(splits["train"], "train")) is None:
            return {}
        if "test" not in splits or (test := read(splits["test"], "test")) is None:
            return {"train": train}
        if self._recipe.test_split_size:  # a prompt that the answers begin with was not seen when the rows were split
            train = few_labels.without_prompts_of(train, test)
        return {"train": train, "test": test}

    def _to_judge(self, asked: dict[str, Dataset], has_unlabeled: bool) -> dict[str, Dataset]:
        if self._recipe.judge is None or (has_unlabeled and self._lacks_answers(asked["train"])):
            raise ValueError(
                f"Nothing labels the train data, which has the columns {asked['train'].column_names}. Set `judge`, or "
                "add an `answer` for the default one. With `unlabeled_dataset_name`, labelled pairs need no judge."
            )
        problems = {split: self._pipeline.for_judging(rows, split) for split, rows in asked.items()}
        for source in self._sources:
            for rows in problems.values():
                Sampler(
                    source.server or source, rows, self._pipeline.sampling
                )  # which refuses a prompt that it cannot take
        return problems

    def _beside_pairs(self, asked: dict[str, Dataset]) -> dict[str, Dataset]:
        """The pairs keep their labels, so a judge is only for the evaluation."""
        recipe, test = self._recipe, asked.get("test")
        if test is not None and recipe.judge is not None and not self._lacks_answers(test):
            return {**asked, "test": self._pipeline.for_judging(test, "test")}
        if test is not None and "test" not in self.pairs:
            raise ValueError("The held-out rows are not pairs, so evaluating on them needs a `judge`. Set one.")
        if recipe.judge not in (None, MATH):
            self._pipeline.say("The judge is not used: the pairs have their labels, and no rows are held out.")
        recipe.judge = None
        return asked

    def _lacks_answers(self, rows: Dataset) -> bool:
        return self._recipe.judge == MATH and "answer" not in rows.column_names

    def _usable_prompts(self, rows: Dataset, held_out: Dataset | None) -> Dataset:
        self._pipeline.args._check_unlabeled()
        few_labels.check_answers_can_differ(self._pipeline.sampling, self._recipe.pivot_num_responses)
        few_labels.check_enough(self.problems["train"], are_pairs=bool(self.pairs))
        rows = self._pipeline.as_problems(as_dataset(rows, "unlabeled prompts", []), "unlabeled")
        try:
            Sampler(self._pipeline.start, rows, self._pipeline.sampling)  # which refuses a prompt that it cannot take
        except ValueError as error:
            raise ValueError(f"The unlabeled data: {error}") from error
        if "completions" in rows.column_names:
            self._pipeline.say(
                "The unlabelled rows' `completions` are not used. To train on those, run `hf-optim infifpo`."
            )
        distinct = few_labels.distinct_prompts(rows)
        kept = distinct if held_out is None else few_labels.without_prompts_of(distinct, held_out)
        if len(kept) == 0:
            raise ValueError("Every prompt of the unlabeled data is also held out. Give other prompts.")
        if len(kept) < len(rows):
            repeated, leaked = len(rows) - len(distinct), len(distinct) - len(kept)
            self._pipeline.say(
                f"{len(kept)} of {len(rows)} unlabelled prompts are used: {repeated} are repeats, and {leaked} held out"
            )
        return kept
