"""The verdict on a supplied direction: that of any subspace, and then what is particular to it."""

from collections.abc import Sequence

import pandas as pd

from experiments.ask.method.site_checks import site_layers, site_name
from experiments.ask.method.verdicts import BEST_FIRST, FROM_READ_OUT, Context, Joint, judge_places
from experiments.method.checks import ALPHA
from experiments.method.together import JOINER
from experiments.method.verdicts import (
    CONFOUNDED,
    INCONCLUSIVE,
    NOT_DECODABLE,
    READABLE,
    REVERSED,
    TRIVIAL,
    Verdict,
    claim_p,
    not_shown,
)
from experiments.run_folder.files import where
from stats.inference import holm

CENTRED, FROZEN = "centred", "frozen"  # the roles of the checks that only frozen means have
IS_UNEMBEDDING = 0.5  # of its squared length, beyond a random direction's
RULE = (
    "The supplied direction takes the place of the label's subspace, and must pass the same tests. "
    "Its shift must also beat random subspaces of its rank and those of random labels, and the "
    "label's own shift must have half its effect at that site. Where the label and a confound "
    "disagree, it must be shown to side with the label. It earns no more than the label's own "
    "subspace does at these layers. Reversed: a frozen direction reads the labels, or moves the "
    "answer, the wrong way round."
)

_NEAR_ENOUGH = 0.8  # a cosine. Where the label is the main variation, noise comes this near too.
_NOT_READ = (NOT_DECODABLE, INCONCLUSIVE)


def _held_to_own(row: pd.Series, own: pd.DataFrame) -> Verdict | None:
    """We do not know what a direction was fitted on, and the test texts may have been among that.
    The label's own subspace has not seen them."""
    positions = {row["position"], *row["position"].split(JOINER)}
    here = own[own["position"].isin(positions)]
    best = here.loc[here["verdict"].map(BEST_FIRST.index).idxmin()]
    word, why = best["verdict"], f" ({best['reason']})" if best["reason"] else ""
    if row["verdict"] not in READABLE or BEST_FIRST.index(word) <= BEST_FIRST.index(row["verdict"]):
        return None
    if word in _NOT_READ:
        return Verdict(
            INCONCLUSIVE,
            "only_supplied",
            "the label can be read along it, but not by a probe of the whole vector, as when a "
            "direction was fitted on these very texts: test it on others, or add rows",
        )
    if word in (CONFOUNDED, TRIVIAL):
        return Verdict(word, best["cause"], f"for the label's own subspace, {best['reason']}")
    return not_shown(f"the label's own subspace is only “{word}” there{why}", "only_supplied")


def _reversals(checks: pd.DataFrame, about: pd.DataFrame) -> pd.DataFrame:
    """The checks that show one, with Holm's correction over all that could. A direction that
    was fitted to noise reads the labels backward half of the time. So a reading counts only along
    one that lies nearer the label's own than such directions do."""
    frozen = checks["position"].isin(where(checks, role=CENTRED)["position"])
    possible = checks[frozen & checks["measure"].isin(["error", "backward"])]
    possible = possible.merge(about[["position", "layer", "cosine", "noise_cosine"]])
    is_near = possible["cosine"] >= possible["noise_cosine"].clip(upper=_NEAR_ENOUGH)
    possible["passed"] &= is_near | (possible["role"] == FROZEN)
    p = [claim_p(possible.iloc[[at]]) for at in range(len(possible))]
    return possible[holm(p) <= ALPHA] if p else possible


def _of_frozen(row: pd.Series, checks: pd.DataFrame, reversals: pd.DataFrame) -> Verdict | None:
    if len(shown := where(reversals, position=row["position"])):
        reasons = ["it takes each label for another"] * ("error" in set(shown["measure"]))
        for _, backward in where(shown, measure="backward").iterrows():
            reasons.append(
                f"a shift moves the answer the other way, by {backward['value']:.2f} at "
                f"{site_name(backward)}"
            )
        return Verdict(REVERSED, "reversed", ", and ".join(reasons))
    probes = where(checks, position=row["position"], measure="probe")
    centred, as_it_is = (where(probes, role=role)["passed"] for role in (CENTRED, "reading"))
    if row["cause"] == "below_chance" and len(centred):
        why = "it reads the labels the wrong way round, but so might one that was fitted to noise"
        return Verdict(INCONCLUSIVE, "below_chance", why)
    if row["cause"] in ("too_few", "at_chance") and centred.any() and not as_it_is.any():
        return Verdict(
            INCONCLUSIVE,
            "threshold",
            "the labels lie apart along it, but not on the two sides of its frozen threshold: to "
            "fit a new one, export the direction and give that file",
        )
    return None


def _as_read_out(row: pd.Series, about: pd.DataFrame) -> dict[str, str]:
    """It is named whatever the verdict, since it is the likeliest way to fool oneself."""
    layers = site_layers(row)
    here = about[about["position"].isin([row["position"], *row["position"].split(JOINER)])]
    share = here.reindex(columns=["unembedding"])["unembedding"][here["layer"].isin(layers)].mean()
    if not share >= IS_UNEMBEDDING:
        return {}
    remark = f"it is the read-out: {share:.0%} of it lies along the answers' unembedding"
    return {"origin": FROM_READ_OUT, "note": "; ".join(filter(None, [remark, row["note"]]))}


def judge_supplied(
    checks: pd.DataFrame,
    about: pd.DataFrame,
    own: pd.DataFrame,
    context: Context,
    joints: Sequence[Joint],
) -> pd.DataFrame:
    """From the tables `supplied_checks` and `supplied`, and the verdicts on the label itself."""
    usual = checks[~checks["role"].isin([CENTRED, FROZEN])]
    verdicts = judge_places(usual, ["position", "part"], lambda _: context, joints)
    reversals, rows = _reversals(checks, about), []
    for _, row in verdicts.iterrows():
        verdict = _of_frozen(row, checks, reversals) or _held_to_own(row, own)
        if verdict:
            row[["verdict", "cause", "reason", "note"]] = *verdict, verdict.reason
            row["origin"] = ""
        rows.append(row.to_dict() | _as_read_out(row, about))
    return pd.DataFrame(rows).astype({"head": "Int64"})
