"""Statistics for representations: arrays or tensors in, NumPy out, float64 inside.

Shapes are named as follows: `row` counts stimuli, `width` features, `k` a subspace's dimensions.
"""

from stats.erasure import ablate, leace, patch
from stats.errors import InputError
from stats.geometry.correlation import rsa
from stats.geometry.distances import label_rdm, rdm
from stats.geometry.entropy import agnostic_neurons, format_entropy
from stats.geometry.probes import cross_form_probe
from stats.geometry.similarity import cca, cka
from stats.inference import bootstrap_ci, fdr
from stats.subspace import centroid_pca, pca, random_basis

__all__ = [
    "InputError",
    "ablate",
    "agnostic_neurons",
    "bootstrap_ci",
    "cca",
    "centroid_pca",
    "cka",
    "cross_form_probe",
    "fdr",
    "format_entropy",
    "label_rdm",
    "leace",
    "patch",
    "pca",
    "random_basis",
    "rdm",
    "rsa",
]
