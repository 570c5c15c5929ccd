"""The tables that follow from the finished stages of `ask`: whole tables, and the verdicts."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.ask.method.learned import overreaching
from experiments.ask.method.site_checks import site_name
from experiments.ask.method.transfer import judge_transfer
from experiments.ask.method.verdicts import Context, Joint, judge_places
from experiments.ask.report.sections import PRESENTATION
from experiments.ask.saved import has_direction
from experiments.ask.supplied.verdicts import judge_supplied
from experiments.method.findings import Findings
from experiments.method.verdicts import UNABLE, USED, untested
from experiments.run_folder.files import where
from experiments.run_folder.folder import RunFolder
from experiments.study import Study

_SITE_COLUMNS = ["position", "part", "layer", "head", "measure", "value", "low", "high", "logits"]


def _joined(run: RunFolder, stages: Sequence[str], table: str) -> pd.DataFrame:
    """The shares of a table that some stages wrote."""
    found = run.joined(stages, f"-{table}")
    return found.astype({"head": "Int64"}) if "head" in found else found


def _context(run: RunFolder, behaviour: pd.DataFrame | None, checks: pd.DataFrame) -> Context:
    verdict, is_headless = None, run.finished.get("behaviour", {}).get("outputs") == {}
    if behaviour is None:
        why = "the model has no head" if is_headless else "the table has no answers"
        verdict = untested("untested", why)
    elif not behaviour["can_do_task"].all():
        verdict = UNABLE
    elif "use" not in set(checks["role"]) and set(checks["position"]) != {"mean"}:
        verdict = untested("untested", "too few rows have a source")
    details = run.finished["examples"]["details"]
    return Context(verdict, **{name: details[name] for name in Context._fields if name in details})


def _with_overreach(verdicts: pd.DataFrame, sites: pd.DataFrame) -> pd.DataFrame:
    notes, flagged = [], overreaching(where(sites, estimated=False))
    for row in verdicts.itertuples():
        here, more = where(flagged, position=row.position, part=row.part), ""
        if row.verdict != USED and len(here):
            most = here.iloc[0]
            more = (
                f"a learned direction moves the answer by {most['value']:.2f} at "
                f"{site_name(most)}, where the whole vector gives {most['value_whole']:z.2f}: it "
                "can reach what the model would read, though the model writes nothing there, and "
                "so shows no use"
            )
        notes.append("; ".join(filter(None, [row.note, more])))
    return verdicts.assign(note=notes)


def _by_value(run: RunFolder, column: str, stages: Sequence[str]) -> Findings:
    """The verdicts within each value of one column, and the transfer between its values."""
    checks, behaviour = (_joined(run, stages, name) for name in ("site_checks", "behaviour"))
    contexts = {}
    for value, rows in checks.groupby("within"):
        own = where(behaviour, within=value) if len(behaviour) else None
        contexts[value] = _context(run, own, rows)
    verdicts = judge_places(checks, ["within", "position", "part"], contexts.__getitem__)
    verdicts.insert(0, "across", column)
    tables = {"value_verdicts": verdicts, "value_checks": checks, "value_behaviour": behaviour}
    return Findings(tables | {"transfer": judge_transfer(_joined(run, stages, "transfer"))})


def _finished_places(run: RunFolder, key: str) -> list[str]:
    """The stages of each position and part whose probes are finished. `key` is their setting that
    names the position."""
    stages = {name: stage for name, stage in run.finished.items() if key in stage["settings"]}
    kinds = ("probe-", "across-probe-")
    probed = [stage["settings"] for name, stage in stages.items() if name.startswith(kinds)]
    names = [name for name, stage in stages.items() if stage["settings"] in probed]
    return sorted(
        names, key=lambda name: (stages[name]["details"]["mean_index"], not name.startswith(kinds))
    )


def _joints(run: RunFolder, checks: pd.DataFrame, kind: str = "together") -> dict[str, Joint]:
    """By stage. They count once the `checks` have all their positions."""
    joints, known = {}, set(zip(checks["position"], checks["part"], strict=True))
    for name, stage in run.finished.items():
        if name.startswith(f"{kind}-") and stage["outputs"]:
            positions, part = stage["settings"]["positions"], stage["settings"]["part"]
            if all((position, part) in known for position in positions):
                joints[name] = Joint(positions, part, _joined(run, [name], "together_checks"))
    return joints


def _of_direction(
    run: RunFolder, stages: Sequence[str], own: pd.DataFrame, context: Context
) -> dict[str, pd.DataFrame]:
    """The verdicts are then about the supplied direction."""
    checks, about = (_joined(run, stages, name) for name in ("supplied_checks", "supplied"))
    joints = _joints(run, checks, "supplied_together")
    verdicts = judge_supplied(checks, about, own, context, [*joints.values()])
    verdicts.insert(0, "variable", own["variable"].iloc[0])
    return {
        "verdicts": verdicts,
        "own_verdicts": own,
        "supplied": about.assign(direction=run.finished["plan"]["settings"]["direction"]),
        "supplied_checks": checks,
        "supplied_together": _joined(run, list(joints), "together"),
        "supplied_together_checks": _joined(run, list(joints), "together_checks"),
    }


def derive_tables(run: RunFolder) -> Findings:
    """Join the finished positions and parts, in the order of the text, and judge each."""
    stages, names = run.finished, _finished_places(run, "position")
    checks = _joined(run, names, "site_checks")
    sites = _joined(run, names, "sites").reindex(columns=[*_SITE_COLUMNS, "estimated"])
    sites["estimated"] = sites["estimated"].eq(True)
    was_scored = stages.get("behaviour", {}).get("outputs")
    context = _context(run, run.table("behaviour") if was_scored else None, checks)
    joints = _joints(run, checks)
    verdicts = judge_places(checks, ["position", "part"], lambda _: context, [*joints.values()])
    verdicts = _with_overreach(verdicts, sites)
    positions = pd.DataFrame(
        {"position": stages[name]["settings"]["position"], **stages[name]["details"]}
        for name in names
    )
    settings = stages["examples"]["settings"]
    verdicts.insert(0, "variable", settings["variable"])
    tables = {"sites": sites, "site_checks": checks, "verdicts": verdicts}
    tables |= {name: _joined(run, list(joints), name) for name in ("together", "together_checks")}
    tables |= {name: _joined(run, names, name) for name in ("shape", "ranks", "dose_curve")}
    if has_direction(run):
        tables |= _of_direction(run, names, verdicts, context)
    findings = Findings(tables | {"positions": positions.drop_duplicates("position")})
    crossed = _finished_places(run, "at")
    for column in dict.fromkeys(stages[name]["settings"]["across"] for name in crossed):
        scored = [name for name in stages if stages[name]["settings"] == {"across": column}]
        own = [name for name in crossed if stages[name]["settings"]["across"] == column]
        findings.add(_by_value(run, column, [*scored, *own]))
    return findings


def ensure_report(run: RunFolder) -> Path:
    settings = run.finished["examples"]["settings"]
    study = Study(run, {key: settings[key] for key in ("model", "variable")})
    return study.ensure_report(PRESENTATION, partial(derive_tables, run))
