"""Fits the time model's rates to real runs, and says how well they hold for a family that was left out."""

from dataclasses import asdict, astuple, replace
from statistics import mean, median

import numpy as np
from scipy.optimize import least_squares

from msctx.sizing.estimate import estimate
from msctx.sizing.memory import MemoryModel
from msctx.sizing.rates import RATES, Rates
from msctx.sizing.speed import TimeModel
from tests.sizing.references import real_runs

FIRST_GUESS = Rates(0.75, 0.45, 0.5, 0.7, 4, 0.7, 3e-4, 5e-3, 0.05)
LIMITS = Rates(0.95, 0.95, 0.95, 1, 16, 1, 1e-2, 5e-2, 0.5)


def runs():
    for family, _, job, seconds in real_runs():
        sized = estimate(job)
        yield family, MemoryModel(sized.shape, job.layout), sized, seconds


def errors(rates, some):
    times = [TimeModel(model, replace(sized.cluster, rates=rates)).step(sized.stages) for _, model, sized, _ in some]
    return np.array([time.total / run[-1] for time, run in zip(times, some, strict=True)]) - 1


def fitted(some):
    """A run that is far off counts less, and a rate that no run shows stays near its first guess."""
    first = np.log(astuple(FIRST_GUESS))

    def residuals(logs):
        return np.concatenate([np.log1p(errors(Rates(*np.exp(logs)), some)), 0.05 * (logs - first)])

    best = least_squares(residuals, first, bounds=(-np.inf, np.log(astuple(LIMITS))), loss="cauchy", f_scale=0.1)
    return Rates(*np.exp(best.x))


def summary(found):
    found = np.abs(found)
    return f"{len(found)} runs: median error {median(found):.1%}, mean {mean(found):.1%}, worst {max(found):.0%}"


def fit():
    every = list(runs())
    print({name: float(f"{rate:.2g}") for name, rate in asdict(fitted(every)).items()})
    print("with the package's rates,", summary(errors(RATES, every)))
    held_out = []
    for family in sorted({run[0] for run in every}):
        rates = fitted([run for run in every if run[0] != family])
        held_out += list(errors(rates, [run for run in every if run[0] == family]))
    print("each family by a fit to the others,", summary(held_out))
