"""Rules, PPO policies and a tree on a recorded day, which only the tuned rule has seen.

python benchmarks/cooling_control.py --data frontier_2024-04-07.csv.gz

The day is `input_04-07-24.csv` of https://github.com/HewlettPackard/sustain-lc, from Oak Ridge's ExaDigiT project.
Rename its columns to `time_s`, `cdu01_w` to `cdu25_w`, and `wetbulb_c`.

The tuned rule is the cheapest of 2,025 settings of Guideline 36, with proportional valves, that meets the aim on that
day. The policies' penalty and margin were chosen on generated workloads. The per-unit policy has half the shared one's
steps.
"""

import argparse
import hashlib
import itertools
import time
from pathlib import Path
from typing import Any

import numpy as np
from _common import Results, print_table

from hf_optim import cooling
from hf_optim.cooling.layout import OFFSET_RANGE, PRESSURE_RANGE, scaled
from hf_optim.cooling.simulation import Simulation

LIMIT, ALLOWED_SHARE = 50.0, 0.001
STEPS = {"shared": 800_000, "central": 800_000, "per_unit": 400_000}
PRESSURES, OFFSETS, THRESHOLDS = np.arange(25, 38.1, 0.5), np.arange(5, 11.1, 0.25), (40.0, 46.0, 50.0)


def judge(controller: cooling.Controller, recorded: cooling.Workload) -> dict[str, Any]:
    day = cooling.simulate(controller, recorded, temperature_limit=LIMIT, progress=False)
    generated = cooling.simulate(controller, cooling.generate_workload(seed=100), progress=False)
    names = "fan_power", "pump_power", "power", "share_over_limit", "peak_temperature"
    return {name: getattr(day, name) for name in names} | {"generated": [generated.power, generated.share_over_limit]}


def tuned_rule(recorded: cooling.Workload) -> dict[str, Any]:
    """The grid's cheapest rule that keeps the limit on the recorded day itself. A batch runs all setpoints at once."""
    grid, feasible = np.array(list(itertools.product(PRESSURES, OFFSETS))), []
    for threshold in THRESHOLDS:
        sites = Simulation(len(grid), workload=recorded, temperature_limit=LIMIT, episode_steps=None)
        rule = cooling.Guideline36(supply=20.0, valves="proportional", request_above=threshold)
        observation, energy, over = sites.reset(np.random.default_rng(0)), np.zeros(len(grid)), np.zeros(len(grid))
        for _ in range(len(recorded)):
            cabinets, towers = sites.layout.split_action(rule.act(observation))
            cabinets[..., 1], towers[..., 0] = scaled(grid[:, :1], PRESSURE_RANGE), scaled(grid[:, 1:], OFFSET_RANGE)
            step = sites.step(sites.layout.join_action(cabinets, towers))
            observation, info = step.observation, sites.info(step.readings)
            energy += info["fan_power"] + info["pump_power"]
            over += info["groups_over_limit"]
        feasible += [
            (energy[n], *grid[n], threshold) for n in np.flatnonzero(over <= ALLOWED_SHARE * recorded.loads.size)
        ]
    if not feasible:
        raise SystemExit(f"error: on this day no rule of the grid keeps the limit of {LIMIT:g} °C.")
    best: dict[str, Any] = dict(zip(("pressure", "tower_offset", "request_above"), min(feasible)[1:], strict=True))
    return judge(cooling.Guideline36(supply=20.0, valves="proportional", **best), recorded) | {"setpoints": best}


def trained(kind: Any, steps: int, seed: int, folder: Path, recorded: cooling.Workload) -> dict[str, Any]:
    is_resumed, start = folder.exists(), time.process_time()
    policy = cooling.train_policy(kind, steps=steps, seed=seed, output_dir=folder)
    return {"seconds": None if is_resumed else time.process_time() - start, **judge(policy, recorded)}


def distilled(folder: Path, recorded: cooling.Workload) -> dict[str, Any]:
    start = time.process_time()
    tree = cooling.distill(cooling.Policy.from_pretrained(folder), max_depth=8)
    return {"seconds": time.process_time() - start, **judge(tree, recorded)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--seeds", type=int, default=3, help="of the shared policy; the other kinds get one")
    options = parser.parse_args()
    recorded, folder = cooling.read_workload(options.data, cabinets=5), options.output / "cooling_control"
    settings = {"data": hashlib.sha256(options.data.read_bytes()).hexdigest(), "steps": STEPS}
    results = Results(folder / "results.json", settings)
    results.get("Guideline 36", judge, cooling.Guideline36(), recorded)
    rule = results.get("Best tuned rule", tuned_rule, recorded)
    for kind, steps in STEPS.items():
        for seed in range(options.seeds if kind == "shared" else 1):
            results.get(f"{kind}, seed {seed}", trained, kind, steps, seed, folder / f"{kind}-{seed}", recorded)
    results.get("Tree of shared, seed 0", distilled, folder / "shared-0", recorded)
    print_table(
        [
            "Controller",
            "Fans",
            "Pumps",
            "Both, kW",
            "Against the rule",
            "Over 50 °C",
            "Peak, °C",
            "Training, s",
            "Generated day",
        ],
        [
            [
                name,
                *(f"{run[key]:.1f}" for key in ("fan_power", "pump_power", "power")),
                f"{run['power'] / rule['power'] - 1:+.0%}",
                f"{run['share_over_limit']:.3%}",
                f"{run['peak_temperature']:.1f}",
                f"{run['seconds']:.0f}" if run.get("seconds") else "",
                "{:.1f} kW, {:.1%}".format(*run["generated"]),
            ]
            for name, run in results.runs.items()
        ],
    )
    print("\nThe best tuned rule:", *(f"{name}={value:g}" for name, value in rule["setpoints"].items()))


if __name__ == "__main__":
    main()
