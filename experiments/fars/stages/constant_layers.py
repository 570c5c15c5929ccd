"""Layers that hold nothing to analyse, such as an embedding where the texts end alike."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from experiments.fars.design import Activations, Design

_ROUNDING = 1e-6  # of a layer's largest value; batches of other shapes differ by less
_FEW_COLUMNS = 32
_LAYER_COLUMNS = ("layer", "full_layer")


def constant_layers(activations: Activations, design: Design) -> dict[int, str]:
    """Each layer that is the same for every text, or for every text of one form, and which.

    Forms are compared and held out one at a time, so one such form is enough to stop an analysis.
    A form that varies in no layer, as when it has one text, says nothing against any of them.
    """
    first_of_form = np.unique(design.form, return_index=True)[1][design.form]
    reasons, varies = {}, np.zeros((activations.shape[1], len(design.forms)), dtype=bool)
    for layer, x in enumerate(activations.swapaxes(0, 1)):
        rounding = _ROUNDING * max(x.max(), -x.min())
        # A few columns nearly always show that every form varies.
        for columns in (x[:, :_FEW_COLUMNS], x):
            differs = np.abs(columns - columns[first_of_form]).max(axis=1) > rounding
            varies[layer, design.form[differs]] = True
            if varies[layer].all():
                break
        if not varies[layer].any() and np.ptp(x, axis=0).max() <= rounding:
            reasons[layer] = "the same for every text"
    for layer, form in np.argwhere(~varies & varies.any(axis=0)).tolist():
        reasons.setdefault(layer, f"the same for every text of the form {design.forms[form]}")
    return dict(sorted(reasons.items()))


def with_layer_numbers(table: pd.DataFrame, layers: Sequence[int]) -> pd.DataFrame:
    """A table that was computed on these `layers` alone, with their numbers in the whole model."""
    table = table.copy()
    # The n-gram baseline has one layer of its own.
    of_model = table["features"] != "ngram" if "features" in table else slice(None)
    for column in _LAYER_COLUMNS:
        if column in table:
            table.loc[of_model, column] = np.take(layers, table.loc[of_model, column])
    return table
