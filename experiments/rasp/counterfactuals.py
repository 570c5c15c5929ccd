"""A program's swaps become the method's pairs: what a model that runs it should write."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from experiments.console import note
from experiments.method.examples import Pairs
from experiments.method.swap import PairSets
from experiments.method.verdicts import ONLY_OUTPUT
from experiments.rasp.encoding import Encoding
from experiments.rasp.examples import draw_sequences
from experiments.rasp.plan import Plan
from jax_rasp.probe import fitted_rows
from jax_rasp.tasks import pairs as program_pairs
from jax_rasp.tasks.data import is_scored
from jax_rasp.tasks.task import EOS, Rows, lengths_of
from jax_rasp.tasks.tracing import trace_rows
from stats.inputs import Inputs

_SHARES = {"fit": 1, "validation": 1 / 8, "test": 1 / 4, "longer": 1 / 16}  # of interchange_pairs

Drawn = Mapping[str, program_pairs.Pairs]


def _sequences(plan: Plan) -> dict[str, Rows]:
    """No sequence is in two parts, and training drew none that is scored."""
    rows, data = draw_sequences(plan), plan.settings.data
    fitted = fitted_rows(np.arange(len(rows.fit)), data.seed)
    short = lengths_of(rows.test) <= data.train_length
    parts = {
        "fit": rows.fit[fitted],
        "validation": rows.fit[~fitted],
        "test": rows.test[short, : data.train_length],
        "longer": rows.test[~short],
    }
    return {part: sequences for part, sequences in parts.items() if len(sequences)}


def _draw(plan: Plan, name: str, sequences: Mapping[str, Rows], aligned: bool) -> Drawn:
    drawn, data = {}, plan.settings.data
    for number, (part, rows) in enumerate(sequences.items()):
        count = max(2, int(_SHARES[part] * plan.sizes.interchange_pairs))
        rng = np.random.default_rng([data.seed, number])
        pairs = program_pairs.draw_pairs(
            plan.task.program, name, rows, data.items, count, rng, aligned=aligned
        )
        if len(pairs.base):
            drawn[part] = pairs
    return drawn


def _obstacle(drawn: Drawn) -> str:
    if not drawn:
        return "no pair can change the output"
    enough = {"fit", "validation", "test"} <= set(drawn) and len(set(drawn["test"].base)) > 1
    return "" if enough else "too few pairs change the output"


def _cut(whole: Inputs, stretches: Sequence[tuple[int, np.ndarray]]) -> Inputs:
    """For each stretch, its pair's text up to the stretch's last position."""
    marks = [whole.marks[pair][: positions[-1] + 1] for pair, positions in stretches]
    ids = [
        whole.ids[pair][: ends[-1] + 1] for (pair, _), ends in zip(stretches, marks, strict=True)
    ]
    return Inputs(ids, marks, [[] for _ in ids], whole.prefix)


def encode_pairs(encoding: Encoding, rows: Rows, pairs: program_pairs.Pairs, items: int) -> Pairs:
    """The base's own tokens are fed throughout, and each output position is an outcome.

    Where items take several tokens, the expected item has to be fed to be scored. Each position
    then gets a text to itself.
    """
    spelled = {item: encoding.spell(item) for item in (EOS, *range(items))}
    counted = pairs.changed | pairs.kept
    if all(len(tokens) == 1 for tokens in spelled.values()):
        outputs = pairs.swapped & is_scored(rows)[pairs.base]
        stretches = [(pair, np.flatnonzero(row)) for pair, row in enumerate(outputs)]
    else:
        outputs = counted
        stretches = [(pair, np.array([position])) for pair, position in np.argwhere(outputs)]
    base, source, wrong_source = (
        _cut(encoding.whole(rows[numbers], pairs.swapped), stretches)
        for numbers in (pairs.base, pairs.source, pairs.wrong_source)
    )
    expected = np.where(counted, pairs.expected, EOS)  # the rest is not scored, so any token does
    ids, answers = [], []
    for fed, (pair, positions) in zip(base.ids, stretches, strict=True):
        written = [spelled[item] for item in expected[pair, positions].tolist()]
        ids.append([*fed, *written[-1][:-1]])
        answers.append([token for tokens in written for token in tokens])
    sizes = [len(spelled[item]) for item in expected[outputs].tolist()]
    return Pairs(
        base=Inputs(ids, base.marks, answers, base.prefix),
        source=source,
        wrong_source=wrong_source,
        outcomes=np.repeat(np.arange(len(sizes)), sizes),
        changed=pairs.changed[outputs],
        kept=pairs.kept[outputs],
        units=pairs.base[outputs.nonzero()[0]],
    )


def swap_pairs(plan: Plan, encoding: Encoding) -> tuple[dict[str, PairSets], pd.DataFrame]:
    """The pairs of each intermediate that has enough, and the table `interchange_pairs`."""
    sequences, items = _sequences(plan), plan.settings.data.items
    traced = trace_rows(plan.task.program, sequences["fit"])
    sets: dict[str, PairSets] = {}
    summary = []
    for name in traced.intermediates:
        # A variable that follows from the output step is the same in all aligned pairs.
        for aligned in (True, False):
            drawn = _draw(plan, name, sequences, aligned)
            if not (remark := _obstacle(drawn)):
                break
        if not remark:
            sets[name] = {
                part: encode_pairs(encoding, sequences[part], pairs, items)
                for part, pairs in drawn.items()
            }
            if program_pairs.is_only_the_output(traced, name, sequences["fit"]):
                remark = ONLY_OUTPUT
        if remark:
            note(f"  {name}: {remark}")
        counts = {part: len(drawn[part].base) if part in drawn else 0 for part in _SHARES}
        summary.append({"variable": name, **counts, "aligned": aligned, "note": remark})
    return sets, pd.DataFrame(summary)
