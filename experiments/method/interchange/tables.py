"""One variable's swaps as tables: the choice of site and rank, and the checks on it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from experiments.method.checks import Evidence, Measure, by_unit
from experiments.method.interchange.verdicts import CONTROLS, WRONG_SOURCE, run_checks
from experiments.method.pairs import Outcomes
from experiments.run_folder.files import where

_NEAR_THE_BEST = 0.01  # on validation pairs, a lower rank that comes this close is chosen
_CONDITIONS = (
    *("learned", "untrained", "probe", "whole", "random", "means", "shift"),
    *WRONG_SOURCE.values(),
)
FROM_LABELS = ("means", "shift")


class Swap(NamedTuple):
    layer: int
    rank: int
    condition: str
    sites: str = ""
    """Where several are swapped together. `layer` is then the highest, and `rank` their total."""


Agreement = dict[Swap, dict[str, Bool[np.ndarray, "draw outcome"]]]
"""For each swap and set of pairs, where the model writes what it should."""


def halfway(*controls: Measure) -> Measure:
    """From the best control's score to a perfect one."""
    control = max(controls, key=attrgetter("estimate"))
    return replace(control, values=(control.values + control.if_every_token_had(1).values) / 2)


def share_of(
    correct: Float[np.ndarray, "draw outcome"],
    pairs: Outcomes,
    marked: Bool[np.ndarray, " outcome"],
) -> Measure:
    return by_unit(correct[:, marked].mean(axis=0), pairs.units[marked])


def _row(
    swap: Swap, correct: Mapping[str, np.ndarray], sets: Mapping[str, Outcomes]
) -> dict[str, Any]:
    def share(part: str, marked: Callable[[Outcomes], np.ndarray]) -> float:
        if part not in correct or not marked(sets[part]).any():
            return np.nan
        return correct[part][:, marked(sets[part])].mean()

    changed, kept = attrgetter("changed"), attrgetter("kept")
    return swap._asdict() | {
        "accuracy": share("test", changed),
        "kept": share("test", kept),
        "longer_accuracy": share("longer", changed),
        "validation_accuracy": share("validation", changed),
        "validation_kept": share("validation", kept),
        "n": int(sets["test"].changed.sum()),
        "single_accuracy": share("single", changed),
        "single_kept": share("single", kept),
    }


def _best_row(rows: pd.DataFrame) -> int:
    merit = rows[["validation_accuracy", "validation_kept"]].mean(axis=1)
    near = rows.assign(loss=-merit)[merit >= merit.max() - _NEAR_THE_BEST]
    return near.sort_values(["rank", "loss"]).index[0]


def _chosen_rows(table: pd.DataFrame, on_a_tie: str) -> dict[str, int]:
    """The learned swap and the one from the labels that did best on validation pairs, the `best`
    of the two, and the control on an untrained model."""
    kinds = {"learned": ["learned"], "means": FROM_LABELS}
    offered = {name: table[table["condition"].isin(own)] for name, own in kinds.items()}
    chosen = {name: _best_row(rows) for name, rows in offered.items() if len(rows)}
    in_order = [chosen[name] for name in sorted(chosen, key=lambda name: name != on_a_tie)]
    if len(untrained := where(table, condition="untrained")):
        # An untrained model keeps nothing, so it gets the swap that scores highest.
        chosen["untrained"] = untrained["validation_accuracy"].fillna(0).idxmax()
    return chosen | {"best": _best_row(table.loc[in_order])}


class SwapTable:
    """A swap after the last block can set the output directly, so that block is chosen from and
    checked apart. It is marked as `chosen` only if there is no other."""

    def __init__(
        self,
        agreement: Agreement,
        sets: Mapping[str, Outcomes],
        last_block: int,
        on_a_tie: str = "learned",
    ) -> None:
        self._agreement, self._test = agreement, sets["test"]
        swaps = sorted(agreement, key=lambda swap: (swap.layer, _CONDITIONS.index(swap.condition)))
        rows = pd.DataFrame(_row(swap, agreement[swap], sets) for swap in swaps)
        rows["read_out"] = rows["layer"] == last_block
        self._best = {bool(at): _chosen_rows(own, on_a_tie) for at, own in rows.groupby("read_out")}
        first = self._best[min(self._best)]
        self.rows = rows.assign(
            chosen=rows.index.isin(first.values()), best=rows.index == first["best"]
        )
        self.chosen = {
            read_out: {name: swaps[row] for name, row in best.items()}
            for read_out, best in self._best.items()
        }
        """Before the last block, and in it."""

    def _evidence(self, chosen: Mapping[str, Swap]) -> Evidence:
        best, test = chosen["best"], self._test
        controls = {
            "random": best._replace(condition="random"),
            "wrong_source": best._replace(condition=WRONG_SOURCE[best.condition]),
        }
        evidence = {
            name: share_of(self._agreement[swap]["test"], test, test.changed)
            for name, swap in {**chosen, **controls}.items()
        }
        return evidence | {"halfway": halfway(*(evidence[name] for name in CONTROLS))}

    def checks(self, more: Callable[[Mapping[str, Swap]], Evidence], seed: int) -> pd.DataFrame:
        """`more` gives a study's own evidence on the swaps chosen before the last block."""
        tables = []
        for read_out, chosen in self.chosen.items():
            checks = run_checks(self._evidence(chosen) | ({} if read_out else more(chosen)), seed)
            columns = ["layer", "sites", "condition", "kept", "single_accuracy", "single_kept"]
            scores = self.rows.loc[self._best[read_out]["best"], columns]
            tables.append(checks.assign(**scores, read_out=read_out))
        return pd.concat(tables)
