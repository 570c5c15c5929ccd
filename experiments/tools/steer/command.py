"""`steer`: choose a layer, generate at each strength, and add both tables to the run's report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.ask.derived import ensure_report
from experiments.console import Outcome, note, progress
from experiments.fars.settings import make_settings
from experiments.fars.stages import derived as fars
from experiments.method.examples import TEST, VALIDATION
from experiments.method.findings import Findings
from experiments.report import dose as dose_page
from experiments.report.presentation import with_warning
from experiments.run_folder.folder import Stage, open_run
from experiments.study import Study
from experiments.tools.steer.dose import log_likelihoods, respond
from experiments.tools.steer.options import SteerOptions
from experiments.tools.steer.subject import Subject, find_subject
from llm_bridge.forward.generation import continuation_text
from llm_bridge.loading.prompts import why_not_runnable
from stats.edits import CLEAN, Edit, Site
from stats.errors import InputError
from stats.inputs import Ragged
from stats.subspace import random_basis

_DEFAULT_PROMPTS, _OPENING_WORDS = 8, 3
_MOST_CANDIDATES = 12  # layers to choose among


def _default_prompts(subject: Subject) -> list[str]:
    """A text that has an answer stops before it. Any other is cut, to leave something to write."""
    texts = [subject.texts[row] for row in subject.design.rows(TEST)]
    if not subject.choices and not subject.form.chat_template:
        texts = [" ".join(text.split()[:_OPENING_WORDS]) for text in texts]
    texts = list(dict.fromkeys(texts))
    return texts[:: -(-len(texts) // _DEFAULT_PROMPTS)]


def _tokenize(subject: Subject, prompts: Sequence[str], new_tokens: int) -> list[list[int]]:
    tokens = subject.source.tokenize([subject.chats.get(at, at) for at in prompts], subject.form)
    for prompt, ids in zip(prompts, tokens, strict=True):
        if problem := why_not_runnable(ids + [0] * new_tokens, subject.source.text_config):
            raise InputError(f"With {new_tokens} new tokens, the prompt {prompt[:40]!r} {problem}")
    return tokens


def _choose_layer(subject: Subject, toward: str) -> int:
    """Where strength 1 shifts the model most from strength −1.

    The last quarter of the layers is left out if it can be. A push there does little but raise the
    logits of the label's words, which shifts the measure and makes the text repeat them.
    """
    layers = [layer for layer, subspace in subject.subspaces.items() if subspace.basis.any()]
    if not layers:
        raise InputError("The labels have the same mean at every layer, so nothing can be steered.")
    layers = [layer for layer in layers if layer < 0.75 * subject.source.depth] or layers
    layers = layers[:: -(-len(layers) // _MOST_CANDIDATES)]
    pushes = [
        Edit.steer(Site(layer), sign * subject.subspaces[layer].direction(toward))
        for layer in layers
        for sign in (1, -1)
    ]
    shifts = np.array(
        [found.shift.estimate for found in respond(subject, toward, VALIDATION, pushes)]
    )
    layer = layers[int(np.argmax(shifts[::2] - shifts[1::2]))]
    note(f"  Chose layer {layer} on the validation texts")
    return layer


def _generate(subject: Subject, tokens: Ragged, push: Edit, options: SteerOptions) -> pd.DataFrame:
    """Every push samples with the same seed. `surprise` is the plain model's, in nats a token."""
    tokenizer = subject.source.tokenizer
    written = subject.source.generate(
        tokens,
        push,
        new_tokens=options.max_new_tokens,
        temperature=options.temperature,
        seed=options.seed,
    )
    texts = [continuation_text(tokenizer, *parts) for parts in zip(tokens, written, strict=True)]
    surprise = -log_likelihoods(subject, tokens, written, [CLEAN])[0]
    return pd.DataFrame({"text": texts, "surprise": surprise})


def _steer(subject: Subject, prompts: list[str], tokens: Ragged, options: SteerOptions) -> Findings:
    """Push at each strength, along the label's direction and a random one of the same length."""
    layer = _choose_layer(subject, options.toward) if options.layer is None else options.layer
    direction = subject.subspaces[layer].direction(options.toward)
    random = np.linalg.norm(direction) * random_basis(1, len(direction), seed=options.seed)[0]
    pushes = {
        (name, strength): Edit.steer(Site(layer), strength * vector)
        for name, vector in (("subspace", direction), ("random", random))
        for strength in options.doses
    }
    responses = respond(subject, options.toward, TEST, list(pushes.values()))
    plain = _generate(subject, tokens, pushes["subspace", 0], options)
    generations, rows = [], []
    with progress("Generating", len(pushes)) as advance:
        for ((name, strength), push), response in zip(pushes.items(), responses, strict=True):
            written = _generate(subject, tokens, push, options) if strength else plain
            key = {"direction": name, "strength": strength}
            generations.append(pd.DataFrame({"prompt": prompts, **key}).join(written))
            interval = subject.design.interval(response.shift)
            rows.append(
                key
                | {"value": interval.estimate, "low": interval.low, "high": interval.high}
                | {"fluency_cost": written["surprise"].mean() - plain["surprise"].mean()}
                | {"text_cost": response.cost}
            )
            advance()
    marks = {"toward": options.toward, "layer": layer, "steered": subject.source.name}
    dose = pd.DataFrame(rows).assign(
        measure="margin" if subject.choices else "likelihood",
        position=subject.position,
        layer_was_chosen=options.layer is None,
        **marks,
    )
    return Findings({"generations": pd.concat(generations).assign(**marks), "dose": dose})


def steer_command(folder: Path, options: SteerOptions) -> Outcome:
    with open_run(folder, create=False) as run:
        subject = find_subject(run, options)
        prompts = list(dict.fromkeys(options.prompts)) or _default_prompts(subject)
        tokens = _tokenize(subject, prompts, options.max_new_tokens)
        model = run.finished["examples" if run.kind == "ask" else "extract"]["settings"]["model"]
        nearest = subject.distances(options.toward).argmin()
        settings = {
            "toward": options.toward,
            "label_code": int(subject.design.labels[nearest]),  # a label may have been renamed
            "prompts": prompts,
            "layer": options.layer,
            "at": subject.position,
            "strengths": options.doses,
            "max_new_tokens": options.max_new_tokens,
            "temperature": options.temperature,
            "dtype": subject.source.dtype,
        }
        if options.lowest_layer and options.layer is None:
            settings["lowest_layer"] = options.lowest_layer
        stage = Stage(
            name="steer",
            title=f"steering toward {options.toward}",
            settings=settings,
            seed=options.seed,
            inputs={"model": subject.source.version},
            needs=[subject.stage],
            tables=["generations", "dose"],
            device=str(subject.source.device),
        )
        Study(run, {"model": model}).ensure(
            stage, lambda: _steer(subject, prompts, tokens, options)
        )
        if run.kind == "ask":
            ensure_report(run)
        else:
            fars.ensure_report(run, make_settings())
        generations, dose = run.table("generations"), run.table("dose")
    tables = {"Generations": generations, "Dose": dose}
    printed = {
        "Continuations of the first prompt": dose_page.sample(generations, prompts[:1]),
        "Dose": dose_page.short_dose(dose),
    }
    paths = {"generations": folder / "tables/generations.csv", "report": run.report}
    if options.export:
        subspace = subject.subspaces[int(dose["layer"].iloc[0])]
        replace(subspace, model_type=subject.source.model_type).save(options.export, options.toward)
        paths["exported"] = options.export
    return Outcome(tables, paths, answer=with_warning(run, dose_page.answer(dose)), printed=printed)
