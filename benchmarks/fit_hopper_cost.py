"""Fits the Hopper cost model's rates to measured times, and says how well it then chooses.

    python benchmarks/fit_hopper_cost.py benchmarks/hopper_timings.csv

Each row has a shape, a form of `fp8-iree bench`, a kernel configuration, microseconds and a card.
The rates are an H100's, and an H200 is taken to differ only in the speed of its memory.
"""

import csv
import sys
from collections import defaultdict
from dataclasses import asdict, astuple, replace
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from compiler_plugin import driver
from compiler_plugin.options import Options
from compiler_plugin.planning import hopper_cost
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.planning.hopper import HopperPlanner
from compiler_plugin.planning.hopper_cost import Rates
from compiler_plugin.targets import find_target
from fp8_iree.compiler.layers import layer_source
from fp8_iree_bench import weight_sections
from fp8_iree_bench.cases import Case

TARGET = find_target("sm_90a")
#: The time that each card takes to stream weights, over an H100's.
MEMORY_TIMES = {"H100": 1.0, "H200": 0.71}


@cache
def planner(form, shape=(128, 128, 1024)):
    """The problem of this form. The cost model is given the sizes apart, so any serve for it."""
    case = Case(shape, form)
    layer = weight_sections.layer(case.shape, form) if form in weight_sections.FORMS else case.layer
    (problem,) = driver.problems(layer_source(layer), form, Options(TARGET, case.accumulate))
    return HopperPlanner(problem, TARGET)


def predictor(row):
    config = KernelConfig.parse(row["config"])
    m, n, k = map(int, row["shape"].split("x"))
    sizes = (n, m, k) if config.swap else (m, n, k)
    plan = planner(row["form"]).plan(config)
    return lambda rates: hopper_cost.microseconds(plan, *sizes, on_card(rates, row["card"]))


@lru_cache(len(MEMORY_TIMES))
def on_card(rates, card):
    return replace(rates, memory_mib=rates.memory_mib * MEMORY_TIMES[card])


def fit(loss):
    """A search along each rate's logarithm in turn, from the present rates, in shrinking steps."""
    logs = np.log(astuple(Rates()))
    least = loss(logs)
    for size in (0.6, 0.3, 0.15, 0.07, 0.3, 0.15, 0.07, 0.03):
        for step in np.concatenate([np.eye(len(logs)), -np.eye(len(logs))]) * size:
            while (tried := loss(logs + step)) < least * 0.999:
                logs, least = logs + step, tried
    return logs


def main(path):
    rows = list(csv.DictReader(Path(path).read_text().splitlines()))
    measured = np.array([float(row["us"]) for row in rows])
    predictors = list(map(predictor, rows))
    problems = defaultdict(list)
    for number, row in enumerate(rows):
        problems[row["shape"], row["form"], row["card"]].append(number)

    def predictions(logs):
        rates = Rates(*np.exp(logs).tolist())
        return np.array([predict(rates) for predict in predictors])

    def loss(logs):
        """Each timing's error, and what a choice that is a little unsure loses on each problem."""
        predicted = predictions(logs)
        error, regret = np.log(predicted / measured), 0
        for members in problems.values():
            # An error that all of a problem's kernels share changes no choice, so it counts less.
            error[members] -= 0.7 * np.average(error[members], weights=weights[members])
            chance = (predicted[members].min() / predicted[members]) ** 100
            lost = np.log(measured[members] / measured[members].min())
            regret += np.average(lost, weights=chance) * weights[members].sum()
        return weights @ np.abs(error) + 4 * regret

    # Only kernels that are nearly the best for their problem decide a choice.
    weights = np.empty(len(rows))
    for members in problems.values():
        weights[members] = (measured[members].min() / measured[members]) ** 3
        # Long kernels are timed less often, and more exactly.
        weights[members] *= measured[members].min() ** 0.5 / weights[members].sum()
    logs = fit(loss)
    for name, value in asdict(Rates(*np.exp(logs).tolist())).items():
        print(f"{name}: float = {float(f'{value:.3g}')}")

    predicted = predictions(logs)
    losses = [measured[m][predicted[m].argmin()] / measured[m].min() - 1 for m in problems.values()]
    print(f"over {len(rows)} timings of {len(problems)} problems")
    print(f"its choice loses {np.mean(losses):.1%} on average and {max(losses):.1%} at worst")


if __name__ == "__main__":
    main(sys.argv[1])
