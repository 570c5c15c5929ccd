"""The Python names that the manual has promised. They may gain parameters, and lose none."""

import inspect
from pkgutil import resolve_name
from typing import get_origin

import pytest

import cli
import stats
import subspan
from experiments.fars.options import Options
from experiments.language_models.options import StudyOptions
from jax_rasp import rasp

PROMPT = "bos='tokenizer', chat_template=False, suffix=''"
# As they are called. A default is checked where one is written, and `...` stands for any.
CALLS = {
    "subspan:ask": "table, model=..., tokenizer=None, *, at=None, parts=..., name=None",
    "subspan:wrap": "net, *, blocks, attention=None, mlp=None, untrained=None",
    "subspan:load": "path",
    "subspan:Result.subspace": "self, *, at='last', layer, part='block', head=None",
    "subspan:Result.decoder": "self, step=None",
    "subspan:Site": "layer, part='block', head=None",
    "subspan:Edit.swap": "site, source, basis=None",
    "subspan:Edit.erase": "site, eraser",
    "subspan:Edit.steer": "site, shift",
    "experiments.fars.loaded:study_model": "model, tokenizer, *, name='model', out=None",
    "llm_bridge:load_model": "name",
    "llm_bridge:read_stimuli": "path, *, columns=None, encoding=None, keep=None",
    "llm_bridge:extract": f"model, tokenizer, texts, *, {PROMPT}",
    "llm_bridge:patched_logits": f"model, tokenizer, text, layers, vectors, *, {PROMPT}",
    "jax_rasp.probe:probe_sweep": "x, labels, groups=None, *, strengths=..., seeds=..., "
    "validation=..., standardise=True, max_iterations=..., memory=None",
    "jax_rasp.rasp:generate": "program, prompt, *, eos, max_length",
    "stats:rdm": "x, metric='cosine'",
    "stats:label_rdm": "labels",
    "stats:rsa": "rdm, model, *, permutations=1000, blocks=None, strata=None, mask=None, seed=0",
    "stats:fdr": "p",
    "stats:bootstrap_ci": "values, groups, *, resamples=5000, confidence=0.95, seed=0",
    "stats:cka": "x, y, *, debiased=True",
    "stats:cca": "x, y",
    "stats:centroid_pca": "x, labels, k=None",
    "stats:pca": "x, k=None",
    "stats:random_basis": "k, width, *, seed=0",
    "stats:patch": "target, source, basis",
    "stats:ablate": "x, basis, mean=0",
    "stats:leace": "x, labels",
    "stats:cross_form_probe": "x, labels, forms, *, alpha=0.1",
    "stats:format_entropy": "x, forms",
    "stats:agnostic_neurons": "entropy, percentile=90",
}
# What each function returns: its attributes, and its methods with their parameters.
RESULTS = {
    "subspan:ask": ("answer report path verdicts sites tables", {}),
    "subspan:load": ("answer report path verdicts sites tables", {}),
    "subspan:Result.subspace": (
        "basis means",
        {"steer": "model, toward, strength=...", "erase": "model"},
    ),
    "subspan:Result.decoder": (
        "params step steps",
        {
            "generate": "inputs, edit=None, *, at='all', max_length=None",
            "run": "tokens, edit=None, *, at='all'",
            "subspace": "variable, layer",
            "spell": "tokens",
        },
    ),
    "experiments.rasp.trained:TrainedDecoder.run": ("logits embedding layers attention", {}),
    "subspan:study_model": ("tables paths", {}),
    "subspan:probe_sweep": (
        "weights biases converged validation_accuracy chosen",
        {"predict": "x", "basis": "layer"},
    ),
    "jax_rasp.rasp:trace": ("output intermediates", {}),
    "stats:rsa": ("rho p p_max ceiling null", {}),
    "stats:bootstrap_ci": ("estimate low high", {}),
    "stats:cca": ("correlations x_weights y_weights", {}),
    "stats:centroid_pca": ("basis mean variance explained", {"project": "x"}),
    "stats:pca": ("basis mean variance explained", {"project": "x"}),
    "stats:leace": ("rank", {"erase": "x", "top": "k"}),
}
LANGUAGE = """full indices tok_map seq_map select sel_width aggr_mean aggr_max aggr kqv equals leq
lt geq gt shift_right cumsum where mask maximum minimum argmax argmin num_prev has_seen firsts lasts
index_select first_true binary_mode mode induct induct_kqv induct_prev named trace generate"""


def assert_takes(function, written):
    promised = inspect.signature(eval(f"lambda {written}: None")).parameters
    found = inspect.signature(function).parameters
    for place, (name, parameter) in enumerate(promised.items()):
        assert name in found
        if parameter.kind is not parameter.KEYWORD_ONLY:
            assert list(found).index(name) == place and found[name].kind is parameter.kind
        if parameter.default is ...:
            assert found[name].default is not parameter.empty
        elif parameter.default is not parameter.empty:
            assert found[name].default == parameter.default
    added = [found[name] for name in found if name not in promised]
    assert all(at.default is not at.empty or at.kind is at.VAR_KEYWORD for at in added)


def has_attribute(kind, name):
    """Without an instance, which would take a study to make."""
    is_declared = hasattr(kind, name) or any(
        name in inspect.get_annotations(base) for base in kind.__mro__
    )
    return is_declared or name in kind.__init__.__code__.co_names


@pytest.mark.parametrize("name", CALLS)
def test_a_function_takes_its_documented_parameters(name):
    assert_takes(resolve_name(name), CALLS[name])


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_has_its_documented_attributes_and_methods(name):
    decoder = {"TrainedDecoder": resolve_name("experiments.rasp.trained:TrainedDecoder")}
    kind = inspect.get_annotations(resolve_name(name), locals=decoder, eval_str=True)["return"]
    kind, (attributes, methods) = get_origin(kind) or kind, RESULTS[name]
    assert [at for at in attributes.split() if not has_attribute(kind, at)] == []
    for method, written in methods.items():
        assert_takes(getattr(kind, method), f"self, {written}")


@pytest.mark.parametrize(
    ("command", "function", "options"),
    [("ask", "ask", StudyOptions), ("llm-study", "study_model", Options)],
)
def test_every_option_of_a_command_is_a_keyword_in_python(command, function, options):
    flags = {option.name for option in cli.subspan.commands[command].params} - {"as_json"}
    named = inspect.signature(getattr(subspan, function)).parameters
    assert flags <= {*named, *inspect.signature(options).parameters}


def test_subspan_offers_the_functions_of_the_other_packages():
    documented = {name.removeprefix("stats:") for name in CALLS if name.startswith("stats:")}
    assert documented | {"InputError"} <= set(stats.__all__) <= set(subspan.__all__)
    assert all(getattr(subspan, name) is getattr(stats, name) for name in stats.__all__)
    assert issubclass(stats.InputError, ValueError)
    assert subspan.study_model is resolve_name("experiments.fars.loaded:study_model")
    assert subspan.probe_sweep is resolve_name("jax_rasp.probe:probe_sweep")


def test_the_language_has_its_documented_names():
    assert {*LANGUAGE.split(), "BOS", "EOS", "NULL"} <= set(rasp.__all__)
    assert all(callable(getattr(rasp, name)) for name in LANGUAGE.split())
    assert (rasp.BOS, rasp.EOS) == (-1, -2)
    assert resolve_name("jax_rasp.sequences:Seq")


def test_a_stimulus_has_its_documented_fields(tmp_path):
    (tmp_path / "a.csv").write_text("concept,instance,form,text,domain\na,b,c,d,e")
    (row,) = resolve_name("llm_bridge:read_stimuli")(tmp_path / "a.csv")
    assert (row.concept, row.instance, row.form, row.text, row.domain) == tuple("abcde")
