"""MaxUCB over scikit-learn estimators, as an estimator."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv, cross_val_score
from sklearn.utils import Tags, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from hf_optim.tuning.arms import Arm, ArmSearch
from hf_optim.tuning.folder import StudyFolder
from hf_optim.tuning.plot import draw_study, require_plotting
from hf_optim.tuning.recorder import recording
from hf_optim.tuning.space import Params, plain
from hf_optim.tuning.study import Study
from hf_optim.utils.options import WHOLE


def _best_has(method: str) -> Callable[["MaxUCBSearchCV"], bool]:
    def has_method(search: "MaxUCBSearchCV") -> bool:
        if hasattr(search, "best_estimator_"):
            return hasattr(search.best_estimator_, method)
        return all(hasattr(arm.candidate, method) for arm in search.arms.values())

    return has_method


class MaxUCBSearchCV(MetaEstimatorMixin, BaseEstimator):
    """Chooses among scikit-learn estimators and their settings with `MaxUCB`, and refits the best on all the data.

    Args:
        arms: By name. Each `candidate` is an estimator: all of them classifiers, or all regressors.
        trials: The number of cross-validations, failed ones included.
        scoring: As in `cross_val_score`.
        cv: As in `cross_val_score`. All trials see the same folds.
        n_jobs: The folds to fit at once.
        alpha: The weight of exploration, as in `MaxUCB`.
        min_trials: Trials that each arm gets before the bandit decides; by default as in `MaxUCB`.
        burn_in: Trials of each arm that come first, and that the bandit ignores.
        output_dir: A folder for the journal, from which a killed fit resumes, and for the plot.
        overwrite_output_dir: Replace another study in `output_dir`. The same study resumes either way.
        progress: Whether to show a progress bar.
        seed: Random seed for the inner tuners.

    Attributes:
        best_arm_: The name of the winner's arm. None if all trials scored the same, which a warning also says.
        best_params_: Its parameters, or None likewise.
        best_score_: Its mean score over the folds.
        best_estimator_: The winner, fitted to all the data. With no winner it is the first trial's, so `predict` works.
        cv_results_: Each trial's `arm`, `params` and `mean_test_score`, which is NaN for a failure.
        study_: The `Study`, with every trial.
    """

    def __init__(
        self,
        arms: Mapping[str, Arm],
        *,
        trials: int = 30,
        scoring: Any = None,
        cv: Any = None,
        n_jobs: int | None = None,
        alpha: float = 0.5,
        min_trials: int | None = None,
        burn_in: int = 0,
        output_dir: str | os.PathLike[str] | None = None,
        overwrite_output_dir: bool = False,
        progress: bool = True,
        seed: int = 0,
    ) -> None:
        self.arms, self.trials, self.scoring, self.cv, self.n_jobs = arms, trials, scoring, cv, n_jobs
        self.alpha, self.burn_in, self.output_dir, self.progress, self.seed = alpha, burn_in, output_dir, progress, seed
        self.min_trials, self.overwrite_output_dir = min_trials, overwrite_output_dir

    def fit(self, X: Any, y: Any, *, groups: Any = None, **fit_params: Any) -> Self:
        """Search on the features `X` and the targets `y`, refit the best, and return this object.

        `groups` goes to the splitter, and `fit_params`, such as `sample_weight`, to every estimator's `fit`.
        """
        WHOLE.check("seed", self.seed)
        search = ArmSearch(self.arms, self.trials, self.alpha, self.burn_in, self.seed, self.min_trials)
        check_consistent_length(X, y, groups)
        self._check_arms(search)
        if self.output_dir is not None:
            require_plotting()
        folds = list(check_cv(self.cv, y, classifier=is_classifier(self)).split(X, y, groups))

        def score(estimator: Any, params: dict[str, Any] = fit_params) -> float:
            options = {"scoring": self.scoring, "cv": folds, "n_jobs": self.n_jobs, "error_score": "raise"}
            return float(cross_val_score(estimator, X, y, params=params, **options).mean())

        # Rewards are floored at this. One very bad score would stretch the bandit's scale and blur the other arms.
        dummy_score = score(DummyClassifier() if is_classifier(self) else DummyRegressor(), {})
        metric = self.scoring if isinstance(self.scoring, str) else "score"
        settings = {"metric": metric, "greater_is_better": True, "seed": self.seed, **search.settings}
        study, folder = Study(settings, dummy_score), None if self.output_dir is None else Path(self.output_dir)
        with nullcontext() if folder is None else StudyFolder(folder, None, self.overwrite_output_dir) as shared:
            if shared is not None:
                estimators = {name: plain(arm.candidate.get_params()) for name, arm in self.arms.items()}
                settings |= {
                    "data": joblib.hash((X, y, fit_params)),
                    "cv": joblib.hash(folds),
                    "estimators": estimators,
                    "class": [type(arm.candidate).__name__ for arm in self.arms.values()],
                    "scoring": self.scoring,
                }
                study = shared.open(study, search.spaces)
            with recording(study, shared, self.trials, "trials", self.progress) as recorder:
                search.run(
                    recorder,
                    lambda arm, params, _: (score(self._estimator(arm, params)), None),
                    lambda value: max(value, dummy_score),
                )
            if folder is not None:
                draw_study(study, folder)
        best = study._leader  # also in a tie, as scikit-learn needs an estimator to predict with
        assert best is not None and best.arm is not None
        best_params = search.spaces[best.arm].params(best.point)
        self.study_, self.best_score_ = study, best.value
        self.best_arm_ = None if study.best is None else best.arm
        self.best_params_ = None if study.best is None else best_params
        self.best_estimator_ = self._estimator(best.arm, best_params).fit(X, y, **fit_params)
        trials = study.observations
        self.cv_results_ = {
            "arm": [seen.arm for seen in trials],
            "params": [search.spaces[str(seen.arm)].params(seen.point) for seen in trials],
            "mean_test_score": np.array([seen.value for seen in trials], dtype=float),
        }
        return self

    def predict(self, X: Any) -> Any:
        """The best estimator's predictions for the rows of `X`."""
        return self._fitted.predict(X)

    @available_if(_best_has("predict_proba"))
    def predict_proba(self, X: Any) -> Any:
        """The best estimator's probabilities for the rows of `X`, if it has any."""
        return self._fitted.predict_proba(X)

    @available_if(_best_has("decision_function"))
    def decision_function(self, X: Any) -> Any:
        """The best estimator's decision function on the rows of `X`, if it has one."""
        return self._fitted.decision_function(X)

    def score(self, X: Any, y: Any) -> float:
        """The best estimator's score on the features `X` and the targets `y`, by `scoring`."""
        return check_scoring(self._fitted, self.scoring)(self._fitted, X, y)

    @property
    def classes_(self) -> Any:
        """The best classifier's labels."""
        return self._fitted.classes_

    def __sklearn_tags__(self) -> Tags:
        return get_tags(next(iter(self.arms.values())).candidate)

    @property
    def _fitted(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def _estimator(self, arm: str, params: Params) -> Any:
        return clone(self.arms[arm].candidate).set_params(**clone(params, safe=False))

    def _check_arms(self, search: ArmSearch) -> None:
        if others := [name for name, arm in self.arms.items() if not isinstance(arm.candidate, BaseEstimator)]:
            raise ValueError(f"The arms {others} hold no scikit-learn estimator. Trainers go to `tune_max_ucb`.")
        kinds = {name: get_tags(arm.candidate).estimator_type for name, arm in self.arms.items()}
        if set(kinds.values()) not in ({"classifier"}, {"regressor"}):
            raise ValueError(f"The arms must be all classifiers or all regressors, got {kinds}.")
        for name, space in search.spaces.items():
            self._estimator(name, space.params(space.reference()))  # which refuses a parameter that it lacks
