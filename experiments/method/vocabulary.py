"""The words that every study gives its verdicts in. docs/method.md defines them."""

TRIVIAL = "trivial"
NOT_DECODABLE = "not decodable"
INCONCLUSIVE = "inconclusive"
DECODABLE = "decodable"
READ_OUT = "read-out only"
CONFOUNDED = "confounded"
USED = "decodable and used"
REVERSED = "reversed"
NOT_TESTED = "not tested"
ONLY_OUTPUT = "only the output"
SUPPORTED, NOT_SUPPORTED = "supported", "not supported"

READABLE = (USED, CONFOUNDED, READ_OUT, DECODABLE)
"""The verdicts on a variable that a probe has read."""
