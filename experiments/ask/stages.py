"""The stages that fill the run folder of `ask`. Each position and part has its own, so that a
later command can add more."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.ask.method.behaviour import measure_behaviour
from experiments.ask.method.choices import Choices
from experiments.ask.method.probes import probe_sites
from experiments.ask.method.shifts import Shifts
from experiments.ask.method.swaps import gradient_rows, shifts_at, swap_sites
from experiments.ask.method.targets import Place
from experiments.ask.method.together import Known, edit_in_groups, edit_together
from experiments.ask.method.transfer import transfer_probes, transfer_swaps
from experiments.ask.new_words import word_checks
from experiments.ask.progress import position_costs, show_first_map
from experiments.ask.question import Question
from experiments.ask.reading import read_positions, require_like_tokens
from experiments.ask.saved import subspace_arrays, subspace_file
from experiments.ask.supplied.directions import Direction
from experiments.ask.supplied.study import SuppliedStudy
from experiments.console import note, whole_study
from experiments.language_models.answers import spelled
from experiments.language_models.joining import ensure_joining
from experiments.language_models.source import Source
from experiments.method.examples import SPLIT_NAMES
from experiments.method.findings import Findings
from experiments.method.fit import fit_subspace
from experiments.method.model import BySite, Model
from experiments.method.pairs import PairedExamples
from experiments.method.together import JOINER
from experiments.run_folder.files import digest
from experiments.run_folder.folder import RunFolder, Stage, unique_slug
from experiments.study import Study
from experiments.tables.audit import word_scores
from experiments.tables.layouts.words import WORD
from experiments.tables.positions import MEAN, POOLED
from stats.edits import Site
from stats.inputs import Ragged

Measuring = Callable[[str, str], Findings]
"""Of a position and a part."""

_TABLES = {
    "probe": ["sites", "site_checks", "shape"],
    "swap": ["sites", "site_checks", "ranks", "dose_curve"],
    "supplied": ["sites", "supplied_checks", "supplied"],
}


class _Lot(NamedTuple):
    """Stages of one kind: one for each position and part."""

    kind: str
    positions: Sequence[str]
    measure: Measuring
    across: str | None = None

    def places(self, question: Question) -> list[tuple[str, str]]:
        parts = [part for part in question.sites if not (self.across and part == "head")]
        return list(product(self.positions, parts))

    def cost(self, of_position: float) -> float:
        """For the bar. Probes take about as long as edits at a text's last two tokens."""
        return 2 if self.kind == "probe" else of_position


def token_digest(prompts: Ragged, choices: Choices | None) -> str:
    return digest(prompts, choices and (choices.answers, choices.foils))


def position_digest(tokens: Sequence[np.ndarray]) -> str:
    return digest([at.tolist() for at in tokens])


def _stage_name(kind: str, position: str, part: str) -> str:
    return f"{kind}-{part}-{unique_slug(position)}"


class AskStages:
    def __init__(
        self, run: RunFolder, question: Question, source: Source, direction: Direction | None = None
    ) -> None:
        self._run, self._question, self._source, self._direction = run, question, source, direction
        self._study = Study(run, {"model": source.name, "variable": question.table.texts.variable})
        self._sites = [site for of_part in question.sites.values() for site in of_part]
        self._edited = [position for position in question.positions if position != MEAN]
        self._shifts: dict[tuple[str, str], Shifts] = {}
        self._stage = partial(Stage, seed=question.table.design.seed, device=str(source.device))

    def _read(self, model: Model, sites: Sequence[Site]) -> dict[str, BySite]:
        return read_positions(model, self._question.prompts, self._question.positions, sites)

    @cached_property
    def _gradients(self) -> dict[str, BySite]:
        """For the learned subspaces and the estimates, at each position that is one token."""
        question, model = self._question, self._source.trained()
        assert question.choices
        edited = {name: at for name, at in question.positions.items() if name not in POOLED}
        rows = gradient_rows(question.table.design)
        found = question.choices.gradients_at(model, rows, self._sites, list(edited.values()))
        return dict(zip(edited, found, strict=True))

    @cached_property
    def _trained(self) -> dict[str, BySite]:
        question = self._question
        if question.choices:
            self._source.expect_reruns(question.prompts)
        read = self._read(self._source.trained(), question.sites_to_read)
        require_like_tokens(read, question.positions, question.table.texts.table.index)
        return read

    @cached_property
    def _untrained(self) -> dict[str, BySite]:
        return self._read(self._source.untrained(), self._sites)

    def _at(self, activations: Mapping[str, BySite], position: str, part: str) -> BySite:
        return {site: activations[position][site] for site in self._question.sites[part]}

    def _ensure_examples(self) -> None:
        question = self._question
        table, design, choices = question.table.texts.table, question.table.design, question.choices
        row_numbers = pd.array([*table.index, None])  # NO_SOURCE picks the last
        examples = table.assign(
            row=table.index,
            label_code=design.labels,
            split=np.take(SPLIT_NAMES, design.splits),
            unit_of_resampling=design.groups,
            source_row=row_numbers[design.sources],
            same_label_row=row_numbers[design.same_label_sources],
            tokens=[len(ids) for ids in question.prompts],
            chance=design.chance,
        )
        kind = {}
        if design.ordered:
            kind = {"kind": asdict(question.table.texts.kind)}
            examples = examples.assign(kind=design.ordered.KIND, value=design.numbers)
        if choices:
            spell = cache(self._source.tokenizer.decode)
            examples["answer_tokens"] = [spelled(answer, spell) for answer in choices.answers]
            answers = [question.table.texts.members(cell)[0] for cell in table["answer"]]
            leads = [prompt.lead for prompt in question.written]
            examples["join"] = list(map(question.joining.name, leads, answers))
            examples["joined_by"] = list(map(question.joining.decided_by, leads, answers))
            first = examples.iloc[0]
            note(f"The answer of row {first['row']} is tokenised as {first['answer_tokens']}")
        if choices and choices.masks is not None:
            examples["mask_index"] = choices.masks
        tables = {"examples": examples, "audit": question.table.audit}
        stage = self._stage(
            name="examples",
            title="examples and their splits",
            settings={**self._study.labels, "dtype": self._source.dtype, **kind},
            inputs={
                "model": self._source.version,
                "table": digest(examples.to_dict("list")),
                "tokens": token_digest(question.prompts, choices),
            },
            tables=list(tables),
        )
        where = self._source.whereabouts | {"model_type": self._source.model_type}
        self._study.ensure(stage, lambda: Findings(tables, details=question.table.leaks | where))

    def _record_format(self) -> None:
        """What `steer` and `compare` need to load the model and write the texts once more."""
        settings = asdict(self._question.form) | {
            "headers": dict(self._question.table.texts.headers),
            "depth": self._source.depth,
            "join": self._question.joining.join,
            "overruled": sorted(self._question.joining.overruled),
            "loaded": self._source.is_loaded,
        }
        title = "format of the prompts"
        self._study.ensure(
            self._stage(name="format", title=title, settings=settings, needs=["examples"])
        )

    @property
    def _values(self) -> dict[str, PairedExamples]:
        """The design within each value of --across."""
        table = self._question.table
        assert table.across
        return {value: table.design.within(rows) for value, rows in table.across.values.items()}

    def _behaviour(
        self, designs: Mapping[str, PairedExamples], across: str | None = None
    ) -> list[str]:
        """The keys of the designs whose task the model can do, and whose rows can be swapped."""
        if (choices := self._question.choices) is None:
            return []
        name, table, title, settings = "behaviour", "behaviour", "test of the model's answers", {}
        if across:
            name, settings = f"across-task-{unique_slug(across)}", {"across": across}
            table, title = f"parts/{name}-behaviour", f"{title} for each {across}"

        def measure() -> Findings:
            if not self._source.has_head:
                return Findings()
            names = self._question.table.texts.labels.names
            self._trained  # noqa: B018 (once the texts are read, only their ends run again)
            found = measure_behaviour(self._source.trained(), choices, designs, names)
            return Findings({table: found.assign(within=found.index) if across else found})

        stage = self._stage(
            name=name, title=title, settings=settings, needs=["examples"], tables=[table]
        )
        if not self._study.ensure(stage, measure, **settings)["outputs"]:
            return []
        found = self._run.table(table)
        able = found.get("within", pd.Series(list(designs)))[found["can_do_task"]]
        return [key for key in able if designs[key].can_swap]

    def _place(self, position: str) -> Place:
        return self._question.place(self._source.trained(), position, self._trained[position])

    def _swap(self, position: str, part: str) -> Findings:
        """The shifts of all the positions that are still to do come first, and make a first map."""
        sites, design = self._question.sites[part], self._question.table.design
        if (position, part) not in self._shifts:
            done = self._run.finished
            waiting = [at for at in self._edited if _stage_name("swap", at, part) not in done]
            found = {at: shifts_at(self._place(at), sites, design) for at in waiting}
            self._shifts |= {(at, part): shifts for at, shifts in found.items()}
            if part != "head":
                show_first_map(part, found)
        gradients = None if position in POOLED else self._gradients[position]
        # A supplied direction is drawn beside the label's own effects, on the same rows.
        may_estimate = not (self._question.is_exhaustive or self._direction)
        shifts = self._shifts.pop((position, part))
        return swap_sites(shifts, sites, gradients, may_estimate=may_estimate)

    def _swap_across(self, able: Sequence[str], position: str, part: str) -> Findings:
        table, sites = self._question.table, self._question.sites[part]
        assert table.across
        return transfer_swaps(self._place(position), sites, table.design, table.across.values, able)

    def _probe_within(self, design: PairedExamples, position: str, part: str) -> Findings:
        trained, untrained = (self._at(x, position, part) for x in (self._trained, self._untrained))
        words = word_scores(self._question.table.texts.wording, design)
        found = probe_sites(trained, untrained, words, self._question.tokens_at(position), design)
        if (texts := self._question.table.texts).is_by_word:
            checks = word_checks(found.tables["site_checks"], trained, texts.table[WORD], design)
            found.add(Findings({"site_checks": checks}))
        return found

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
        words = partial(word_scores, table.texts.wording)
        cells = transfer_probes(trained, untrained, words, table.design, table.across.values)
        findings = Findings({"transfer": cells})
        for value, design in self._values.items():
            checks = self._probe_within(design, position, part).tables["site_checks"]
            findings.add(Findings({"site_checks": checks.assign(within=value)}))
        return findings

    def _ensure_one(self, lot: _Lot, position: str, part: str) -> None:
        """The stage writes its share of the tables."""
        kind, _, measure, across = lot
        what = "tests of the direction" if kind == "supplied" else f"{kind}s"
        name, title = _stage_name(kind, position, part), f"{what} at {position} ({part})"
        settings = labels = {"position": position, "part": part}
        if across:
            name = f"across-{kind}-{unique_slug(across)}-{part}-{unique_slug(position)}"
            settings = {"across": across, "at": position, "part": part}
            title, labels = f"{title} across {across}", {"across": across} | labels
        inputs = {"position": position_digest(self._question.positions[position])}
        if kind != "probe":  # a column that --at names can be the label's own wording
            inputs["rivals"] = digest([at.may_be_label for at in self._question.table.rivals])
        tables = ["transfer", "site_checks"] if across else _TABLES[kind]
        arrays = subspace_file(position, part, supplied=kind == "supplied")
        stage = self._stage(
            name=name,
            title=title,
            settings=settings,
            inputs=inputs,
            needs=["plan"],
            tables=[f"parts/{name}-{table}" for table in tables],
            arrays=None if across or kind == "swap" else arrays,
        )
        self._study.ensure(stage, partial(self._share, name, measure, position, part), **labels)

    def _share(self, name: str, measure: Measuring, position: str, part: str) -> Findings:
        findings, tokens = measure(position, part), self._question.positions[position]
        findings.tables = {f"parts/{name}-{at}": table for at, table in findings.tables.items()}
        first = [self._question.prompts[0][at] for at in tokens[0]]
        findings.details = {
            "token": "" if position in POOLED else self._source.tokenizer.decode(first),
            "mean_index": -1 if position in POOLED else float(np.concatenate(tokens).mean()),
        }
        return findings

    def _together(self, positions: Sequence[str], part: str, known: Known) -> Findings:
        question, places = self._question, {name: self._place(name) for name in positions}
        sites, design = question.sites[part], question.table.design
        return edit_together(places, sites, question.erased_layers, design, known)

    def _ensure_together(
        self, kind: str, part: str, positions: Sequence[str], known: Known
    ) -> pd.DataFrame:
        """The checks of the joint edits at these positions. `kind` is that of the single sites."""
        question, joint, is_own = self._question, JOINER.join(positions), kind == "swap"
        name = _stage_name("together" if is_own else "supplied_together", joint, part)

        def measure() -> Findings:
            if is_own:
                tables = self._together(positions, part, known).tables
            else:
                tables = self._supplied.together(positions).tables
            return Findings({f"parts/{name}-{at}": table for at, table in tables.items()})

        stage = self._stage(
            name=name,
            title=f"joint edits{'' if is_own else ' of the direction'} at {joint} ({part})",
            settings={"positions": list(positions), "part": part, "erased": question.erased_layers},
            needs=[_stage_name(kind, position, part) for position in positions],
            tables=[f"parts/{name}-together", f"parts/{name}-together_checks"],
        )
        self._study.ensure(stage, measure, position=joint, part=part)
        return self._run.joined([name], "-together_checks")

    def _ensure_joint_edits(self, kind: str, edited: Sequence[str]) -> None:
        checks = "-site_checks" if kind == "swap" else "-supplied_checks"
        for part in self._question.sites:
            alone = {at: self._run.joined([_stage_name(kind, at, part)], checks) for at in edited}
            run = partial(self._ensure_together, kind, part)
            edit_in_groups(self._question.positions, part, alone, run)

    @cached_property
    def _supplied(self) -> SuppliedStudy:
        assert self._direction
        return SuppliedStudy(self._direction, self._question, self._source, self._trained)

    def _ensure_plan(self) -> None:
        """All that is measured hangs on this stage, so that one table never mixes different layers
        or directions."""
        settings = {"layers": self._question.layers, "exhaustive": self._question.is_exhaustive}
        title, inputs = "choice of layers", {}
        if direction := self._direction:
            title, inputs = "choice of layers and direction", {"direction": direction.digest}
            settings |= {"direction": direction.name, "part": direction.part}
        stage = self._stage(
            name="plan", title=title, settings=settings, inputs=inputs, needs=["examples"]
        )
        self._study.ensure(stage)

    def run_all(self) -> None:
        """The swaps come before the probes, whose control takes the trained model's place."""
        source, question, across = self._source, self._question, self._question.table.across
        source.adopt_dtype(self._run, "examples")
        source.expect_control()
        if self._run.finished.get("plan", {}).get("settings", {}).get("exhaustive"):
            question = self._question = replace(question, is_exhaustive=True)  # its results stay
        joining = ensure_joining(self._run, source, question.joining, question.answered(source))
        if joining != question.joining:
            question = self._question = question.joined(joining, source)
        self._ensure_examples()
        self._record_format()
        is_able = self._behaviour({"": question.table.design})
        if question.choices and question.table.design.can_swap and not is_able:
            scope = "only values that it can do are swapped" if across else "nothing is swapped"
            note(f"{self._source.name} cannot do the task, so {scope}.")
        self._ensure_plan()
        self._measure_places(is_able=bool(is_able))
        source.release()

    def _measure_places(self, *, is_able: bool) -> None:
        question, across = self._question, self._question.table.across
        every, swapped = list(question.positions), self._edited if is_able else []
        lots = [_Lot("swap", swapped, self._swap)]
        if self._direction:
            lots.append(
                _Lot("supplied", every, lambda at, _: self._supplied.alone(at, swap=at in swapped))
            )
        if across and (able := self._behaviour(self._values, across.column)):
            lots.append(_Lot("swap", self._edited, partial(self._swap_across, able), across.column))
        lots.append(_Lot("probe", every, self._probe))
        if across:
            lots.append(_Lot("probe", every, self._probe_across, across.column))
        costs = position_costs(question)
        total = sum(lot.cost(costs[at]) for lot in lots for at, _ in lot.places(question))
        joined = [lot for lot in lots if lot.kind != "probe" and not lot.across]
        of_joints = len(question.sites) * sum(costs[at] for at in swapped) / 2
        with whole_study(total + len(joined) * of_joints) as advance:
            for lot in lots:
                for position, part in lot.places(question):
                    self._ensure_one(lot, position, part)
                    advance(lot.cost(costs[position]))
                if lot in joined:
                    self._ensure_joint_edits(lot.kind, swapped)
                    advance(of_joints)
