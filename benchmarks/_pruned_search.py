"""Random search and Optuna's pruned searches, replayed on a table of curves.

Random search runs each configuration to its end. Optuna's sampler and pruners have their defaults, with a least
resource of one segment, and a suggestion goes to the nearest untried configuration.
"""

import numpy as np
import optuna

from hf_optim.tuning.curves import Curves

PEERS = ("random", "tpe+asha", "tpe+hyperband")


def peer_order(peer: str, task: Curves, budget: int, seed: int) -> list[int]:
    """The configuration that each segment of the budget goes to. No peer looks at the cost, so one order serves all."""
    segments = task.scores.shape[1]
    if peer == "random":
        return np.random.default_rng(seed).permutation(len(task.configs)).repeat(segments)[:budget].tolist()

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    pruners = {
        "tpe+asha": optuna.pruners.SuccessiveHalvingPruner(min_resource=1),
        "tpe+hyperband": optuna.pruners.HyperbandPruner(min_resource=1, max_resource=segments),
    }
    sampler = optuna.samplers.TPESampler(seed=seed)
    # Hyperband hashes the study's name to choose brackets.
    study = optuna.create_study(study_name=str(seed), direction="maximize", sampler=sampler, pruner=pruners[peer])
    space = {f"x{column}": optuna.distributions.FloatDistribution(0, 1) for column in range(task.configs.shape[1])}
    untried = np.random.default_rng(seed).permutation(len(task.configs)).tolist()
    order: list[int] = []
    while len(order) < budget and untried:
        trial = study.ask({**space})
        point = np.array([trial.params[name] for name in space])
        index = untried.pop(int(((task.configs[untried] - point) ** 2).sum(1).argmin()))
        for segment, score in enumerate(task.scores[index], 1):
            order.append(index)
            trial.report(score, segment)
            if segment < segments and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, task.scores[index].max())
    return order[:budget]
