import jax.numpy as jnp
import numpy as np
import pytest
import torch

from stats import InputError
from stats.checks import as_numpy
from stats.edits import Edit, Site
from stats.errors import require_seed
from stats.inputs import Inputs


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (torch.tensor([1.0, 2.0], dtype=torch.bfloat16), np.float32),
        (torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True), np.float64),
        (torch.nn.Parameter(torch.tensor([1.0, 2.0])), np.float32),
        (list(torch.tensor([1.0, 2.0], requires_grad=True)), np.float32),
        (torch.tensor([1, 2]), np.int64),
        (jnp.array([1, 2], dtype=jnp.bfloat16), np.float32),
    ],
)
def test_tensors_become_arrays(values, dtype):
    array = as_numpy(values)
    assert (type(array), array.dtype, array.tolist()) == (np.ndarray, dtype, [1, 2])


def test_an_array_is_not_copied():
    array = np.ones((2, 3), np.float16)
    assert as_numpy(array) is array


@pytest.mark.parametrize("number", [2.4, 2.0, True, np.True_, torch.tensor(True), "2", None])
def test_a_layer_a_head_and_a_seed_are_whole_numbers(number):
    for make in (Site, lambda head: Site(0, "head", head), require_seed):
        with pytest.raises(InputError, match="whole number"):
            make(number)


def test_the_result_of_argmax_names_the_same_site_as_an_integer():
    assert {Site(torch.tensor(2), "head", np.int64(1))} == {Site(2, "head", 1)}


@pytest.mark.parametrize("mark", [0.5, True])
def test_marks_are_whole_numbers(mark):
    with pytest.raises(InputError, match="whole numbers"):
        Inputs([[5, 6]], [[mark]], [[]])


def test_an_edit_takes_tensors_and_only_its_constructor_keeps_them():
    vector = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    basis = torch.eye(3, requires_grad=True)
    fixed = Edit.swap(Site(0), vector, basis.bfloat16())
    for values in (fixed.toward, fixed.read, Edit.steer(Site(0), vector).shift):
        assert values.dtype == np.float32
    assert Edit(Site(0), shift=vector).shift is vector


def test_an_edit_must_be_finite():
    with pytest.raises(InputError, match=r"shift is not finite at index \[1\]"):
        Edit.steer(Site(0), np.array([0, np.nan])).require_fit(marks=1, width=2)
