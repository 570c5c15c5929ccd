"""The label's subspaces in a run folder."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from experiments.language_models.steering import FoundSubspace
from experiments.method.fit import LabelSubspace
from experiments.run_folder.files import where
from experiments.run_folder.folder import RunFolder, unique_slug
from experiments.tables.kinds import Kind, Labels
from stats.edits import Site
from stats.errors import InputError, require_choice
from stats.variables import CATEGORIES, Ordered


@dataclass(frozen=True)
class OrderedSubspace(FoundSubspace):
    """Of a number or a circle. Its means lie on a smooth curve, which has a point for any value."""

    variable: Ordered
    kind: Kind

    def value_of(self, toward: str) -> float:
        value, (least, *_, most) = self.kind.number(toward), self.variable.values
        reach = np.diff(self.variable.values)  # an end's label may stand for values beyond it
        if not self.variable.period and not least - reach[0] < value < most + reach[-1]:
            first, *_, last = self.means
            raise InputError(
                f"{toward} lies outside the values that were fitted, {first} to {last}."
            )
        return value

    def _gap(self, toward: str) -> Float[np.ndarray, " width"]:
        means = np.stack(list(self.means.values()))
        (shares,) = self.variable.shares(np.array([self.value_of(toward)]))
        return shares @ means - means.mean(axis=0)


def subspace_file(position: str, part: str, *, supplied: bool = False) -> str:
    whose = "supplied" if supplied else "subspaces"
    return f"arrays/{whose}-{part}-{unique_slug(position)}.safetensors"


def require_verdicts(run: RunFolder) -> None:
    if not (run.path / "tables/verdicts.csv").exists():
        raise InputError(f"The study in {run.path} is not finished. Run its ask command again.")


def has_direction(run: RunFolder) -> bool:
    """Whether the run is about a supplied direction."""
    return "direction" in run.finished.get("plan", {}).get("settings", {})


def _arrays(run: RunFolder, position: str, part: str) -> dict[str, np.ndarray]:
    file = subspace_file(position, part, supplied=has_direction(run))
    is_there = any(file in stage["outputs"] for stage in run.finished.values())
    return run.arrays(file) if is_there else {}


def saved_layers(run: RunFolder, position: str, part: str) -> list[int]:
    """Those with a subspace. A frozen direction has its own at each position."""
    layers = run.finished["plan"]["settings"]["layers"]
    keys = _arrays(run, position, part)
    return [layer for layer in layers if _key(Site(layer, part), "basis") in keys]


def _key(site: Site, field: str) -> str:
    return f"{site.layer}/{field}" if site.head is None else f"{site.layer}.{site.head}/{field}"


def subspace_arrays(site: Site, subspace: LabelSubspace) -> dict[str, np.ndarray]:
    return {
        _key(site, "basis"): subspace.basis.astype(np.float32),
        _key(site, "means"): subspace.means.astype(np.float32),
        "labels": subspace.labels,
    }


def saved_kind(run: RunFolder) -> Kind:
    return Kind(**run.finished["examples"]["settings"].get("kind", {"name": CATEGORIES}))


def saved_labels(run: RunFolder) -> Labels:
    """Each example's label as the arrays number it, and the names that the table has for those."""
    examples, file, kind = run.table("examples"), "tables/examples.csv", saved_kind(run)
    named = examples.reindex(columns=["label_code", "label"]).drop_duplicates()
    named = named.sort_values("label_code")
    if kind.name != CATEGORIES:
        labels = kind.labels(examples.set_index("row")["label"])
        if np.array_equal(labels.codes, examples.get("label_code")):
            return labels
    elif named["label_code"].tolist() == list(range(named["label"].nunique())):
        return Labels(examples["label_code"].to_numpy(), named["label"].tolist())
    raise InputError(
        f"{run.path / file} was edited, and its labels cannot be matched with those that the "
        "subspaces were fitted to. Undo the edit, or run ask on the new labels."
    )


def _of_variable(run: RunFolder, variable: str | None) -> tuple[str, Labels, Kind]:
    """Of a program's: the start of its arrays' keys, its values and its kind. Where rivals share
    a name, it is the first program's."""
    steps = run.finished["examples"]["settings"]["variables"]
    names = [step["variable"] for step in steps]
    variable = names[0] if variable is None and len(set(names)) == 1 else variable
    require_choice("variable", variable, dict.fromkeys(names))
    step = steps[number := names.index(variable)]
    values = where(run.table("program_values"), program=step["program"], variable=variable)
    kind = Kind(**step["kind"])
    return f"{number}/", kind.labels(values.set_index("row")["label"]), kind


def load_subspace(
    run: RunFolder, position: str, site: Site, variable: str | None = None
) -> FoundSubspace:
    """The supplied one, if the run is about one. `variable` is for the run of a program."""
    if run.kind == "program":
        start, labels, kind = _of_variable(run, variable)
    else:
        start, labels, kind = "", saved_labels(run), saved_kind(run)
    arrays = _arrays(run, position, site.part)
    if (basis := arrays.get(start + _key(site, "basis"))) is None:
        raise InputError(
            f"{run.path} has no subspace for {site} at the position {position!r}. "
            "Its table sites lists those that were studied."
        )
    names = [labels.names[code] for code in arrays[f"{start}labels"]]
    means = dict(zip(names, arrays[start + _key(site, "means")], strict=True))
    model_type = run.finished["examples"]["details"].get("model_type", FoundSubspace.model_type)
    if isinstance(labels.variable, Ordered):
        return OrderedSubspace(site, basis, means, labels.variable, kind, model_type=model_type)
    return FoundSubspace(site, basis, means, model_type=model_type)
