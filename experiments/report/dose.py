"""What `steer` found, as the console and any run's report show it."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from experiments.console import with_interval
from experiments.report.page import Section, Tables
from experiments.report.plotting import GREEN, VERMILION, curves, line, panels
from experiments.run_folder.files import where

_DIRECTIONS = {
    "subspace": line("the label's direction", VERMILION, "o"),
    "random": line("random, of equal norm", GREEN, "s", ":"),
}
_SHIFTS = {
    "margin": ("the margin of the label's answer over its foil", "logits"),
    "likelihood": ("the likelihood of the label's texts, relative to the others,", "nats a token"),
}
_MOST_PROMPTS = 8
_CAPTION = (
    "Strength 1 adds the gap between the labels' means at every position, and a negative strength "
    "steers away. The band is a 95% interval over test groups. The middle panel is the plain "
    "model's surprise at the steered continuations, less that at its own: it rises when they are "
    "garbled, but falls when they only repeat themselves. The last panel, which repetition cannot "
    "fool, is the steered model's added surprise at the test texts."
)


def answer(dose: pd.DataFrame) -> list[str]:
    first, steered = dose.iloc[0], where(dose, direction="subspace")
    how = (
        "where strength 1 did best on validation texts" if first["layer_was_chosen"] else "as asked"
    )
    setting = (
        f"{first['steered']} was steered toward {first['toward']} at layer {first['layer']}, "
        f"{how}, along the direction from the position {first['position']}."
    )
    steered = steered[steered["strength"] != 0]
    if steered.empty:
        return [setting]
    # The strength nearest to 1, so that none is picked by its result.
    found = steered.iloc[(steered["strength"] - 1).abs().argmin()]
    random = where(dose, direction="random", strength=found["strength"]).iloc[0]
    what, unit = _SHIFTS[first["measure"]]
    return [
        f"On test texts, strength {found['strength']:g} moves {what} by {found['value']:+z.3f} "
        f"{unit} (95% interval {found['low']:z.3f} to {found['high']:z.3f}), and a random "
        f"direction by {random['value']:+z.3f}.",
        f"The push costs {found['text_cost']:z.2f} nats a token on the test texts, and changes the "
        f"plain model's surprise at the continuations by {found['fluency_cost']:+z.2f}.",
        setting,
    ]


def short_dose(dose: pd.DataFrame) -> pd.DataFrame:
    shown = dose.assign(strength=dose["strength"].map("{:g}".format), shift=with_interval(dose))
    return shown[["direction", "strength", "shift", "fluency_cost", "text_cost"]]


def sample(generations: pd.DataFrame, prompts: Sequence[str]) -> pd.DataFrame:
    """The continuations of some prompts, each on one line."""
    rows = pd.concat([where(generations, prompt=prompt) for prompt in prompts])
    return rows[["prompt", "direction"]].assign(
        strength=rows["strength"].map("{:g}".format),
        text=rows["text"].str.replace("\n", " ⏎ ").str.replace(r"[\x00-\x1f\x7f]", " ", regex=True),
    )


def _figure(dose: pd.DataFrame) -> Figure:
    figure, grid = panels(3)
    unit = _SHIFTS[dose["measure"].iloc[0]][1]
    titles = {
        "value": (f"Shift toward {dose['toward'].iloc[0]}", unit),
        "fluency_cost": ("Cost in fluency", "nats a token"),
        "text_cost": ("Cost on test texts", "nats a token"),
    }
    for axes, (column, (title, label)) in zip(grid, titles.items(), strict=True):
        curves(axes, dose, "strength", "direction", _DIRECTIONS, column)
        axes.axhline(0, color="black", lw=0.5)
        axes.set(title=title, xlabel="Strength", ylabel=label.capitalize())
    return figure


def dose_sections(tables: Tables) -> Iterator[Section]:
    if "dose" not in tables:
        return
    for model, dose in tables["dose"].groupby("model", sort=False):
        text = " ".join([*answer(dose), _CAPTION])
        figure = f"dose_{model}", partial(_figure, dose)
        yield Section(f"Steering {model}", text, short_dose(dose), figure)
        generations = where(tables["generations"], model=model)
        yield Section(
            f"Steered continuations of {model}",
            f"Those of up to {_MOST_PROMPTS} prompts. The table generations.csv has them all.",
            sample(generations, generations["prompt"].unique()[:_MOST_PROMPTS]),
            folded=True,
        )
