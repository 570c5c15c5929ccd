"""The stages that fill the run folder of `ask`. Each position and part has its own, so that a
later command can add more."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from experiments.console import note
from experiments.method.findings import Findings
from experiments.method.maps.behaviour import measure_behaviour
from experiments.method.maps.choices import Choices
from experiments.method.maps.design import SPLIT_NAMES, BySite
from experiments.method.maps.learned import search_rows
from experiments.method.maps.probes import probe_sites
from experiments.method.maps.subspaces import fit_subspace
from experiments.method.maps.swaps import swap_sites
from experiments.method.maps.transfer import transfer_probes, transfer_swaps
from experiments.method.maps.verdicts import judge_sites
from experiments.method.model import Model
from experiments.resources.language_model import ModelSource
from experiments.run_folder.folder import RunFolder, Stage, unique_slug
from experiments.table.audit import words_are_right
from experiments.table.positions import MEAN, Positions
from experiments.table.question import Question
from experiments.table.saved import subspace_arrays, subspace_file
from stats.edits import Site
from stats.inputs import Inputs, Ragged

_TEXTS_A_READ = 256  # the mean needs every token's activations, so they are averaged as they come
_TABLES = ("sites", "site_checks")


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def token_digest(prompts: Ragged, choices: Choices | None) -> str:
    return digest(prompts, choices and (choices.answers, choices.foils))


def read_positions(
    model: Model, prompts: Ragged, positions: Positions, sites: Sequence[Site]
) -> dict[str, BySite]:
    """Each site's activations at each named position, from one pass over the texts."""
    parts: dict[str, dict[Site, list]] = {name: {site: [] for site in sites} for name in positions}
    for start in range(0, len(prompts), _TEXTS_A_READ):
        rows = range(start, min(start + _TEXTS_A_READ, len(prompts)))
        marks = [np.unique(np.hstack([at[row] for at in positions.values()])) for row in rows]
        inputs = Inputs([prompts[row] for row in rows], [*map(list, marks)], [[] for _ in rows])
        found = model.read(inputs, sites)
        for name, tokens in positions.items():
            picked = np.concatenate(
                [
                    inputs.mark_starts[text] + np.searchsorted(marks[text], tokens[row])
                    for text, row in enumerate(rows)
                ]
            )
            counts = np.array([len(tokens[row]) for row in rows])
            for site, x in found.items():
                sums = np.add.reduceat(x[picked], counts.cumsum() - counts)
                parts[name][site].append(sums / counts[:, None].astype(np.float32))
    return {
        name: {site: np.concatenate(pieces) for site, pieces in by_site.items()}
        for name, by_site in parts.items()
    }


class AskStages:
    def __init__(self, run: RunFolder, question: Question, source: ModelSource) -> None:
        self._run, self._question, self._source = run, question, source
        self._labels = {"model": source.name, "variable": question.table.texts.variable}
        self._sites = [site for of_part in question.sites.values() for site in of_part]
        self._stage = partial(Stage, seed=question.table.design.seed, device=str(source.device))

    def _read(self, model: Model) -> dict[str, BySite]:
        return read_positions(model, self._question.prompts, self._question.positions, self._sites)

    @cached_property
    def _gradients(self) -> dict[str, BySite]:
        """What the learned subspaces start from, at every position that is edited."""
        question, model = self._question, self._source.trained()
        assert question.choices
        edited = {
            name: np.concatenate(at) for name, at in question.positions.items() if name != MEAN
        }
        rows = search_rows(question.table.design)
        found = question.choices.gradients_at(model, rows, self._sites, list(edited.values()))
        return dict(zip(edited, found, strict=True))

    @cached_property
    def _trained(self) -> dict[str, BySite]:
        return self._read(self._source.trained())

    @cached_property
    def _untrained(self) -> dict[str, BySite]:
        return self._read(self._source.untrained())

    def _at(self, activations: Mapping[str, BySite], position: str, part: str) -> BySite:
        return {site: activations[position][site] for site in self._question.sites[part]}

    def _ensure_examples(self) -> None:
        question, design, choices = (
            self._question,
            self._question.table.design,
            self._question.choices,
        )
        table = question.table.texts.table
        row_numbers = pd.array([*table.index, None], "Int64")  # NO_SOURCE picks the last
        examples = table.assign(
            row=table.index,
            split=np.take(SPLIT_NAMES, design.splits),
            unit_of_resampling=design.groups,
            source_row=row_numbers[design.sources],
            same_label_row=row_numbers[design.same_label_sources],
            tokens=[len(ids) for ids in question.prompts],
            chance=design.chance,
        )
        if choices:
            spell = self._source.tokenizer.decode
            examples["answer_tokens"] = [repr([spell(at) for at in ids]) for ids in choices.answers]
        if choices and choices.masks is not None:
            examples["mask_index"] = choices.masks
        findings = Findings({"examples": examples, "audit": question.table.audit})
        stage = self._stage(
            name="examples",
            settings={**self._labels, "dtype": self._source.dtype},
            inputs={
                "model": self._source.version,
                "table": digest(examples.to_dict("list")),
                "tokens": token_digest(question.prompts, choices),
            },
            outputs=["tables/examples.csv", "tables/audit.csv"],
        )
        self._run.ensure(stage, partial(findings.write, self._run, self._labels))

    def _record_format(self) -> None:
        """What `steer` and `compare` need to load the model and write the texts once more."""
        settings = asdict(self._question.form) | {
            "headers": dict(self._question.table.texts.headers),
            "depth": self._source.depth,
            "loaded": self._source.given is not None,
        }
        stage = self._stage(name="format", settings=settings, needs=["examples"], outputs=[])
        if not self._run.read_only:
            self._run.ensure(stage, lambda: None)

    def _can_do_task(self, choices: Choices) -> bool:
        def compute() -> None:
            found = measure_behaviour(self._source.trained(), choices, self._question.table.design)
            found.write(self._run, self._labels)

        outputs = ["tables/behaviour.csv"]
        stage = self._stage(name="behaviour", settings={}, needs=["examples"], outputs=outputs)
        self._run.ensure(stage, compute)
        return bool(self._run.table("behaviour")["can_do_task"].item())

    def _editing_at(self, choices: Choices, position: str) -> Choices:
        return replace(choices, positions=np.concatenate(self._question.positions[position]))

    def _swap_across(self, choices: Choices, position: str, part: str) -> pd.DataFrame:
        table, x = self._question.table, self._at(self._trained, position, part)
        assert table.across
        there = self._editing_at(choices, position)
        return transfer_swaps(self._source.trained(), there, x, table.design, table.across.values)

    def _read_across(self, position: str, part: str) -> pd.DataFrame:
        table, trained = self._question.table, self._at(self._trained, position, part)
        assert table.across
        untrained = self._at(self._untrained, position, part)
        words = partial(words_are_right, table.texts.table["text"])
        return transfer_probes(trained, untrained, words, table.design, table.across.values)

    def _ensure_across(
        self, kind: str, positions: Sequence[str], measure: Callable[[str, str], pd.DataFrame]
    ) -> None:
        across = self._question.table.across
        if across is None:
            return

        def compute(name: str, position: str, part: str) -> None:
            labels = {"across": across.column, "position": position, "part": part, **self._labels}
            Findings({f"parts/{name}": measure(position, part)}).write(self._run, labels)

        parts = [part for part in self._question.sites if part != "head"]
        for position, part in product(positions, parts):
            name = f"across-{kind}-{unique_slug(across.column)}-{part}-{unique_slug(position)}"
            tokens = [at.tolist() for at in self._question.positions[position]]
            stage = self._stage(
                name=name,
                settings={"across": across.column, "at": position, "part": part},
                inputs={"position": digest(tokens)},
                needs=["plan"],
                outputs=[f"tables/parts/{name}.csv"],
            )
            self._run.ensure(stage, partial(compute, name, position, part))

    def _swap(self, choices: Choices, position: str, part: str) -> Findings:
        question, x = self._question, self._at(self._trained, position, part)
        there = self._editing_at(choices, position)
        model, gradients = self._source.trained(), self._gradients[position]
        return swap_sites(model, there, x, gradients, question.table.design, refine=question.refine)

    def _probe(self, position: str, part: str) -> Findings:
        design, trained = self._question.table.design, self._at(self._trained, position, part)
        untrained = self._at(self._untrained, position, part)
        findings = probe_sites(trained, untrained, self._question.table.words, design)
        for site, x in trained.items():
            findings.arrays |= subspace_arrays(site, fit_subspace(x, design))
        return findings

    def _ensure_each(self, kind: str, positions: Sequence[str], measure: Any) -> None:
        """A stage for each position and part, which writes its share of the tables."""
        for position in positions:
            tokens = self._question.positions[position]
            for part in self._question.sites:
                name = f"{kind}-{part}-{unique_slug(position)}"
                arrays = subspace_file(position, part) if kind == "probe" else None
                stage = self._stage(
                    name=name,
                    settings={"position": position, "part": part},
                    inputs={"position": digest([at.tolist() for at in tokens])},
                    needs=["plan"],
                    outputs=[f"tables/parts/{name}-{table}.csv" for table in _TABLES]
                    + ([arrays] if arrays else []),
                )
                self._run.ensure(stage, partial(self._write, name, arrays, measure, position, part))

    def _write(
        self, name: str, arrays: str | None, measure: Any, position: str, part: str
    ) -> dict[str, Any]:
        findings, tokens = measure(position, part), self._question.positions[position]
        findings.tables = {f"parts/{name}-{table}": findings.tables[table] for table in _TABLES}
        findings.write(self._run, {"position": position, **self._labels}, arrays=arrays)
        first = [self._question.prompts[0][at] for at in tokens[0]]
        return {
            "token": "" if position == MEAN else self._source.tokenizer.decode(first),
            "mean_index": -1 if position == MEAN else float(np.concatenate(tokens).mean()),
        }

    def run_all(self) -> None:
        """The swaps come before the probes, whose control takes the trained model's place."""
        question, choices = self._question, self._question.choices
        self._source.adopt_dtype(self._run, "examples")
        self._source.expect_control()
        self._ensure_examples()
        self._record_format()
        can_do_task = choices is not None and self._can_do_task(choices)
        if choices and not can_do_task:
            note(f"{self._source.name} cannot do the task, so nothing is swapped.")
        # All of them hang on this stage, so that one table never mixes different layers.
        settings = {"layers": question.layers, "refine": question.refine}
        plan = self._stage(name="plan", settings=settings, needs=["examples"], outputs=[])
        self._run.ensure(plan, lambda: None)
        if choices and can_do_task and question.table.design.can_swap:
            edited = [position for position in question.positions if position != MEAN]
            self._ensure_each("swap", edited, partial(self._swap, choices))
            self._ensure_across("swap", edited, partial(self._swap_across, choices))
        self._ensure_each("probe", list(question.positions), self._probe)
        self._ensure_across("probe", list(question.positions), self._read_across)
        self._source.release()


def _why_untested(run: RunFolder) -> str | None:
    if "behaviour" not in run.finished:
        return "the table has no answers"
    if not run.table("behaviour")["can_do_task"].item():
        return "the model cannot do the task"
    examples = run.table("examples")
    if examples.groupby("split")["source_row"].count().min() == 0:
        return "too few rows have a source"
    return None


def derive_tables(run: RunFolder) -> None:
    """Join the finished positions and parts, in the order of the text, and judge each."""
    stages = {
        name: stage for name, stage in run.finished.items() if "position" in stage["settings"]
    }
    probed = [stage["settings"] for name, stage in stages.items() if name.startswith("probe-")]
    names = [name for name, stage in stages.items() if stage["settings"] in probed]
    names.sort(key=lambda name: (stages[name]["details"]["mean_index"], name.startswith("swap-")))
    sites, checks = (
        pd.concat([run.table(f"parts/{name}-{table}") for name in names], ignore_index=True)
        for table in _TABLES
    )
    leading = ["position", "part", "layer", "head", "measure", "value", "low", "high", "logits"]
    sites = sites.reindex(columns=[*leading, "estimated"]).astype({"head": "Int64"})
    sites["estimated"] = sites["estimated"].eq(True)
    verdicts = judge_sites(sites, checks.astype({"head": "Int64"}), _why_untested(run))
    positions = pd.DataFrame(
        {"position": stages[name]["settings"]["position"], **stages[name]["details"]}
        for name in names
    )
    settings = run.finished["examples"]["settings"]
    verdicts.insert(0, "variable", settings["variable"])
    tables = {"sites": sites, "site_checks": checks, "verdicts": verdicts}
    across = [
        run.table(f"parts/{name}")
        for name, stage in run.finished.items()
        if name.startswith("across-") and stage["outputs"]
    ]
    if across:
        tables["transfer"] = pd.concat(across, ignore_index=True)
    findings = Findings(tables | {"positions": positions.drop_duplicates("position")})
    findings.write(run, {key: settings[key] for key in ("model", "variable")}, derived=True)
