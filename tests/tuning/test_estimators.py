import pytest
from sklearn.base import clone, is_classifier
from sklearn.datasets import make_moons, make_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import make_scorer, matthews_corrcoef
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from hf_optim.tuning import Arm, MaxUCBSearchCV

X, y = make_moons(120, noise=0.2, random_state=0)
ARMS = {
    "linear": Arm(LogisticRegression(), {"C": {"low": 1e-3, "high": 1e3, "log": True}}),
    "broken": Arm(SVC(), {"C": {"low": -2.0, "high": -1.0}}, sampler="random"),
    "kernel": Arm(SVC(), {"gamma": {"low": 0.5, "high": 10.0, "log": True}}),
}


def search(arms=ARMS, **options):
    return MaxUCBSearchCV(arms, **{"trials": 14, "cv": 3, "progress": False, **options})


def test_the_better_class_gets_most_trials_and_failures_do_not_stop_the_search(warned):
    fitted = clone(search()).fit(X, y)
    arms = [seen.arm for seen in fitted.study_.observations]
    assert len(arms) == 14 and arms.count("kernel") >= 7 and fitted.best_arm_ == "kernel"
    assert len(warned("failed, and the search goes on")) == arms.count("broken") > 0
    winner = SVC(**fitted.best_params_)
    assert fitted.best_score_ == pytest.approx(cross_val_score(winner, X, y, cv=3).mean())
    assert (fitted.predict(X) == winner.fit(X, y).predict(X)).all() and fitted.score(X, y) == winner.score(X, y)
    assert is_classifier(fitted) and hasattr(fitted, "decision_function") and not hasattr(fitted, "predict_proba")


def test_a_small_grid_is_used_up_and_agrees_with_grid_search():
    X, y = make_regression(60, 30, noise=30, random_state=0)
    model = Pipeline([("scale", "passthrough"), ("ridge", Ridge())])
    space = {"ridge__alpha": [0.1, 10, 1000], "scale": ["passthrough", StandardScaler()]}
    fitted = search({"ridge": Arm(model, space)}, scoring="neg_mean_squared_error").fit(X, y)
    peer = GridSearchCV(model, space, cv=3, scoring="neg_mean_squared_error").fit(X, y)
    assert (fitted.best_params_, fitted.best_score_) == (peer.best_params_, pytest.approx(peer.best_score_))
    assert len(fitted.study_.observations) == 6 and "every configuration" in fitted.study_.stop_reason


def test_a_longer_search_goes_on_as_if_it_had_been_long_from_the_start(tmp_path):
    search(trials=8, output_dir=tmp_path).fit(X, y)
    resumed, straight = search(output_dir=tmp_path).fit(X, y), search().fit(X, y)
    assert [s.params for s in resumed.study_.observations] == [s.params for s in straight.study_.observations]
    with pytest.raises(ValueError, match="differs in `data`"):
        search(output_dir=tmp_path).fit(X + 1, y)
    with pytest.raises(ValueError, match="differs in `scoring`"):
        search(output_dir=tmp_path, scoring=make_scorer(matthews_corrcoef)).fit(X, y)


def test_equal_scores_name_no_winner(warned):
    fitted = search({"svm": Arm(SVC(), {"cache_size": [10, 20, 30]})}, trials=3).fit(X, y)
    assert (fitted.best_arm_, fitted.best_params_) == (None, None) and warned("no winner")
    assert (fitted.predict(X) == SVC().fit(X, y).predict(X)).all()


def test_weights_reach_the_estimators():
    fitted = search({"linear": ARMS["linear"]}, trials=1).fit(X, y, sample_weight=y)
    assert fitted.predict(X).all() and fitted.cv_results_["mean_test_score"].tolist() == [0.5]


def test_it_can_be_cross_validated_itself():
    assert cross_val_score(search({"kernel": ARMS["kernel"]}, trials=2), X, y, cv=2, scoring="roc_auc").min() > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 2}, "too few"),
        ({"scoring": "acuracy"}, "scoring"),
        ({"arms": {"a": Arm(SVC(), {"c": [1, 2]})}}, "Invalid parameter 'c'"),
        ({"arms": {"a": Arm(SVC()), "b": Arm(Ridge())}}, "all classifiers or all regressors"),
        ({"arms": {"a": SVC()}}, "Arm"),
        ({"arms": {"a": ARMS["broken"]}, "trials": 2}, "No trial gave a result.*'C' parameter"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        search(**options).fit(X, y)
