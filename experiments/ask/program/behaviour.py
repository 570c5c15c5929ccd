"""How often the unedited model answers as each program does, and whose side it takes."""

from itertools import permutations

import numpy as np
import pandas as pd
from jaxtyping import Bool

from experiments.ask.program.hypothesis import Hypothesis
from experiments.ask.program.options import Options
from experiments.ask.program.rivals import ROWS
from experiments.ask.program.running import shown
from experiments.method.checks import FEWEST_UNITS
from experiments.method.examples import Codes, Examples
from experiments.method.findings import Findings
from experiments.method.interchange.rivals import agreement
from experiments.method.interchange.verdicts import COMPETENT
from experiments.method.intervene import unedited
from experiments.method.model import Model


def _is_able(agrees: Bool[np.ndarray, " row"], answers: Codes, design: Examples) -> bool:
    """Every answer weighs the same, or a model that always gives the commonest could pass."""
    counts = np.bincount(answers)
    weights = len(answers) / len(counts) / counts[answers]
    lead = design.mean_over((agrees - COMPETENT) * weights, design.all_rows)
    return round(design.interval(lead).low, 9) > 0


def measure_agreement(model: Model, hypothesis: Hypothesis, options: Options) -> Findings:
    """Nothing is fitted, so it is over all the rows."""
    design, programs = hypothesis.steps[0].table.design, hypothesis.programs
    rows = design.all_rows
    chosen = unedited(model, options.chosen(options.choices, rows))
    agrees = {name: options.among(at.answers)[rows, chosen] for name, at in programs.items()}
    behaviour = [
        {
            "program": name,
            **agreement(found, design.groups, design.seed),
            "n": len(rows),
            "can_do_task": _is_able(found, programs[name].answer_codes, design),
        }
        for name, found in agrees.items()
    ]
    disputes = []
    for name, rival in permutations(programs, 2):
        differ = np.array(
            list(map(frozenset.isdisjoint, programs[name].answers, programs[rival].answers))
        )
        if (groups := len(set(design.groups[differ]))) >= FEWEST_UNITS:
            found = agreement(agrees[name][differ], design.groups[differ], design.seed)
            disputes.append(
                {"program": name, "rival": rival, "test": ROWS, "groups": groups, **found}
            )
    answers = {
        "row": hypothesis.texts.table.index,
        "answer": [shown(options.sets[at]) for at in chosen],
    }
    tables = {
        "behaviour": pd.DataFrame(behaviour).assign(options=len(options.sets)),
        "model_answers": pd.DataFrame(answers),
        "rivals": pd.DataFrame(disputes),
    }
    return Findings(tables)
