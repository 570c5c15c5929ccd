"""The words that every study gives its verdicts in. docs/method.md defines them."""

import pandas as pd

TRIVIAL = "trivial"
NOT_DECODABLE = "not decodable"
INCONCLUSIVE = "inconclusive"
DECODABLE = "decodable"
READ_OUT = "read-out only"
CONFOUNDED = "confounded"
USED = "decodable and used"
REVERSED = "reversed"
NOT_TESTED = "not tested"
SUPPORTED, NOT_SUPPORTED = "supported", "not supported"

READABLE = (USED, CONFOUNDED, READ_OUT, DECODABLE)
"""The verdicts on a variable that a probe has read."""

RULES = 2
"""The revision of the rules, which each table of verdicts keeps in its column `rules`."""
EARLIER_RULES = (
    "The verdicts here come from earlier rules, which could affirm a false claim. Run the command "
    "that made this folder again: it keeps any trained model and saved activations."
)


def has_earlier_rules(verdicts: pd.DataFrame) -> bool:
    return not verdicts.reindex(columns=["rules"])["rules"].ge(RULES).all()
