"""The tables of all that is known of a hypothesis before the model runs."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd

from experiments.ask.program.graph import Edge, columns_behind, rows_to_add
from experiments.ask.program.hypothesis import Hypothesis, Step
from experiments.ask.program.running import shown
from experiments.method.examples import SPLIT_NAMES
from experiments.report.wording import listed
from experiments.tables.rivals import are_one


def _twins(step: Step, edges: list[Edge]) -> Iterator[str]:
    """The columns that split the rows as the variable does, though it does not read them."""
    read = columns_behind(edges, step.name)
    for rival in step.table.rivals:
        is_column = rival.name in step.traced.rows[0] and rival.name not in read
        if is_column and are_one(rival.values, step.table.design.labels):
            yield rival.name


def _kept_under(step: Step) -> str | None:
    """The sources of the test pairs whose answers should stay."""
    if (pairs := step.sets.get("test")) is None or not pairs.kept.any():
        return None
    values = np.array(step.traced.labels[step.name])
    differ = values[pairs.base[pairs.kept]] != values[pairs.source[pairs.kept]]
    return "another value" if differ.any() else "the same value"


def _summary(hypothesis: Hypothesis) -> Iterator[dict[str, object]]:
    steps = {tuple(step.labels.values()): step for step in hypothesis.steps}
    for program, traced in hypothesis.programs.items():
        for name, values in traced.labels.items():
            row = {"program": program, "variable": name, "values": len(set(values))}
            if (step := steps.get((program, name))) is None:
                yield row | {"note": hypothesis.unstudied[program, name]}
                continue
            yield row | {
                "note": step.obstacle,
                "apart_from": ", ".join(rival.name for rival in step.rivals),
                "same_as": listed(_twins(step, hypothesis.edges[program])),
                "kept_under": _kept_under(step),
                **{part: pairs.changed.sum() for part, pairs in step.sets.items()},
            }


def _values(step: Step) -> pd.DataFrame:
    design, table = step.table.design, step.table.texts.table
    columns = {"row": table.index, "label": table["label"], "unit_of_resampling": design.groups}
    splits = [SPLIT_NAMES[split] for split in design.splits]
    return pd.DataFrame(step.labels | columns | {"split": splits, "chance": design.chance})


def _pairs(step: Step) -> Iterator[pd.DataFrame]:
    rows = step.table.texts.table.index
    against = {f"against {rival}": pairs for rival, pairs in step.disputed.items()}
    for part, pairs in {**step.sets, **against}.items():
        columns = {
            "set": part,
            "row": rows[pairs.base],
            "source_row": rows[pairs.source],
            "wrong_source_row": rows[pairs.wrong_source],
            "changed": pairs.changed,
            "answer": list(map(shown, pairs.expected)),
        }
        yield pd.DataFrame(step.labels | columns)


def _advice(hypothesis: Hypothesis, program: str, rival: str) -> str:
    ours, theirs = hypothesis.programs[program], hypothesis.programs[rival]
    contests = [{at.labels["program"], name} for at in hypothesis.steps for name in at.competitors]
    if {program, rival} in contests or ours.answers != theirs.answers:
        return rows_to_add(ours, theirs)
    return "their variables have nothing in common, so both may be right"


def example_tables(hypothesis: Hypothesis) -> dict[str, pd.DataFrame]:
    programs, steps, texts = hypothesis.programs, hypothesis.steps, hypothesis.answered.texts.table
    sources = [(name, traced.program.source) for name, traced in programs.items()]
    edges = [(program, *edge) for program, own in hypothesis.edges.items() for edge in own]
    advice = [(*both, _advice(hypothesis, *both)) for both in combinations(programs, 2)]
    pairs = [table for step in steps for table in _pairs(step)]
    return {
        "examples": texts.assign(row=texts.index),
        "programs": pd.DataFrame(sources, columns=["program", "text"]),
        "program_graph": pd.DataFrame(edges, columns=["program", *Edge._fields]),
        "program_values": pd.concat(map(_values, steps)),
        "program_pairs": pd.concat(pairs) if pairs else pd.DataFrame(),
        "interchange_pairs": pd.DataFrame(_summary(hypothesis)),
        "rows_to_add": pd.DataFrame(advice, columns=["program", "rival", "note"]),
        "audit": pd.concat(step.table.audit.assign(**step.labels) for step in steps),
    }
