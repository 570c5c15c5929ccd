"""The stages that fill the run folder of `ask`. Each position and part has its own, so that a
later command can add more."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from experiments.console import note
from experiments.method.findings import Findings
from experiments.method.maps.behaviour import measure_behaviour
from experiments.method.maps.choices import Choices
from experiments.method.maps.design import SPLIT_NAMES, BySite, Design
from experiments.method.maps.learned import search_rows
from experiments.method.maps.probes import probe_sites
from experiments.method.maps.shifts import Place
from experiments.method.maps.subspaces import fit_subspace
from experiments.method.maps.swaps import swap_sites
from experiments.method.maps.transfer import transfer_probes, transfer_swaps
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
REVISION = 1  # of the stage `examples`, on which all the others hang

Measuring = Callable[[str, str], Findings]
"""Of a position and a part."""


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

    def _read(self, model: Model, sites: Sequence[Site]) -> dict[str, BySite]:
        return read_positions(model, self._question.prompts, self._question.positions, sites)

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
        return self._read(self._source.trained(), self._question.sites_to_read)

    @cached_property
    def _untrained(self) -> dict[str, BySite]:
        return self._read(self._source.untrained(), self._sites)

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
            revision=REVISION,
        )

        def write() -> dict[str, str]:
            findings.write(self._run, self._labels)
            grouping = question.table.grouping
            return {"held_out": grouping.held_out, "not_held_out": grouping.not_held_out}

        self._run.ensure(stage, write)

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

    @property
    def _values(self) -> dict[str, Design]:
        """The design within each value of --across."""
        table = self._question.table
        assert table.across
        return {value: table.design.within(rows) for value, rows in table.across.values.items()}

    def _behaviour(
        self, name: str, table: str, designs: Mapping[str, Design], settings: dict[str, str]
    ) -> list[str]:
        """The keys of the designs whose task the model can do, and whose rows can be swapped."""
        choices, names = (
            self._question.choices,
            sorted(set(self._question.table.texts.table["label"])),
        )
        if choices is None:
            return []

        def compute() -> None:
            found = measure_behaviour(self._source.trained(), choices, designs, names)
            found = found.assign(within=found.index) if settings else found
            Findings({table: found}).write(self._run, settings | self._labels)

        outputs = [f"tables/{table}.csv"]
        stage = self._stage(name=name, settings=settings, needs=["examples"], outputs=outputs)
        self._run.ensure(stage, compute)
        found = self._run.table(table)
        able = found.get("within", pd.Series(list(designs)))[found["can_do_task"]]
        return [key for key in able if designs[key].can_swap]

    def _place(self, position: str) -> Place:
        return self._question.place(self._source.trained(), position, self._trained[position])

    def _swap(self, position: str, part: str) -> Findings:
        question, gradients = self._question, self._gradients[position]
        place, sites = self._place(position), question.sites[part]
        return swap_sites(place, sites, gradients, question.table.design, refine=question.refine)

    def _swap_across(self, able: Sequence[str], position: str, part: str) -> Findings:
        table, sites = self._question.table, self._question.sites[part]
        assert table.across
        return transfer_swaps(self._place(position), sites, table.design, table.across.values, able)

    def _probe_within(self, design: Design, position: str, part: str) -> Findings:
        trained, untrained = (self._at(x, position, part) for x in (self._trained, self._untrained))
        words = words_are_right(self._question.table.texts.table["text"], design)
        return probe_sites(trained, untrained, words, self._question.tokens_at(position), design)

    def _probe(self, position: str, part: str) -> Findings:
        design = self._question.table.design
        findings = self._probe_within(design, position, part)
        for site, x in self._at(self._trained, position, part).items():
            findings.arrays |= subspace_arrays(site, fit_subspace(x, design))
        return findings

    def _probe_across(self, position: str, part: str) -> Findings:
        table = self._question.table
        assert table.across
        trained, untrained = (self._at(x, position, part) for x in (self._trained, self._untrained))
        words = partial(words_are_right, table.texts.table["text"])
        cells = transfer_probes(trained, untrained, words, table.design, table.across.values)
        findings = Findings({"transfer": cells})
        for value, design in self._values.items():
            checks = self._probe_within(design, position, part).tables["site_checks"]
            findings.add(Findings({"site_checks": checks.assign(within=value)}))
        return findings

    def _ensure_each(
        self, kind: str, positions: Sequence[str], measure: Measuring, across: str | None = None
    ) -> None:
        """A stage for each position and part, which writes its share of the tables."""
        parts = [part for part in self._question.sites if not (across and part == "head")]
        for position, part in product(positions, parts):
            name = f"{kind}-{part}-{unique_slug(position)}"
            settings, tables = {"position": position, "part": part}, ["sites", "site_checks"]
            arrays = subspace_file(position, part) if kind == "probe" and not across else None
            if across:
                name = f"across-{kind}-{unique_slug(across)}-{part}-{unique_slug(position)}"
                settings = {"across": across, "at": position, "part": part}
                tables = ["transfer", "site_checks"]
            inputs = {
                "position": digest([at.tolist() for at in self._question.positions[position]])
            }
            if kind == "swap":  # a column that --at names can be the label's own wording
                inputs["rivals"] = digest([at.may_be_label for at in self._question.table.rivals])
            stage = self._stage(
                name=name,
                settings=settings,
                inputs=inputs,
                needs=["plan"],
                outputs=[f"tables/parts/{name}-{table}.csv" for table in tables]
                + ([arrays] if arrays else []),
            )
            labels = ({"across": across} if across else {}) | {"position": position, "part": part}
            self._run.ensure(stage, partial(self._write, name, arrays, measure, labels))

    def _write(
        self, name: str, arrays: str | None, measure: Measuring, labels: dict[str, str]
    ) -> dict[str, Any]:
        position = labels["position"]
        findings, tokens = measure(position, labels["part"]), self._question.positions[position]
        findings.tables = {f"parts/{name}-{at}": table for at, table in findings.tables.items()}
        findings.write(self._run, labels | self._labels, arrays=arrays)
        first = [self._question.prompts[0][at] for at in tokens[0]]
        return {
            "token": "" if position == MEAN else self._source.tokenizer.decode(first),
            "mean_index": -1 if position == MEAN else float(np.concatenate(tokens).mean()),
        }

    def run_all(self) -> None:
        """The swaps come before the probes, whose control takes the trained model's place."""
        question, across = self._question, self._question.table.across
        self._source.adopt_dtype(self._run, "examples")
        self._source.expect_control()
        self._ensure_examples()
        self._record_format()
        is_able = self._behaviour("behaviour", "behaviour", {"": question.table.design}, {})
        if question.choices and question.table.design.can_swap and not is_able:
            scope = "only values that it can do are swapped" if across else "nothing is swapped"
            note(f"{self._source.name} cannot do the task, so {scope}.")
        # All of them hang on this stage, so that one table never mixes different layers.
        settings = {"layers": question.layers, "refine": question.refine}
        plan = self._stage(name="plan", settings=settings, needs=["examples"], outputs=[])
        self._run.ensure(plan, lambda: None)
        edited = [position for position in question.positions if position != MEAN]
        if is_able:
            self._ensure_each("swap", edited, self._swap)
        if across:
            name, column = f"across-task-{unique_slug(across.column)}", across.column
            table = f"parts/{name}-behaviour"
            if able := self._behaviour(name, table, self._values, {"across": column}):
                self._ensure_each("swap", edited, partial(self._swap_across, able), column)
        self._ensure_each("probe", list(question.positions), self._probe)
        if across:
            self._ensure_each("probe", list(question.positions), self._probe_across, across.column)
        self._source.release()
