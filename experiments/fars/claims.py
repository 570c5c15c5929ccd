"""The claims about a concept subspace, and the checks that each must pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from experiments.fars.geometry.form_by_form import IN_FORM
from experiments.method.checks import Check, Evidence

# What a patch's gain in the wanted answer must beat, by the name of the control's measure.
ANSWER_CONTROLS = {
    "equal_norm": "a random change of equal norm",
    "third": "a donor of a third concept",
    "same": "a donor of the target's concept",
    "donors_answer": "the donor's own answer",
}
ALL_FORMS = "all_forms"

# The smallest margins that would matter, where that is not a check's usual one.
_LEAD = 0.02  # a twentieth of the highest concept RSA, and a third of a probe's chance
_LEAD_IN_ONE_FORM = 0.01  # that of all the forms together is bounded too
_OVERLAP = 0.03  # an output that ignores the concept can give a lead of 0.02


@dataclass(frozen=True)
class Claim:
    name: str
    """Also names the published value, and our own under the paper's protocol."""
    text: str
    quantity: str
    measure: str
    """The controlled value."""
    checks: Sequence[Check]
    """With none, the claim is only described."""
    bounds: tuple[float, float] = (-1, 1)
    """Of the measure."""
    is_causal: bool = False
    of_arrangement: bool = False
    """Whether the measure is blind to a rotation of one form against another."""


def _baselines(measure: str) -> list[Check]:
    """Chance, and a model that has learned nothing. Spelling is tested on the stimuli alone."""
    trained = f"trained/{measure}"
    rivals = {"chance": None, "an untrained model": f"untrained/{measure}"}
    return [Check(label, trained, rival, _LEAD) for label, rival in rivals.items()]


def _learned(name: str, text: str, quantity: str, measure: str, *more: Check) -> Claim:
    return Claim(name, text, quantity, f"trained/{measure}", [*_baselines(measure), *more])


def _in_both_models(measure: str) -> list[Check]:
    """One model's subspace can find the concepts in another that holds them only form by form."""
    return [
        Check(f"chance, for the {side} model and its copy", f"trained/{measure}_{side}")
        for side in ("first", "second")
    ]


# A claim about what the subspace is like stands only if there is one.
_FARS_EXISTS = _baselines("fars_concept_rsa")
_CONCEPT_MATTERS = Check(
    "a donor of another concept", "strict_overlap", "strict_overlap_other", _OVERLAP
)
# A fitted subspace strays into directions that the output reads, and moves them less between texts
# of one concept. Replacing the whole activation has no such bias.
_OUTPUT_READS_CONCEPT = Check(
    "another concept, when the whole activation is replaced",
    "whole_overlap",
    "whole_overlap_other",
    _OVERLAP,
)
_SHARED = _learned(
    "fars_shared", "Forms share a small concept subspace", "concept RSA", "fars_concept_rsa"
)


BEST_LAYER = "best_layer/"  # starts the name of a patch's evidence from its strongest layer alone


def _answer_shift(forms: str) -> Claim:
    gain = f"answer_gain/{forms}"
    controls = [
        Check(label, gain, f"answer_{name}/{forms}", 0.01)
        for name, label in ANSWER_CONTROLS.items()
    ]
    return Claim(
        "answer_shift",
        "A patch makes the model apply the donor's concept",
        "gain in that answer's probability",
        gain,
        [Check("no patch", gain, smallest=0.01), *controls],
        is_causal=True,
    )


CLAIMS = (
    _SHARED,
    replace(_SHARED, name="fars_rsa", text="The subspace holds the concept in any form"),
    _answer_shift(ALL_FORMS),
    _learned(
        "fars_probe", "A probe in the subspace transfers between forms", "accuracy", "fars_probe"
    ),
    Claim(
        "rsa_gain",
        "The subspace amplifies concept structure",
        "concept RSA, subspace − full space",
        "rsa_gain",
        [Check("the centred full space", "rsa_gain", smallest=_LEAD), *_FARS_EXISTS],
    ),
    Claim(
        "form_suppressed",
        "The subspace suppresses form",
        "form RSA, full space − subspace",
        "form_drop",
        [
            Check("the centred full space", "form_drop", smallest=_LEAD),
            Check("a random subspace", "form_drop", "form_drop_random", _LEAD),
            *_FARS_EXISTS,
        ],
        bounds=(-2, 2),
    ),
    Claim(
        "fars_rank",
        "Ten dimensions are enough",
        "concept RSA with k = 10",
        "narrow_rsa",
        [
            Check("chance", "narrow_rsa", smallest=_LEAD),
            Check("80% of the RSA with every dimension", "narrow_rsa", "most_of_widest_rsa", 0.0),
            *_FARS_EXISTS[1:],
        ],
    ),
    _learned(
        "left_out_rsa",
        "The subspace separates concepts it was not fitted on",
        "concept RSA, half left out",
        "left_out_fars",
        Check("a random subspace", "trained/left_out_fars", "trained/left_out_random", _LEAD),
    ),
    _learned(
        "concept_rsa", "Concepts shape the geometry across forms", "concept RSA", "full_concept_rsa"
    ),
    Claim(
        "middle_peak",
        "Concept structure peaks in the middle layers",
        "concept RSA, middle third − the rest",
        "middle_peak",
        [
            Check("the first third", "middle_over_early", smallest=0.0),
            Check("the last third", "middle_over_late", smallest=0.0),
            *_baselines("full_concept_rsa"),
        ],
    ),
    _learned("probe", "A concept probe transfers between forms", "accuracy", "full_probe"),
    # Neurons are not independent of each other, so there is no unit to test this over.
    Claim(
        "agnostic_share",
        "Format-agnostic neurons gather in the middle layers",
        "share at the peak",
        "",
        [],
    ),
    replace(_learned("cka", "The forms are represented alike", "CKA", "cka"), of_arrangement=True),
    Claim(
        "cka_spread",
        "Languages, symbols and structure are aligned about equally",
        "CKA, highest − lowest of the three",
        "cka_spread",
        [
            *(
                Check(
                    f"80% of the other two ({name})",
                    f"cka_{name}",
                    f"most_of_cka_beside_{name}",
                    0.0,
                )
                for name in ("linguistic", "symbolic", "structural")
            ),
            *_baselines("cka"),
        ],
        bounds=(0, 2),
        of_arrangement=True,
    ),
    Claim(
        "fars_overlap",
        "A patch keeps the output because the concept matches",
        "top-10 overlap",
        "strict_overlap",
        [_CONCEPT_MATTERS, _OUTPUT_READS_CONCEPT],
        is_causal=True,
    ),
    Claim(
        "over_pca",
        "The subspace is more compatible across forms than PCA",
        "overlap, subspace − PCA",
        "over_pca",
        [Check("PCA", "over_pca", smallest=0.01), _CONCEPT_MATTERS, _OUTPUT_READS_CONCEPT],
        is_causal=True,
    ),
    Claim(
        "donor_shift",
        "A patch carries the donor's concept into the output",
        "shift toward the donor, nats",
        "donor_shift",
        [
            Check("a random change of equal norm", "donor_shift", "donor_shift_equal_norm", 0.01),
            _CONCEPT_MATTERS,
        ],
        bounds=(-inf, inf),
        is_causal=True,
    ),
    Claim(
        "fars_ablation",
        "Removing the subspace does targeted damage",
        "KL, nats",
        "ablation",
        [Check("random subspaces of equal variance", "ablation", "ablation_random", 0.01)],
        bounds=(0, inf),
        is_causal=True,
    ),
    Claim(
        "asymmetry",
        "Reasoning passes from prose to maths better than to code",
        "overlap, en-math ÷ en-code",
        "asymmetry",
        [
            Check("no asymmetry", "asymmetry", smallest=0.1),
            Check(
                "the gap with a donor of another concept",
                "asymmetry_gap_same",
                "asymmetry_gap_other",
                _OVERLAP,
            ),
        ],
        bounds=(0, inf),
        is_causal=True,
    ),
    _learned(
        "cca",
        "Different models find the same subspace",
        "mean CCA",
        "cca",
        *_in_both_models("cca"),
        Check("half the higher CCA of a model with its copy", "trained/cca", "trained/cca_bar", 0),
    ),
    Claim(
        "centroid_rsa",
        "Different models arrange the concepts alike",
        "centroid RSA",
        "trained/centroid_rsa",
        [*_baselines("centroid_rsa"), *_in_both_models("centroid_rsa")],
        of_arrangement=True,
    ),
)


def _forms_of(evidence: Evidence, measure: str) -> list[str]:
    prefix = f"{measure}/{IN_FORM}"
    return [name.removeprefix(prefix) for name in evidence if name.startswith(prefix)]


def _chance_in(form: str) -> Check:
    return Check(f"chance in {form}", f"trained/{IN_FORM}{form}", smallest=_LEAD_IN_ONE_FORM)


def claims_on(evidence: Evidence) -> list[Claim]:
    """`CLAIMS`, where the claim about any form has a check for each form that was hidden."""
    each_form = [_chance_in(form) for form in _forms_of(evidence, "trained")]
    return [
        replace(claim, checks=[*claim.checks, *each_form]) if claim.name == "fars_rsa" else claim
        for claim in CLAIMS
    ]


def claims_by_form(evidence: Evidence) -> list[tuple[str, Claim]]:
    """That the subspace is shared, and that it is used, for each form by itself."""
    claims = []
    for form in _forms_of(evidence, "trained"):
        check = _chance_in(form)
        claims.append(
            (form, replace(_SHARED, measure=check.measure, checks=[check, *_FARS_EXISTS]))
        )
    for form in _forms_of(evidence, "answer_gain"):
        claims.append((form, _answer_shift(IN_FORM + form)))
    return claims
