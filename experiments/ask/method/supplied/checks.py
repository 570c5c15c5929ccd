"""The label's own subspace has been fitted on nothing else. A supplied one may have been."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from jaxtyping import Float

from experiments.ask.method.effects import LEAST_EFFECT, effect_of
from experiments.ask.method.site_checks import SIDE
from experiments.ask.method.targets import Candidate
from experiments.method.checks import FEWEST_UNITS, Check
from experiments.method.correlates import Rival
from experiments.method.fit import LabelSubspace, fit_subspace
from stats.lookup import lookup
from stats.subspace import Basis

_DEVIATIONS = 3  # of the random subspaces' effects
_CHECKS = (
    Check("beat random subspaces of its rank", "shift", "random_subspace"),
    Check("beat subspaces that are fitted to random labels", "shift", "noise", smallest=0),
    Check("act where the label's own shift does", "own", smallest=LEAST_EFFECT),
    Check("stay within twice the effect of the label's own shift", "own", "half", smallest=0),
)


def _drops_within(
    own: Candidate, bases: Sequence[Sequence[Basis]]
) -> Float[np.ndarray, "draw chosen"]:
    """`bases` has the draws of each target."""
    subspaces = [target.subspace for target in own.targets]
    draws = [map(LabelSubspace.confined_to, subspaces, at) for at in zip(*bases, strict=True)]
    _, drops = own.drops(dict(enumerate(own.within(list(at)).edit("shift") for at in draws)))
    return np.stack(list(drops.values()))


def earns_its_effect(tested: Candidate) -> pd.DataFrame:
    """Any wide enough subspace holds some of the label's shift, and so does any that follows the
    texts' main variation. One that lies between the label and what later layers read writes into
    that, although the model itself does not. It then does more than the label's own shift."""
    examples = tested.examples
    given = [(target.place.supplied[target.site], target.x) for target in tested.targets]
    own = tested.within([fit_subspace(x, examples) for _, x in given])
    clean, drops = own.drops({"own": own.edit("shift")})
    random = _drops_within(own, [supplied.controls() for supplied, _ in given])
    spread = random.mean(axis=1).std(ddof=1)
    drops["random_subspace"] = random.mean(axis=0) + _DEVIATIONS * spread
    noise = _drops_within(own, [supplied.of_noise(x, examples) for supplied, x in given])
    # Where the label is the main variation, noise finds it too. Half of its effect is then enough.
    drops["noise"] = min(max(noise, key=np.mean), drops["own"] / 2, key=np.mean)
    evidence = tested.evidence | {
        name: effect_of(at, clean, examples) for name, at in drops.items()
    }
    evidence["half"] = replace(evidence["shift"], values=evidence["shift"].values / 2)
    return tested.checks("use", _CHECKS, evidence)


def sides_with_label(tested: Candidate, rival: Rival) -> pd.DataFrame:
    """A subspace that was fitted to a correlate holds some of the label too, and
    that part works. But where the two disagree, it follows the correlate about as often."""
    examples = tested.examples.as_classes
    rows = examples.all_rows
    guesses = lookup(rival.values[rows], examples.labels[rows], rival.values[rows])
    differs = guesses != examples.labels[rows]
    rows, guesses = rows[differs], guesses[differs]
    if len(set(examples.groups[rows])) < FEWEST_UNITS:
        return pd.DataFrame()
    sides = []
    for target in tested.fitted_by(partial(fit_subspace, examples=examples)).targets:
        distances = np.full((len(rows), examples.labels.max() + 1), np.inf)
        distances[:, target.subspace.labels] = target.subspace.distances(target.x[rows])
        own, rivals = (distances[range(len(rows)), at] for at in (examples.labels[rows], guesses))
        sides.append(np.where(own < rivals, 1, -1))
    evidence = {"side": examples.mean_over(np.mean(sides, axis=0), rows)}
    checks = tested.checks(
        SIDE, [Check(f"side against {rival.name}", "side", smallest=0)], evidence
    )
    return checks.assign(column=rival.name, disagreeing=len(rows))
