"""What `steer` takes from a run of `ask` or of an `llm-` command."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jaxtyping import Float

from experiments.ask.method.choices import Choices
from experiments.ask.reopened import AskedRun
from experiments.ask.saved import OrderedSubspace, load_subspace, saved_labels, saved_layers
from experiments.directions.writing import require_exportable
from experiments.fars.design import PARTS
from experiments.fars.stages import array_stages
from experiments.fars.stages.constant_layers import constant_layers
from experiments.language_models.source import Source
from experiments.language_models.steering import FoundSubspace
from experiments.method.examples import FIT
from experiments.method.fit import fit_subspace
from experiments.method.pairs import NO_SOURCE, PairedExamples
from experiments.own_models.opening import source_of_stage
from experiments.run_folder.folder import RunFolder
from experiments.tables.layouts.chats import MESSAGES
from experiments.tables.positions import LAST, MEAN
from experiments.tools.steer.options import SteerOptions
from llm_bridge.loading.models import require_decoder
from llm_bridge.loading.prompts import Chat, PromptFormat
from llm_bridge.stimuli.table import column_name
from stats.edits import Site
from stats.errors import InputError, require_choice
from stats.inputs import Ragged


@dataclass(frozen=True, kw_only=True)
class Subject:
    source: Source
    form: PromptFormat
    texts: Sequence[str]
    tokens: Ragged
    chats: Mapping[str, Chat] = field(default_factory=dict)
    """By text, if the texts stand for chats."""
    design: PairedExamples
    labels: Sequence[str]
    """The name of each of the design's labels."""
    choices: Choices | None
    """If the model can do the task that the table's answers set."""
    position: str
    subspaces: Mapping[int, FoundSubspace]
    """By layer. They were fitted on the design's first split."""
    stage: str
    """The one that the subspaces come from."""

    def distances(self, toward: str) -> Float[np.ndarray, " row"]:
        """Of each text's label from that one. Those of other categories are all 1."""
        subspace = next(iter(self.subspaces.values()))
        if isinstance(subspace, OrderedSubspace):
            return np.abs(subspace.variable.steps(self.design.numbers, subspace.value_of(toward)))
        require_choice("label", toward, self.labels)
        return (self.design.labels != self.labels.index(toward)).astype(float)


def _of_ask(run: RunFolder, options: SteerOptions) -> Subject:
    asked = AskedRun(run, options.loading, options.model)
    stages = {at: name for (at, part), name in asked.probed.items() if part == "block"}
    if not stages:
        raise InputError(
            f"{run.path} has no subspace of a block. Run ask with --parts block, or steer another "
            "part from Python, with result.subspace(...).steer."
        )
    usual = next(name for name in (MEAN, LAST, *stages) if name in stages)
    position = column_name(options.at) if options.at else usual
    require_choice("position", position, stages)
    require_decoder(asked.source.config, asked.source.name)
    asked.require_unchanged([position], "block")
    table, layers = asked.texts.table, saved_layers(run, position, "block")
    return Subject(
        source=asked.source,
        form=asked.form,
        texts=asked.examples["text"].tolist(),
        tokens=asked.labelled_tokens,
        chats=dict(zip(table["text"], map(json.loads, table.get(MESSAGES, [])), strict=False)),
        design=asked.design,
        labels=saved_labels(run).names,
        choices=asked.choices if asked.can_swap else None,
        position=position,
        subspaces={layer: load_subspace(run, position, Site(layer)) for layer in layers},
        stage=stages[position],
    )


def _of_concepts(run: RunFolder, options: SteerOptions) -> Subject:
    """The saved basis has seen every text, so one is fitted here on a third of the instances."""
    if "bases" not in run.finished:
        raise InputError(f"{run.path} holds no activations. Run llm-extract with --out {run.path}.")
    require_choice("position", column_name(options.at or LAST), [LAST])
    recorded = run.finished["extract"]["settings"]
    if "source" in recorded and not options.model:
        raise InputError(f"{run.path} names no model that can be loaded. Name one with --model.")
    source = source_of_stage(run, "extract", options.loading, options.model)
    stimuli = array_stages.extracted_design(run)
    if not stimuli.core[1].all() or len(stimuli.concepts) < 2:
        raise InputError(
            f"steer needs two concepts, and {PARTS} instances of each to hold some out."
        )
    form = PromptFormat(
        bos=recorded.get("bos", "tokenizer"),
        chat_template=recorded.get("chat_template", False),
        suffix=recorded.get("suffix", ""),
    )
    texts, x = [row.text for row in stimuli.stimuli], array_stages.activations(run)
    if x.shape[1] != source.depth:
        raise InputError(
            f"{run.path} holds {x.shape[1]} layers and {source.name} has {source.depth}, so they "
            "cannot be matched. Give activations of every block, and of no embedding."
        )
    no_sources = np.full(len(texts), NO_SOURCE)
    design = PairedExamples(
        stimuli.concept, stimuli.item, stimuli.part, no_sources, no_sources, seed=options.seed
    )
    subspaces, k = {}, run.finished["bases"]["settings"]["k"]
    for layer in sorted(set(range(x.shape[1])) - set(constant_layers(x, stimuli))):
        fit = fit_subspace(x[:, layer], design, FIT)
        means = dict(zip(stimuli.concepts, fit.means, strict=True))
        subspaces[layer] = FoundSubspace(Site(layer), fit.basis[:k], means)
    return Subject(
        source=source,
        form=form,
        texts=texts,
        tokens=source.tokenize(texts, form),
        design=design,
        labels=stimuli.concepts,
        choices=None,
        position=LAST,
        subspaces=subspaces,
        stage="bases",
    )


def find_subject(run: RunFolder, options: SteerOptions) -> Subject:
    if run.kind not in ("ask", "model"):
        raise InputError(
            f"{run.path} is no run of ask on a label, nor of an llm- command on one model."
        )
    subject = _of_ask(run, options) if run.kind == "ask" else _of_concepts(run, options)
    subject.distances(options.toward)  # which refuses what is no label
    if options.layer is not None and options.layer not in subject.subspaces:
        raise InputError(
            f"{run.path} has subspaces at the layers {', '.join(map(str, subject.subspaces))}, "
            f"and none at {options.layer}."
        )
    width = len(next(iter(subject.subspaces.values())).basis.T)
    if width != subject.source.width or max(subject.subspaces) >= subject.source.depth:
        raise InputError(
            f"The subspaces of {run.path} have the width {width} and reach layer "
            f"{max(subject.subspaces)}, so they do not fit {subject.source.name}."
        )
    if options.export:
        require_exportable(options.export, Site(max(subject.subspaces)))
    layers = [layer for layer in subject.subspaces if layer >= options.lowest_layer]
    return replace(subject, subspaces={layer: subject.subspaces[layer] for layer in layers})
