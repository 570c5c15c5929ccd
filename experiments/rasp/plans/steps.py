"""Each step of the study of a program: what it depends on, and what it writes."""

from collections.abc import Sequence
from typing import NamedTuple

PROBE_ARRAYS = "arrays/probes.safetensors"
SCRUBBED, SPANS = "parts/erase-together", "parts/interchange-together"
TRUE_SUBSPACES = "arrays/compiled.safetensors"


class Step(NamedTuple):
    title: str
    needs: str
    settings: Sequence[str]
    tables: Sequence[str]
    arrays: str | None = None


STEPS = {
    "rivals": Step(
        "comparison of the programs",
        "train",
        ["test_samples", "probe_tokens", "interchange_pairs", "rank_step"],
        ["rivals", "rival_programs"],
    ),
    "evaluate": Step(
        "scoring by length", "train", ["test_length", "test_samples"], ["exact_match"]
    ),
    "probe": Step(
        "probes",
        "train",
        ["test_length", "test_samples", "probe_tokens", "probe_splits"],
        ["probes", "probes_by_position", "probe_checks"],
        PROBE_ARRAYS,
    ),
    "history": Step("probes over training", "probe", [], ["probes_by_step", "exact_match_by_step"]),
    "erase": Step(
        "erasures",
        "probe",
        ["erase_lengths", "erase_samples", "rank_step"],
        ["erasure", "refit", "erasure_checks", SCRUBBED, "scrubbing_checks"],
    ),
    "interchange": Step(
        "interchanges",
        "probe",
        ["interchange_pairs", "interchange_steps", "rank_step"],
        [
            "interchange",
            "interchange_pairs",
            "interchange_checks",
            "corruptions",
            SPANS,
            "span_checks",
        ],
        "arrays/interchange.safetensors",
    ),
    "recovery": Step("comparison with the true subspaces", "probe", [], ["recovery"]),
}
"""Those after the one that makes the model, by the name of their stage."""
