"""A stimulus: one text, labelled with its concept, instance and form."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class Stimulus:
    concept: str
    instance: str
    form: str
    text: str
    domain: str = ""

    @property
    def cell(self) -> tuple[str, str, str]:
        """Its place in the design."""
        return self.concept, self.instance, self.form


def digest(stimuli: Sequence[Stimulus]) -> str:
    """A hash that changes with any label, text or the order of rows."""
    return hashlib.sha256(json.dumps([astuple(row) for row in stimuli]).encode()).hexdigest()
