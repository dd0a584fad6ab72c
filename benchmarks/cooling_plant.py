"""The cooling plant on a recorded day under fixed setpoints, and the environments' speed.

python benchmarks/cooling_plant.py --data frontier_2024-04-07.csv.gz

`cooling_control.py --help` says where to get the day.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import gymnasium
from _common import print_table

from hf_optim import cooling
from hf_optim.utils.files import write_text

NAME = "LiquidCooling-v0"
SETTINGS: list[tuple[Any, float, float]] = [
    ("equal", 27.5, 5.56),
    ("proportional", 27.5, 5.56),
    ("proportional", 27.5, 10.0),
    ("proportional", 38.0, 5.56),
]


def steps_a_second(env: Any, steps: int, count: int = 1) -> float:
    """In processor time, with resets, and after the compiler's first call."""
    actions = [env.action_space.sample() for _ in range(100)]
    env.reset(seed=0)
    env.step(actions[0])
    start = time.process_time()
    for step in range(steps):
        is_over = env.step(actions[step % len(actions)])[3]
        if count == 1 and is_over:
            env.reset()
    return steps * count / (time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    workload, table = cooling.read_workload(options.data, cabinets=5), []
    for valves, pressure, offset in SETTINGS:
        rule = cooling.FixedSetpoints(supply=28.0, pressure=pressure, tower_offset=offset, valves=valves)
        day = cooling.simulate(rule, workload)
        figures = day.readings.blades.mean(), day.peak_temperature, day.fan_power, day.pump_power
        table.append([valves, pressure, f"{offset:.2f}", *(f"{figure:.1f}" for figure in figures)])
    print_table(["Valves", "psi", "Tower offset, K", "Mean °C", "Peak °C", "Fans, kW", "Pumps, kW"], table)
    speeds = {
        "gymnasium.make": steps_a_second(gymnasium.make(NAME), 20_000),
        "gymnasium.make_vec, 256 environments": steps_a_second(gymnasium.make_vec(NAME, 256), 2000, 256),
    }
    print_table(["Environment", "Steps a second"], ([name, f"{speed:,.0f}"] for name, speed in speeds.items()))
    write_text(options.output / "cooling_plant.json", json.dumps({"table": table, "speeds": speeds}, indent=1) + "\n")


if __name__ == "__main__":
    main()
