"""Sweeps whose trials are scored by a formula, for testing what is decided from the scores."""

from rl_cluster.job_file import read_settings
from rl_cluster.sweeps.schedule import draw_samples, due
from rl_cluster.sweeps.sweep_folder import Sweep, design_for, is_sweep

BASE = {"env": "CartPole-v1", "workers": 0, "stop": {"steps": 9000}}


def open_sweep(path, tune, **settings):
    return _opened(path, BASE | settings | {"tune": tune}, {})


def reopen_sweep(path, file="job.yaml", overrides=None):
    """As `resume` does, or as `tune` does with another job file."""
    return _opened(path, read_settings(path / file), overrides or {})


def _opened(path, settings, overrides):
    sweep = Sweep(design_for(settings, overrides, path), path if is_sweep(path) else None)
    sweep.path = path
    draw_samples(sweep)
    sweep.save_job()
    sweep.save_index()
    return sweep


def play(sweep, score, most=10_000):
    """`score` maps values and a seed to a number, or to keys of the outcome. Returns the rung trials that ran."""
    rung_trials = []
    while len(rung_trials) < most and (rung_trial := next(due(sweep), None)):
        result = score(sweep.values(rung_trial.configuration), rung_trial.seed)
        result = result if isinstance(result, dict) else {"score": result}
        usual = {"steps": rung_trial.milestone or 9000, "seconds": 1.0, "return_mean": 0.0, "stop_reason": "steps"}
        sweep.record(rung_trial, result if "error" in result else usual | result)
        rung_trials.append(rung_trial)
    return rung_trials
