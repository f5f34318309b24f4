"""Fits the Hopper cost model's rates to measured times, and says how well it then chooses.

    python benchmarks/fit_hopper_cost.py benchmarks/hopper_timings.csv

Each row has a shape, a form of `fp8-iree bench`, a kernel configuration and microseconds.
"""

import csv
import sys
from collections import defaultdict
from dataclasses import asdict, astuple
from functools import cache
from pathlib import Path

import numpy as np

from compiler_plugin import driver
from compiler_plugin.options import Options
from compiler_plugin.planning import hopper_cost
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.hopper import HopperPlanner
from compiler_plugin.planning.hopper_cost import Rates
from compiler_plugin.targets import find_target
from fp8_iree.bench.cases import Case, layer_source

TARGET = find_target("sm_90a")


@cache
def planner(form):
    """For any sizes: the cost model is given them apart."""
    case = Case((128, 128, 1024), form)
    (problem,) = driver.problems(layer_source(case.layer), form, Options(TARGET, case.accumulate))
    return HopperPlanner(problem, TARGET)


def predictor(row):
    config = KernelConfig.parse(row["config"])
    m, n, k = map(int, row["shape"].split("x"))
    sizes = (n, m, k) if config.swap else (m, n, k)
    plan = planner(row["form"]).plan(config)
    return lambda rates: hopper_cost.microseconds(plan, *sizes, rates)


def fit(errors, weights):
    """Damped Gauss-Newton on the rates' logarithms, which keeps them positive."""
    logs = np.log(astuple(Rates()))
    for _ in range(25):
        now = errors(logs)
        slopes = np.stack(
            [(errors(logs + step) - now) / 0.01 for step in np.eye(len(logs)) * 0.01], 1
        )
        robust = weights / np.maximum(np.abs(now), 0.02)
        normal = slopes.T @ (slopes * robust[:, None]) + 0.5 * np.eye(len(logs))
        logs -= np.clip(np.linalg.solve(normal, slopes.T @ (now * robust)), -0.4, 0.4)
    return logs


def main(path):
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    measured = np.array([float(row["us"]) for row in rows])
    predictors = list(map(predictor, rows))
    problems = defaultdict(list)
    for number, row in enumerate(rows):
        problems[row["shape"], row["form"]].append(number)

    def errors(logs):
        rates = Rates(*np.exp(logs).tolist())
        error = np.log(np.array([predict(rates) for predict in predictors]) / measured)
        # An error that all of a problem's kernels share changes no choice, so it counts for less.
        for members in problems.values():
            error[members] -= 0.8 * np.average(error[members], weights=weights[members])
        return error

    # Only kernels that are nearly the best for their problem decide a choice.
    weights = np.empty(len(rows))
    for members in problems.values():
        weights[members] = (measured[members].min() / measured[members]) ** 3
        # Long kernels are timed less often, and more exactly.
        weights[members] *= measured[members].min() ** 0.5 / weights[members].sum()
    logs = fit(errors, weights)
    for name, value in asdict(Rates(*np.exp(logs).tolist())).items():
        print(f"{name}: float = {float(f'{value:.3g}')}")

    error = errors(logs)
    predicted = measured * np.exp(error)
    losses = [measured[m][predicted[m].argmin()] / measured[m].min() - 1 for m in problems.values()]
    print(f"over {len(rows)} timings of {len(problems)} problems")
    print(f"its choice loses {np.mean(losses):.1%} on average and {max(losses):.1%} at worst")


if __name__ == "__main__":
    main(sys.argv[1])
