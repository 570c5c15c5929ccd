"""The revision of each stage's method. Raise one when a correction changes the stage's result."""

_OF_PROGRAMS = {"probe": 3, "erase": 3, "interchange": 3}

REVISIONS: dict[str, dict[str, int]] = {
    "ask": {"examples": 5, "steer": 1},
    "task": _OF_PROGRAMS,
    "prompted task": {"prompt": 1} | _OF_PROGRAMS,
    "model": {"analyze": 1, "plan": 4, "steer": 1},
    "comparison": {"compare": 2},
    "calibration": {"rasp": 3, "ask": 6, "shapes": 2, "directions": 2, "program": 1, "fars": 2},
}
"""By the kind of folder, and the first word of the stage's name. Any other stage has revision 0.
A stage that runs again takes all that need it along, so raising the first of them is enough."""


def current_revision(kind: str | None, stage: str) -> int:
    return REVISIONS.get(kind or "", {}).get(stage.partition("-")[0], 0)
