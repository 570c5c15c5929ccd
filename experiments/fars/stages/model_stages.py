"""The stages that fill a language model's run folder."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import numpy as np
import pandas as pd

from experiments.console import note
from experiments.fars.causal.ablate import ablate_form
from experiments.fars.causal.answers import Questions
from experiments.fars.causal.donors import Rows, find_donors
from experiments.fars.causal.effects import Extraction, in_pieces
from experiments.fars.causal.patch import SHARED_ENDING, patch_pair, replace_whole
from experiments.fars.causal.unembedding import unembedding_overlap
from experiments.fars.design import Activations, Design
from experiments.fars.geometry.full_space import surface_features
from experiments.fars.options import Options
from experiments.fars.stages import array_stages
from experiments.fars.stages.answer_stages import AnswerStages
from experiments.fars.stages.array_stages import stage_name
from experiments.language_models.joining import ensure_joining
from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import choose_layers, evenly_spaced
from experiments.language_models.memory import require_memory
from experiments.method.findings import Findings
from experiments.run_folder.files import digest
from experiments.run_folder.folder import RunFolder, Stage
from experiments.run_folder.pieces import Keep, Piece, keep_nothing
from experiments.study import Study
from llm_bridge.last_token import read_last_tokens
from llm_bridge.model import HookedModel
from llm_bridge.stimuli.stimulus import digest as stimuli_digest
from stats.errors import InputError
from stats.inputs import Inputs, Ragged

PAPER_PAIRS = ("en-math", "en-zh", "en-code", "code-math")

_TEXTS_A_PIECE = 128
_SHARE_TO_RECALL = 0.25  # of the free memory
_TITLES = {
    "patch": "patches of {}",
    "ending": "patches of {} after a shared ending",
    "ablate": "ablations in {}",
}


def choose_pairs(design: Design, options: Options) -> Sequence[str]:
    """The pairs asked for. By default the paper's, or else the first form into a few others."""
    for pair in options.pairs:
        find_donors(design, pair, options.settings)
    if options.pairs:
        return options.pairs
    if {"en", "zh", "code", "math"} <= set(design.forms):
        return PAPER_PAIRS
    return [f"{design.forms[0]}-{form}" for form in design.forms[1 : 1 + len(PAPER_PAIRS)]]


def _longest_first(prompts: Ragged) -> Rows:
    """The order is the same in every run, so that a resumed one gives the same values."""
    return np.argsort([-len(ids) for ids in prompts], kind="stable")


def _extract(model: HookedModel, prompts: Ragged, keep: Keep = keep_nothing) -> Activations:
    def piece_of(rows: Rows) -> Piece:
        return {"x": read_last_tokens(model, [prompts[row] for row in rows])}

    model.may_batch(Inputs.at_last_tokens(prompts))  # one check, and not one for each piece
    order = _longest_first(prompts)
    pieces = in_pieces(order, piece_of, keep, _TEXTS_A_PIECE, "Extracting")
    return np.concatenate([piece["x"] for piece in pieces])[np.argsort(order)]


class ModelStages:
    """Checks the model, texts, pairs and layers when made, so before any folder is touched."""

    def __init__(self, model: str | Loaded, options: Options, design: Design) -> None:
        settings = options.settings
        self.design, self.settings, self.options = design, settings, options
        self.pairs = choose_pairs(design, options)
        self.targets = [design.split_pair(pair)[1] for pair in self.pairs]
        self.source = ModelSource(model, options.loading, settings.seed)
        default_layers = evenly_spaced(self.source.depth, settings.patch_layers)
        self.layers = choose_layers(options.layers, self.source.depth, default_layers)
        self._stage = partial(Stage, seed=settings.seed, device=str(self.source.device))
        self._texts = [stimulus.text for stimulus in self.design.stimuli]
        self._ended: dict[str, Activations] = {}
        self._to_recall: Ragged = []
        self.values_a_row = self.source.depth * self.source.width
        # Saving the activations takes two more copies of them.
        needed = 3 * 4 * len(self._texts) * self.values_a_row
        require_memory(needed, f"Extracting {len(self._texts)} stimuli", "Give fewer.")
        self._prompts = self.source.tokenize(self._texts, options.form)

    @property
    def _has_control(self) -> bool:
        return self.settings.controlled and not self.design.why_no_controls

    def expect_analysis(self, run: RunFolder) -> None:
        """Its untrained control comes last, and must not be found too large only then."""
        if self._has_control and "untrained" not in run.finished:
            self.source.expect_control()

    def expect_patching(self) -> None:
        """The keys and values of the pairs' texts are then kept when they are extracted, so that no
        later stage runs their prefixes. A form that is only ablated is not worth that memory."""
        edited = {form for pair in self.pairs for form in self.design.split_pair(pair)}
        self._to_recall = [
            ids
            for stimulus, ids in zip(self.design.stimuli, self._prompts, strict=True)
            if stimulus.form in edited or stimulus in self.design.answers
        ]

    def _recalling_model(self) -> HookedModel:
        model = self.source.trained()
        if self._to_recall:
            model.recall.expect(self._to_recall, _SHARE_TO_RECALL * self.source.free_memory())
            self._to_recall = []
        return model

    def _keep_reused_texts(self) -> None:
        """Texts whose activations were on disk run once more, in the same batches. That spares
        every stage their prefixes, and a resumed run rounds as an unbroken one does."""
        model, order = self._recalling_model(), _longest_first(self._prompts)
        for start in range(0, len(order), _TEXTS_A_PIECE):
            prompts = [self._prompts[row] for row in order[start : start + _TEXTS_A_PIECE]]
            if model.recall.awaits(prompts):
                read_last_tokens(model, prompts)

    def extract(self, run: RunFolder) -> None:
        source, prompts, stimuli = self.source, self._prompts, self.design.stimuli

        def measure() -> Findings:
            activations = _extract(self._recalling_model(), prompts, run.pieces("extract"))
            table = pd.DataFrame(map(vars, stimuli)).join(surface_features(prompts))
            adds_bos = all(ids[0] == source.tokenizer.bos_token_id for ids in prompts)
            details = {"shape": list(activations.shape), "adds_bos": adds_bos} | source.whereabouts
            arrays = {"activations": activations}
            return Findings({"stimuli": table}, arrays=arrays, details=details)

        source.adopt_dtype(run, "extract")
        settings = {"model": source.name, "dtype": source.dtype, **asdict(self.options.form)}
        settings["instances"] = self.options.instances
        if source.given:
            settings["source"] = "loaded"
        # The counts are in the table too, so they can be checked for an extraction with no witness.
        counts = digest([len(ids) for ids in prompts], [len(set(ids)) for ids in prompts])
        stage = self._stage(
            name="extract",
            title="extraction of the activations",
            settings=settings,
            inputs={"model": source.version, "stimuli": stimuli_digest(stimuli), "tokens": counts},
            witness=hashlib.sha256(repr([list(ids) for ids in prompts]).encode()).hexdigest(),
            tables=["stimuli"],
            arrays=array_stages.ARRAYS["trained"],
        )
        Study(run, {"model": source.name}).ensure(stage, measure)
        array_stages.ensure_bases(run, array_stages.activations(run), self.settings)

    def extract_untrained(self, run: RunFolder) -> None:
        """It is the last stage that needs a model, so none is held after it."""

        def measure() -> Findings:
            activations = _extract(self.source.untrained(), self._prompts, run.pieces("untrained"))
            return Findings(arrays={"activations": activations})

        if self._has_control:
            title, file = "extraction from an untrained model", array_stages.ARRAYS["untrained"]
            stage = self._stage(name="untrained", title=title, needs=["extract"], arrays=file)
            Study(run).ensure(stage, measure)
        self.source.release()

    def intervene(self, run: RunFolder, forms: Sequence[str]) -> None:
        """Patch each pair and ablate in each of `forms`. Every one is a stage of its own."""
        self.layers = array_stages.layers_to_patch(run, self.layers)
        if self.settings.controlled and (reason := self.design.why_no_controls):
            note(f"Skipping the held-out controls: {reason}.")
        array_stages.ensure_spelling(run, self.settings)
        variants = len(self.layers) * 2 * (8 + self.settings.random_draws)
        largest = np.bincount(self.design.form).max()
        needed = 4 * largest * variants * self.source.width
        require_memory(needed, f"Patching {largest} texts of one form", "Give fewer --layers.")
        # All of them hang on this stage, so that one table never mixes different settings.
        shared = {"layers": self.layers} | self.settings.pick(
            "k", "random_draws", "protocol", "resamples"
        )
        plan = self._stage(
            name="plan", title="choice of layers", settings=shared, needs=["extract"]
        )
        Study(run).ensure(plan)
        jobs = [("patch", pair) for pair in self.pairs]
        if self.settings.controlled:
            jobs += [("ending", pair) for pair in self.pairs]
        jobs += [("ablate", form) for form in forms]
        if any(stage_name(*job) not in run.finished for job in jobs):
            self._keep_reused_texts()
        if self.design.answers and self.settings.controlled:
            settle = partial(ensure_joining, run, self.source, self.options.joining)
            questions = Questions.of(
                self.design, self.source, self.options.form, self._prompts, settle
            )
            AnswerStages(run, questions, self.layers, self.settings).ensure(self.options.pairs)
        activations = array_stages.activations(run)
        self._ended.clear()
        for kind, label in dict.fromkeys(jobs):
            name, title = stage_name(kind, label), _TITLES[kind].format(label)
            stage = self._stage(name=name, title=title, needs=["plan"], tables=[f"parts/{name}"])
            array_stages.ensure_part(run, stage, partial(self._part, run, activations, kind, label))
        if self.settings.controlled:
            name, title = "unembedding", "overlap with the unembedding"
            stage = self._stage(name=name, title=title, needs=["plan"], tables=[name])
            array_stages.study(run).ensure(stage, partial(self._overlap, activations))

    def _part(self, run: RunFolder, activations: Activations, kind: str, label: str) -> Findings:
        extraction, stage = self._extraction(activations), stage_name(kind, label)
        if kind == "ending":
            extraction = self._with_shared_ending(activations, label)
        measure = {"patch": patch_pair, "ending": replace_whole, "ablate": ablate_form}[kind]
        table, path = measure(extraction, label, self.layers, self.settings, run.pieces(stage))
        for rejected, reason in path.rejected.items():
            note(f"  Not on the {rejected} path: {reason}")
        details = {"path": path.name, "check_error": path.error, "rejected": path.rejected}
        return Findings({f"parts/{stage}": table}, details=details)

    def _overlap(self, activations: Activations) -> Findings:
        try:
            table = unembedding_overlap(self._extraction(activations), self.layers, self.settings.k)
        except InputError as error:
            return Findings(details={"skipped": str(error)})
        return Findings({"unembedding": table})

    def _extraction(self, activations: Activations) -> Extraction:
        prompts = dict(enumerate(self._prompts))
        return Extraction(self.source.trained(), self.design, prompts, activations)

    def _with_shared_ending(self, activations: Activations, pair: str) -> Extraction:
        ended = np.full_like(activations, np.nan)
        prompts: dict[int, Sequence[int]] = {}
        for form in self.design.split_pair(pair):
            rows = self.design.rows_of(form)
            texts = [self._texts[row] + SHARED_ENDING for row in rows]
            tokenized = self.source.tokenize(texts, self.options.form)
            if form not in self._ended:
                self._ended[form] = _extract(self.source.trained(), tokenized)
            ended[rows] = self._ended[form]
            prompts.update(zip(rows.tolist(), tokenized, strict=True))
        return Extraction(self.source.trained(), self.design, prompts, ended)
