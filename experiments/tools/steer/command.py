"""`steer`: choose a layer, generate at each strength, and add both tables to the run's report."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.api import ask
from experiments.ask.method.design import TEST, VALIDATION
from experiments.console import Outcome, note, progress
from experiments.fars import commands as fars
from experiments.fars.settings import make_settings
from experiments.method.findings import Findings
from experiments.report import dose as dose_page
from experiments.run_folder.folder import Stage, open_run
from experiments.tools.steer.dose import log_likelihoods, respond
from experiments.tools.steer.options import SteerOptions
from experiments.tools.steer.subject import Subject, find_subject
from llm_bridge.forward.generation import continuation_text, continue_prompts, editing
from llm_bridge.loading.prompts import TextError, require_runnable
from stats.edits import Edit, Site
from stats.errors import InputError
from stats.subspace import random_basis

_DEFAULT_PROMPTS, _OPENING_WORDS = 8, 3
_MOST_CANDIDATES = 12  # layers to choose among

Pushes = Mapping[tuple[str, float], Edit]
"""By direction and strength."""


def _default_prompts(subject: Subject) -> list[str]:
    """A text that has an answer stops before it. Any other is cut, to leave something to write."""
    texts = [subject.texts[row] for row in subject.design.rows(TEST)]
    if not subject.choices and not subject.form.chat_template:
        texts = [" ".join(text.split()[:_OPENING_WORDS]) for text in texts]
    texts = list(dict.fromkeys(texts))
    return texts[:: -(-len(texts) // _DEFAULT_PROMPTS)]


def _tokenize(subject: Subject, prompts: Sequence[str], new_tokens: int) -> list[list[int]]:
    tokens = subject.source.tokenize(prompts, subject.form)
    try:
        require_runnable([ids + [0] * new_tokens for ids in tokens], subject.source.text_config)
    except TextError as error:
        raise InputError(
            f"With {new_tokens} new tokens, the prompt {prompts[error.index][:40]!r} "
            f"{error.problem}"
        ) from error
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
    return layers[int(np.argmax(shifts[::2] - shifts[1::2]))]


def _pushes(subject: Subject, layer: int, options: SteerOptions) -> Pushes:
    direction = subject.subspaces[layer].direction(options.toward)
    random = np.linalg.norm(direction) * random_basis(1, len(direction), seed=options.seed)[0]
    return {
        (name, strength): Edit.steer(Site(layer), strength * vector)
        for name, vector in (("subspace", direction), ("random", random))
        for strength in options.doses
    }


def _generate(
    subject: Subject, prompts: Sequence[str], pushes: Pushes, options: SteerOptions
) -> pd.DataFrame:
    """Every push samples with the same seed. `surprise` is the plain model's, in nats a token."""
    model, tokenizer = subject.source.trained().module, subject.source.tokenizer
    tokens = _tokenize(subject, prompts, options.max_new_tokens)
    tables: list[pd.DataFrame] = []
    with progress("Generating", len(pushes)) as advance:
        for (direction, strength), push in pushes.items():
            if strength == 0 and direction == "random":  # the plain model has written it already
                plain = tables[options.doses.index(0)]
                tables.append(plain.assign(direction=direction))
                advance()
                continue
            with editing(model, push):
                written = continue_prompts(
                    model,
                    tokens,
                    new_tokens=options.max_new_tokens,
                    temperature=options.temperature,
                    seed=options.seed,
                )
            columns = {
                "prompt": prompts,
                "direction": direction,
                "strength": strength,
                "text": list(map(partial(continuation_text, tokenizer), tokens, written)),
                "surprise": -log_likelihoods(subject, tokens, written, [Edit(push.site)])[0],
            }
            tables.append(pd.DataFrame(columns))
            advance()
    return pd.concat(tables, ignore_index=True)


def _dose(subject: Subject, toward: str, pushes: Pushes, generations: pd.DataFrame) -> pd.DataFrame:
    surprise = generations.groupby(["direction", "strength"])["surprise"].mean()
    responses, rows = respond(subject, toward, TEST, list(pushes.values())), []
    for (direction, strength), response in zip(pushes, responses, strict=True):
        interval = subject.design.interval(response.shift)
        rows.append(
            {"direction": direction, "strength": strength}
            | {"value": interval.estimate, "low": interval.low, "high": interval.high}
            | {"fluency_cost": surprise[direction, strength] - surprise[direction, 0.0]}
            | {"text_cost": response.cost}
        )
    return pd.DataFrame(rows).assign(measure="margin" if subject.choices else "likelihood")


def steer_command(folder: Path, options: SteerOptions) -> Outcome:
    with open_run(folder, create=False) as run:
        subject = find_subject(run, options)
        prompts = list(dict.fromkeys(options.prompts)) or _default_prompts(subject)
        _tokenize(subject, prompts, options.max_new_tokens)

        def compute() -> None:
            layer = options.layer
            if layer is None:
                layer = _choose_layer(subject, options.toward)
                note(f"  Chose layer {layer} on the validation texts")
            pushes = _pushes(subject, layer, options)
            generations = _generate(subject, prompts, pushes, options)
            dose = _dose(subject, options.toward, pushes, generations)
            dose = dose.assign(position=subject.position, layer_was_chosen=options.layer is None)
            marks = {"toward": options.toward, "layer": layer, "steered": subject.source.name}
            tables = {"generations": generations.assign(**marks), "dose": dose.assign(**marks)}
            first_stage = run.finished["examples" if run.kind == "ask" else "extract"]
            Findings(tables).write(run, {"model": first_stage["settings"]["model"]})

        settings = {
            "toward": options.toward,
            "label_code": subject.labels.index(options.toward),  # a label may have been renamed
            "prompts": prompts,
            "layer": options.layer,
            "at": subject.position,
            "strengths": options.doses,
            "max_new_tokens": options.max_new_tokens,
            "temperature": options.temperature,
            "dtype": subject.source.dtype,
        }
        stage = Stage(
            name="steer",
            settings=settings,
            seed=options.seed,
            inputs={"model": subject.source.version},
            needs=[subject.stage],
            outputs=["tables/generations.csv", "tables/dose.csv"],
            device=str(subject.source.device),
            revision=1,
        )
        run.ensure(stage, compute)
        if run.kind == "ask":
            paths = {"report": ask.ensure_report(run)}
        else:
            paths = fars.ensure_report(run, make_settings())
        generations, dose = run.table("generations"), run.table("dose")
    tables = {"Generations": generations, "Dose": dose}
    printed = {
        "Continuations of the first prompt": dose_page.sample(generations, prompts[:1]),
        "Dose": dose_page.short_dose(dose),
    }
    paths = {"generations": folder / "tables/generations.csv"} | paths
    return Outcome(tables, paths, answer=dose_page.answer(dose), printed=printed)
