"""The stages that fill the run folder of a program. Each position and part has its own, so that a
later command can add more."""

from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from experiments.ask.program.derived import JOINED
from experiments.ask.program.examples import example_tables
from experiments.ask.program.running import shown
from experiments.ask.program.study import ProgramStudy
from experiments.ask.progress import position_costs
from experiments.ask.saved import subspace_file
from experiments.ask.stages import position_digest
from experiments.console import note, whole_study
from experiments.language_models.joining import ensure_joining
from experiments.language_models.source import Source
from experiments.method.findings import Findings
from experiments.run_folder.files import digest
from experiments.run_folder.folder import RunFolder, Stage, unique_slug
from experiments.study import Study


def _share(stage: str, findings: Findings) -> Findings:
    """A stage writes only its share of the tables that are joined."""
    tables = findings.tables.items()
    own = {f"parts/{stage}-{name}" if name in JOINED else name: table for name, table in tables}
    return replace(findings, tables=own)


class ProgramStages:
    def __init__(self, run: RunFolder, study: ProgramStudy, source: Source) -> None:
        self._run, self._study, self._source = run, study, source
        self._ensure = Study(run, {"model": source.name}).ensure
        seed = study.question.table.design.seed
        self._stage = partial(Stage, seed=seed, device=str(source.device))

    def _ensure_examples(self) -> None:
        """A program counts by what it does. Its text has a stage apart, so that a new comment in
        it costs no work."""
        study, source = self._study, self._source
        tables = example_tables(study.hypothesis)
        programs, traces = tables.pop("programs"), study.hypothesis.programs.values()
        listing = self._stage(
            name="programs",
            title="listing of the programs",
            inputs={"text": digest(programs.to_dict("list"), source.name)},
            tables=["programs"],
        )
        self._ensure(listing, partial(Findings, {"programs": programs}))
        examples = self._stage(
            name="examples",
            title="examples and their pairs",
            settings={"model": source.name, "dtype": source.dtype, "variables": study.details},
            inputs={
                "model": source.version,
                "table": digest([table.to_dict("list") for table in tables.values()]),
                "programs": digest([(at.labels, list(map(shown, at.answers))) for at in traces]),
                "tokens": digest(study.question.prompts, study.options.identity),
            },
            tables=list(tables),
        )
        self._ensure(examples, partial(Findings, tables))

    def _ensure_behaviour(self) -> None:
        stage = self._stage(
            name="behaviour",
            title="test of the model's answers",
            needs=["examples"],
            tables=["behaviour", "model_answers", "parts/behaviour-rivals"],
        )
        self._ensure(stage, lambda: _share(stage.name, self._study.behaviour()))
        if not self._run.table("behaviour")["can_do_task"].any():
            note(f"{self._source.name} cannot do the task, so nothing is swapped.")

    def _ensure_steps(self, position: str, part: str) -> None:
        name, labels = f"steps-{part}-{unique_slug(position)}", {"position": position, "part": part}
        tokens = self._study.question.positions[position]

        def measure() -> Findings:
            findings = self._study.measure(self._run.table("behaviour"), position, part)
            findings.details = {"mean_index": float(np.concatenate(tokens).mean())}
            return _share(name, findings)

        stage = self._stage(
            name=name,
            title=f"swaps and probes at {position} ({part})",
            settings=labels,
            inputs={"position": position_digest(tokens)},
            needs=["plan"],
            tables=[f"parts/{name}-{table}" for table in JOINED],
            arrays=subspace_file(position, part),
        )
        self._ensure(stage, measure, **labels)

    def run_all(self) -> None:
        source, question = self._source, self._study.question
        source.adopt_dtype(self._run, "examples")
        source.expect_control()
        joining = ensure_joining(self._run, source, question.joining, self._study.answered())
        if joining != question.joining:
            self._study = ProgramStudy(
                self._study.hypothesis, replace(question, joining=joining), source
            )
        self._ensure_examples()
        self._ensure_behaviour()
        # All of them hang on this stage, so that one table never mixes different layers.
        settings = {"layers": question.layers, "refine": not question.is_smoke}
        self._ensure(
            self._stage(
                name="plan", title="choice of layers", settings=settings, needs=["behaviour"]
            )
        )
        costs = position_costs(question)
        with whole_study(len(question.sites) * sum(costs.values())) as advance:
            for position, part in product(question.positions, question.sites):
                self._ensure_steps(position, part)
                advance(costs[position])
        source.release()
