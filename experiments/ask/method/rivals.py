"""Tell the label from what changes together with it, by the rows in which the two disagree."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from experiments.ask.method.design import Codes, Design, Rows
from stats.checks import Matrix, one_hot

ANSWER = "answer"
UNNAMED = "all else in the text"


class Rival(NamedTuple):
    name: str
    values: Codes
    accuracy: float | None
    """With which it predicts the label, if that is above chance."""
    may_be_label: bool
    """Whether it counts as the label under another name, where the two never disagree."""

    def comparable(self, design: Design, rows: Rows) -> Bool[np.ndarray, " chosen"]:
        """Whether the table sets a row's label and its source's side by side under one value of
        the rival, directly or by way of other labels."""
        known = design.all_rows
        meetings = csr_array(
            (np.ones(len(known)), (design.labels[known], self.values[known])),
            (design.labels.max() + 1, self.values.max() + 1),
        )
        family = connected_components(meetings @ meetings.T, directed=False)[1][design.labels]
        return family[rows] == family[design.sources[rows]]

    def adjusted_means(self, x: Matrix, design: Design) -> Float[np.ndarray, "label width"]:
        """Each label's part in a regression of the activations on the label and the rival."""
        rows = design.learning_rows
        labels = pd.DataFrame(one_hot(design.labels)[rows])
        within = (labels - labels.groupby(self.values[rows]).transform("mean")).to_numpy()
        return np.linalg.lstsq(within, x[rows].astype(np.float64), rcond=1e-6)[0]

    def disagreeing(self, design: Design) -> int:
        """How many of the regression's rows have another label than is usual for their value."""
        rows = design.learning_rows
        counts = (
            pd.DataFrame({"value": self.values, "label": design.labels}).iloc[rows].value_counts()
        )
        return len(rows) - int(counts.groupby("value").max().sum())
