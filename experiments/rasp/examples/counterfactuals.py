"""A program's swaps become the method's pairs: what a model that runs it should write."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product

import numpy as np
import pandas as pd

from experiments.console import note
from experiments.method.interchange.verdicts import NO_CHANGE, TOO_FEW_CHANGES
from experiments.method.pairs import Counterfactuals, PairSets
from experiments.method.verdicts import ONLY_OUTPUT
from experiments.rasp.examples.encoding import Encoding, with_outputs
from experiments.rasp.examples.sample import Dependents
from experiments.rasp.examples.sequences import Sequences, familiar_rows
from experiments.rasp.plans.plan import Plan
from jax_rasp.probe import fitted_rows
from jax_rasp.tasks import pairs as program_pairs
from jax_rasp.tasks.corruptions import corrupt
from jax_rasp.tasks.data import is_scored
from jax_rasp.tasks.regions import INPUT, LATER_OUTPUT, Regions, marks_in, place_name
from jax_rasp.tasks.task import EOS, Rows, lengths_of
from jax_rasp.tasks.tracing import Traced, trace_rows
from stats.errors import InputError
from stats.inputs import Inputs

# Of interchange_pairs.
_SHARES = {"fit": 1, "validation": 1 / 8, "test": 1 / 4, "longer": 1 / 16, "single": 1 / 8}

Drawn = Mapping[str, program_pairs.SequencePairs]


def _sequences(plan: Plan, rows: Sequences) -> dict[str, Rows]:
    """Only `test` and `single` share sequences, and training drew none that is scored."""
    data = plan.settings.data
    fitted = fitted_rows(np.arange(len(rows.fit)), data.seed)
    short = lengths_of(rows.test) <= data.train_length
    parts = {
        "fit": rows.fit[fitted],
        "validation": rows.fit[~fitted],
        "test": rows.test[short, : data.train_length],
        "longer": rows.test[~short],
        "single": rows.test[short, : data.train_length],
    }
    return {part: sequences for part, sequences in parts.items() if len(sequences)}


def _draw(
    plan: Plan,
    name: str,
    sequences: Mapping[str, Rows],
    trace: Callable[[str], Traced],
    pairing: program_pairs.Pairing,
) -> Drawn:
    drawn, data = {}, plan.settings.data
    for number, (part, rows) in enumerate(sequences.items()):
        count = max(2, int(_SHARES[part] * plan.sizes.interchange_pairs))
        rng = np.random.default_rng([data.seed, number])
        kind = pairing._replace(single=part == "single")
        pairs = program_pairs.draw_pairs(
            plan.task.program, name, rows, trace(part), data.items, count, rng, kind
        )
        if len(pairs.base):
            drawn[part] = pairs
        elif part == "fit":
            break
    return drawn


def _obstacle(drawn: Drawn) -> str:
    if not drawn:
        return NO_CHANGE
    enough = {"fit", "validation", "test"} <= set(drawn) and len(set(drawn["test"].base)) > 1
    return "" if enough else TOO_FEW_CHANGES


def _cut(
    whole: Inputs, swapped: program_pairs.Mask, stretches: Sequence[tuple[int, np.ndarray]]
) -> Inputs:
    """For each stretch, its pair's text up to the stretch's last position. `whole` has a mark for
    every position, and the swapped ones are kept."""
    ids, marks = [], []
    for pair, positions in stretches:
        ends = np.array(whole.marks[pair][: positions[-1] + 1])
        ids.append(whole.ids[pair][: ends[-1] + 1])
        marks.append(ends[swapped[pair, : len(ends)]].tolist())
    return Inputs(ids, marks, [[] for _ in ids], whole.prefix)


def encode_pairs(
    encoding: Encoding, rows: Rows, pairs: program_pairs.SequencePairs, items: int
) -> Counterfactuals:
    """The base's own tokens are fed throughout, and each output position is an outcome.

    Where items take several tokens, the expected item has to be fed to be scored. Each position
    then gets a text to itself.
    """
    spelled = {item: encoding.spell(item) for item in (EOS, *range(items))}
    counted = pairs.changed | pairs.kept
    if all(len(tokens) == 1 for tokens in spelled.values()):
        outputs = pairs.reach & is_scored(rows)[pairs.base]
        stretches = [(pair, np.flatnonzero(row)) for pair, row in enumerate(outputs)]
    else:
        outputs = counted
        stretches = [(pair, np.array([position])) for pair, position in np.argwhere(outputs)]
    base, source, wrong_source = (
        _cut(encoding.whole(rows[numbers], pairs.reach), pairs.swapped, stretches)
        for numbers in (pairs.base, pairs.source, pairs.wrong_source)
    )
    expected = np.where(counted, pairs.expected, EOS)  # the rest is not scored, so any token does
    ids, answers = [], []
    for fed, (pair, positions) in zip(base.ids, stretches, strict=True):
        written = [spelled[item] for item in expected[pair, positions].tolist()]
        ids.append([*fed, *written[-1][:-1]])
        answers.append([token for tokens in written for token in tokens])
    sizes = [len(spelled[item]) for item in expected[outputs].tolist()]
    return Counterfactuals(
        base=Inputs(ids, base.marks, answers, base.prefix),
        source=source,
        wrong_source=wrong_source,
        outcomes=np.repeat(np.arange(len(sizes)), sizes),
        changed=pairs.changed[outputs],
        kept=pairs.kept[outputs],
        units=pairs.base[outputs.nonzero()[0]],
    )


def swap_pairs(
    plan: Plan, encoding: Encoding, rows: Sequences, studied: Mapping[str, Regions]
) -> tuple[dict[str, PairSets], pd.DataFrame]:
    """The pairs of each intermediate that has enough, and the table `interchange_pairs`."""
    sequences, items = _sequences(plan, rows), plan.settings.data.items
    trace = cache(lambda part: trace_rows(plan.task.program, sequences[part]))
    sets: dict[str, PairSets] = {}
    summary = []
    for name, regions in studied.items():
        # A variable that follows from the output step is the same in all aligned pairs.
        for beyond_source, aligned in product((True, False), repeat=2):
            pairing = program_pairs.Pairing(regions, aligned, beyond_source)
            drawn = _draw(plan, name, sequences, trace, pairing)
            if not (remark := _obstacle(drawn)):
                break
        if not remark:
            sets[name] = {
                part: encode_pairs(encoding, sequences[part], pairs, items)
                for part, pairs in drawn.items()
            }
            remark = "" if beyond_source else ONLY_OUTPUT
        if remark:
            note(f"  {name}: {remark}")
        counts = {part: len(drawn[part].base) if part in drawn else 0 for part in _SHARES}
        details = {"aligned": aligned, "note": remark, "positions": place_name(regions)}
        summary.append({"variable": name} | counts | details)
    return sets, pd.DataFrame(summary)


def dependent_outputs(plan: Plan, encoding: Encoding, name: str, regions: Regions) -> Dependents:
    """Of unseen sequences of the training lengths. If none depends on it, all are scored."""
    rows, rng = familiar_rows(plan), np.random.default_rng(plan.settings.seed)
    is_output, spell = is_scored(rows), cache(encoding.spell)
    times = program_pairs.times_changed(plan.task.program, name, rows, regions, rng)[is_output]
    if not times.any():  # a model may use what the program does not
        times += 1
    sizes = [len(spell(item)) for item in np.roll(rows, -1, axis=1)[is_output].tolist()]
    outputs = np.arange(len(sizes))
    return Dependents(
        with_outputs(encoding, rows, marks_in(rows, regions)),
        outcomes=np.repeat(outputs, sizes),
        scored=np.repeat(outputs, times),
        texts=np.repeat(is_output.nonzero()[0], times),
    )


def corrupted_texts(
    plan: Plan, encoding: Encoding, sequences: Sequences
) -> dict[str, Counterfactuals]:
    """Unseen sequences with one wrong token in the input, or in the output so far."""
    rows, data, found = _sequences(plan, sequences)["test"], plan.settings.data, {}
    count = max(2, int(_SHARES["test"] * plan.sizes.interchange_pairs))
    for side, region in (("input", INPUT), ("output", LATER_OUTPUT)):
        rng = np.random.default_rng(data.seed)
        try:
            corrupted = corrupt(plan.task.program, rows, region, data.items, count, rng)
        except InputError as error:
            note(f"  The program fails on a corrupted sequence, so none is scored. {error}")
            return {}
        if corrupted:
            found[side] = encode_pairs(encoding, *corrupted, data.items)
    return found
