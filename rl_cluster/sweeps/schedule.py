"""What to train next. It follows from the folder alone, so a resumed or enlarged sweep needs no other state.

Ray Tune's own schedulers and searchers judge single runs, and keep what they know in pickles. These judge a
configuration by all its seeds.
"""

import math
import random
from collections.abc import Iterator

from rl_cluster.errors import import_extra
from rl_cluster.runs.checkpoints import copy_checkpoint
from rl_cluster.sweeps.design import REDUCTION, Values
from rl_cluster.sweeps.ranking import outcomes_at, standing
from rl_cluster.sweeps.sweep_folder import Configuration, Leg, Sweep

PERTURBATION = 0.2  # Of a range's width.


def draw_samples(sweep: Sweep) -> None:
    """Every point of the grid gets the same draws, and more samples leave the earlier ones as they were."""
    design = sweep.design
    for point, members in sweep.members.items():
        for sample in range(len(members), design.samples * (design.tune.search == "random")):
            drawn = {}
            for key, axis in design.ranges.items():
                place, own = random.Random(f"{design.seeds[0]} {sample} {key}").random(), design.settings.get(key)
                # A population's first member starts from the job's own values.
                from_job = design.tune.scheduler == "pbt" and sample == 0 and isinstance(own, int | float)
                drawn[key] = axis.at(axis.place_of(own) if from_job else place)
            sweep.job(sweep.add(point, drawn))


def due(sweep: Sweep) -> Iterator[Leg]:
    """The legs that can run now, or are running, most urgent first. Optuna is asked only as they are taken."""
    design = sweep.design
    if design.tune.scheduler == "pbt":
        legs = [leg for members in sweep.members.values() for leg in _evolve(sweep, members)]
    else:
        legs = [leg for group in sweep.by_environment() for leg in _halve(sweep, group)]
    # The fuller a rung is, the fewer promotions from it are wasted.
    legs.sort(key=lambda leg: leg.milestone or math.inf)
    first = design.milestones[0]
    yield from (leg for leg in legs if leg.milestone == first)
    for point, members in sweep.members.items():
        while len(members) < design.samples:
            configuration = sweep.add(point, _ask_optuna(sweep, members))
            sweep.save_index()
            yield from sweep.legs(configuration, first)
    yield from (leg for leg in legs if leg.milestone != first)


def _missing(sweep: Sweep, field: list[Configuration], milestone: int | None) -> list[Leg]:
    return [leg for item in field for leg in sweep.legs(item, milestone) if not sweep.outcome(leg)]


def _standings(sweep: Sweep, field: list[Configuration], milestone: int | None) -> dict[Configuration, tuple]:
    """Of those that have got there, best first."""
    found = {item: standing(sweep.design, done) for item in field if (done := outcomes_at(sweep, item, milestone))}
    return dict(sorted(found.items(), key=lambda entry: entry[1], reverse=True))


def _halve(sweep: Sweep, field: list[Configuration]) -> Iterator[Leg]:
    """ASHA: the best third of those at a rung go on to the next, without waiting for the rest to arrive."""
    milestones = sweep.design.milestones
    settled = all(len(members) == sweep.design.samples for members in sweep.members.values())
    for rung, milestone in enumerate(milestones):
        missing = _missing(sweep, field, milestone)
        yield from missing
        if milestone:
            settled = settled and not missing
            order = [
                item
                for item in _standings(sweep, field, milestone)
                if not any("error" in outcome for outcome in outcomes_at(sweep, item, milestone) or ())
            ]
            kept = (math.ceil if settled else math.floor)(len(order) / REDUCTION)
            begun = [item for item in order[kept:] if any(map(sweep.outcome, sweep.legs(item, milestones[rung + 1])))]
            field = order[:kept] + begun


def _evolve(sweep: Sweep, members: list[Configuration]) -> list[Leg]:
    """Population-based training: at each milestone, the worst quarter take over from the best, seed for seed."""
    design, reviewed = sweep.design, max(member.reviewed for member in members)
    for milestone in (item for item in design.milestones if item is None or item > reviewed):
        if (missing := _missing(sweep, members, milestone)) or milestone is None:
            break
        standings, quarter = _standings(sweep, members, milestone), max(1, len(members) // 4)
        order = list(standings)
        for member in order[-quarter:]:
            rng = random.Random(f"{design.seeds[0]} {member.number} {milestone}")
            if standings[donor := rng.choice(order[:quarter])] > standings[member]:
                # A crash before the index is saved only repeats this: no donor has moved on yet.
                for theirs, ours in zip(sweep.legs(donor, milestone), sweep.legs(member, milestone), strict=True):
                    copy_checkpoint(sweep.path / theirs.trial, sweep.path / ours.trial)
                drawn = _nearby(sweep, donor.drawn, rng)
                member.exploits.append({"steps": milestone, "donor": donor.number, "from": member.drawn, "to": drawn})
                sweep.redraw(member, drawn)
        for member in members:
            member.reviewed = milestone
        sweep.save_index()
    return missing


def _nearby(sweep: Sweep, drawn: Values, rng: random.Random) -> Values:
    moved = {}
    for key, axis in sweep.design.ranges.items():
        place = axis.place_of(drawn[key]) + rng.uniform(-1, 1) * (0.75 if axis.choice else PERTURBATION)
        moved[key] = axis.at(min(max(place, 0), 1))
    return moved


def _ask_optuna(sweep: Sweep, members: list[Configuration]) -> Values:
    """The study is made afresh from the folder. It learns from the first milestone, which every member reaches."""
    optuna = import_extra("optuna", "search: optuna", "optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    design, kinds = sweep.design, optuna.distributions
    # Optuna sees places from 0 to 1, so each kind of range is read in one way only.
    places = {
        key: [axis.place_of(value) for value in axis.choice] if axis.choice else None
        for key, axis in design.ranges.items()
    }
    space = {
        key: kinds.CategoricalDistribution(own) if own else kinds.FloatDistribution(0, 1) for key, own in places.items()
    }
    sampler = optuna.samplers.TPESampler(seed=(design.seeds[0] * 10_007 + len(members)) % 2**32)
    study = optuna.create_study(sampler=sampler, direction="minimize")
    for position, member in enumerate(_standings(sweep, members, design.milestones[0])):
        tried = {key: axis.place_of(member.drawn[key]) for key, axis in design.ranges.items()}
        study.add_trial(optuna.trial.create_trial(params=tried, distributions=space, value=position))
    return {key: design.ranges[key].at(place) for key, place in study.ask(space).params.items()}
