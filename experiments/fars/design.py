"""The labels of a set of stimuli as integer arrays, and its split into parts for holding out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from llm_bridge.stimuli.stimulus import Stimulus
from llm_bridge.triform.problem import FORMS
from stats.errors import InputError

PARTS = 3

Activations = Float[np.ndarray, "row layer width"]
RowCodes = Int[np.ndarray, " row"]
RowMask = Bool[np.ndarray, " row"]


class DesignError(InputError):
    """The stimuli cannot support an intervention, whatever the model."""


@dataclass(frozen=True)
class Design:
    """Codes follow the order of first appearance."""

    stimuli: Sequence[Stimulus]
    concepts: Sequence[str]
    forms: Sequence[str]
    concept: RowCodes
    form: RowCodes
    instance: RowCodes
    """The instance's place among those of its concept."""
    answers: Mapping[Stimulus, str] = field(default_factory=dict)
    """What should follow the texts that have an answer."""

    @classmethod
    def of(
        cls, stimuli: Sequence[Stimulus], answers: Mapping[Stimulus, str] | None = None
    ) -> "Design":
        table = pd.DataFrame(map(vars, stimuli))
        concept, concepts = pd.factorize(table["concept"])
        form, forms = pd.factorize(table["form"])
        instance = table.groupby("concept")["instance"].transform(
            lambda labels: pd.factorize(labels)[0]
        )
        codes = concept, form, instance.to_numpy(int)
        return cls(stimuli, list(concepts), list(forms), *codes, answers or {})

    @cached_property
    def item(self) -> RowCodes:
        """Equal for the forms of one instance of one concept."""
        return np.unique(self.concept * len(self.stimuli) + self.instance, return_inverse=True)[1]

    @cached_property
    def part(self) -> RowCodes:
        """Each concept's instances are dealt in turn to three parts."""
        return self.instance % PARTS

    @cached_property
    def block(self) -> RowCodes:
        """Equal for the rows of one concept in one part: the unit that a null permutes."""
        return self.concept * PARTS + self.part

    @cached_property
    def core(self) -> tuple["Design", RowMask]:
        """The concepts with an instance in every part, on which the held-out analyses run."""
        rows = np.isin(self.concept, self.concept[self.instance == PARTS - 1])
        if rows.all() or not rows.any():
            return self, rows
        return Design.of(list(compress(self.stimuli, rows))), rows

    @property
    def why_no_controls(self) -> str | None:
        core, rows = self.core
        if not rows.any() or len(core.concepts) < 2:
            return f"they need at least {PARTS} instances of each of two concepts"
        return "they need two forms" if len(core.forms) < 2 else None

    @property
    def has_triforms_forms(self) -> bool:
        """Whether the forms are those whose kinds, such as prose or symbols, are known."""
        return set(self.forms) == set(FORMS)

    def paired_rows(self, first: str, second: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows of the instances that have both forms, in matching order."""
        first_rows, second_rows = self.rows_of(first), self.rows_of(second)
        _, left, right = np.intersect1d(
            self.item[first_rows], self.item[second_rows], return_indices=True
        )
        return first_rows[left], second_rows[right]

    def rank(self, k: int) -> int:
        """`k`, or as many dimensions as the concepts' centroids can span."""
        return min(k, len(self.concepts) - 1)

    def rows_of(self, form: str) -> Int[np.ndarray, " chosen"]:
        return np.flatnonzero(self.form == self.forms.index(form))

    def only(self, concepts: Sequence[int] | np.ndarray) -> tuple["Design", RowMask]:
        """The design of some concepts alone, and which rows it keeps."""
        rows = np.isin(self.concept, concepts)
        kept, concept = np.unique(self.concept[rows], return_inverse=True)
        design = replace(
            self,
            stimuli=list(compress(self.stimuli, rows)),
            concepts=[self.concepts[code] for code in kept],
            concept=concept,
            form=self.form[rows],
            instance=self.instance[rows],
        )
        return design, rows

    def shuffled_concepts(self, rng: np.random.Generator) -> RowCodes:
        """Concept labels dealt at random to whole instances."""
        first_rows = np.unique(self.item, return_index=True)[1]
        return rng.permutation(self.concept[first_rows])[self.item]

    def split_pair(self, pair: str) -> tuple[str, str]:
        splits = [
            (source, pair[len(source) + 1 :])
            for source in self.forms
            if pair.startswith(f"{source}-") and pair[len(source) + 1 :] in self.forms
        ]
        if len(splits) > 1:
            raise InputError(f"The pair {pair!r} can be split in two ways. Rename a form.")
        if splits:
            return splits[0]
        raise InputError(
            f"Unknown pair {pair!r}. Write SOURCE-TARGET with two of: {', '.join(self.forms):.300}."
        )
