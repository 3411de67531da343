"""What to train next. It follows from the folder alone, so a resumed or enlarged sweep needs no other state.

Ray Tune's own schedulers and searchers judge single runs, and keep what they know in pickles. These judge a
configuration by all its seeds.
"""

import math
import random
from collections.abc import Iterator

from rl_cluster.errors import import_extra
from rl_cluster.runs.replay_files import copy_with_replay
from rl_cluster.sweeps.design import REDUCTION_FACTOR, Values
from rl_cluster.sweeps.ranking import outcomes_at, sort_key
from rl_cluster.sweeps.sweep_folder import Configuration, RungTrial, Sweep

PERTURBATION = 0.2  # How far PBT moves a value, as a fraction of its range.


def draw_samples(sweep: Sweep) -> None:
    """Random search. Every grid point gets the same samples, and adding samples leaves the earlier ones unchanged."""
    design = sweep.design
    for point, members in sweep.members.items():
        for sample in range(len(members), design.samples * (design.tune.search == "random")):
            drawn = {}
            for key, axis in design.ranges.items():
                quantile, own = random.Random(f"{design.seeds[0]} {sample} {key}").random(), design.settings.get(key)
                # A population's first member starts from the job's own values.
                from_job = design.tune.scheduler == "pbt" and sample == 0 and isinstance(own, int | float)
                drawn[key] = axis.at(axis.quantile_of(own) if from_job else quantile)
            sweep.job(sweep.add(point, drawn))


def due(sweep: Sweep) -> Iterator[RungTrial]:
    """The rung trials that can run now or are running, most urgent first. Optuna is asked lazily, as they are taken."""
    design = sweep.design
    if design.tune.scheduler == "pbt":
        rung_trials = [item for members in sweep.members.values() for item in _pbt(sweep, members)]
    else:
        rung_trials = [item for group in sweep.by_environment() for item in _asha(sweep, group)]
    # Lower rungs go first, because promotions from a fuller rung are less often wasted.
    rung_trials.sort(key=lambda item: item.milestone or math.inf)
    first = design.milestones[0]
    yield from (item for item in rung_trials if item.milestone == first)
    for point, members in sweep.members.items():
        while len(members) < design.samples:
            configuration = sweep.add(point, _ask_optuna(sweep, members))
            sweep.save_index()
            yield from sweep.rung_trials(configuration, first)
    yield from (item for item in rung_trials if item.milestone != first)


def _missing(sweep: Sweep, candidates: list[Configuration], milestone: int | None) -> list[RungTrial]:
    return [each for item in candidates for each in sweep.rung_trials(item, milestone) if not sweep.outcome(each)]


def _ranked(sweep: Sweep, candidates: list[Configuration], milestone: int | None) -> dict[Configuration, tuple]:
    """The sort key of each candidate that has reached the milestone, best first."""
    found = {item: sort_key(sweep.design, done) for item in candidates if (done := outcomes_at(sweep, item, milestone))}
    return dict(sorted(found.items(), key=lambda entry: entry[1], reverse=True))


def _asha(sweep: Sweep, candidates: list[Configuration]) -> Iterator[RungTrial]:
    """ASHA: the best third at a rung are promoted to the next, without waiting for the rung to fill."""
    milestones = sweep.design.milestones
    rung_is_full = all(len(members) == sweep.design.samples for members in sweep.members.values())
    for rung, milestone in enumerate(milestones):
        missing = _missing(sweep, candidates, milestone)
        yield from missing
        if milestone:
            rung_is_full = rung_is_full and not missing
            order = [
                item
                for item in _ranked(sweep, candidates, milestone)
                if not any("error" in outcome for outcome in outcomes_at(sweep, item, milestone) or ())
            ]
            promoted = (math.ceil if rung_is_full else math.floor)(len(order) / REDUCTION_FACTOR)
            above = milestones[rung + 1]
            begun = [item for item in order[promoted:] if any(map(sweep.outcome, sweep.rung_trials(item, above)))]
            candidates = order[:promoted] + begun


def _pbt(sweep: Sweep, members: list[Configuration]) -> list[RungTrial]:
    """Population-based training: at each milestone, the worst quarter exploit the best quarter, seed for seed."""
    design, reviewed = sweep.design, max(member.reviewed for member in members)
    for milestone in (item for item in design.milestones if item is None or item > reviewed):
        if (missing := _missing(sweep, members, milestone)) or milestone is None:
            break
        sort_keys, quarter = _ranked(sweep, members, milestone), max(1, len(members) // 4)
        order = list(sort_keys)
        for member in order[-quarter:]:
            rng = random.Random(f"{design.seeds[0]} {member.number} {milestone}")
            if sort_keys[donor := rng.choice(order[:quarter])] > sort_keys[member]:
                # A crash before the index is saved only repeats this copy, as no donor has trained further yet.
                for source, target in zip(sweep.trials(donor), sweep.trials(member), strict=True):
                    copy_with_replay(sweep.path / source, sweep.path / target)
                drawn = _perturbed(sweep, donor.drawn, rng)
                member.exploits.append({"steps": milestone, "donor": donor.number, "from": member.drawn, "to": drawn})
                sweep.redraw(member, drawn)
        for member in members:
            member.reviewed = milestone
        sweep.save_index()
    return missing


def _perturbed(sweep: Sweep, drawn: Values, rng: random.Random) -> Values:
    moved = {}
    for key, axis in sweep.design.ranges.items():
        quantile = axis.quantile_of(drawn[key]) + rng.uniform(-1, 1) * (0.75 if axis.choice else PERTURBATION)
        moved[key] = axis.at(min(max(quantile, 0), 1))
    return moved


def _ask_optuna(sweep: Sweep, members: list[Configuration]) -> Values:
    """The study is made afresh from the folder. It learns from the first milestone, which every member reaches."""
    optuna = import_extra("optuna", "search: optuna", "optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    design, kinds = sweep.design, optuna.distributions
    # Optuna searches over quantiles, so that `Range.at` alone defines each kind of range.
    space = {key: kinds.FloatDistribution(0, 1) for key in design.ranges}
    for key, axis in design.ranges.items():
        if axis.choice:
            space[key] = kinds.CategoricalDistribution([axis.quantile_of(value) for value in axis.choice])
    sampler = optuna.samplers.TPESampler(seed=(design.seeds[0] * 10_007 + len(members)) % 2**32)
    study = optuna.create_study(sampler=sampler, direction="minimize")
    for position, member in enumerate(_ranked(sweep, members, design.milestones[0])):
        tried = {key: axis.quantile_of(member.drawn[key]) for key, axis in design.ranges.items()}
        study.add_trial(optuna.trial.create_trial(params=tried, distributions=space, value=position))
    return {key: design.ranges[key].at(quantile) for key, quantile in study.ask(space).params.items()}
