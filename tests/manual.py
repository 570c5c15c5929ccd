"""The manual's code blocks."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
TUTORIAL = DOCS / "own-task.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


(TUTORIAL_FILE,) = blocks(TUTORIAL, "py")
