"""The report of a study, built from its stored results alone."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr

from gpstudy.comparison.checks import combine_verdicts, get_verdict_rank
from gpstudy.maths.kernels.registry import KERNELS
from gpstudy.reporting import arviz_figures
from gpstudy.reporting.document import (
    Block,
    Code,
    CollapsedTable,
    Figure,
    Formula,
    Image,
    Report,
    Section,
    Text,
)
from gpstudy.reporting.exhibits import Cell, Chapter, Chart, Estimate, Exhibit, RankPlot, Table
from gpstudy.reporting.outputs import compute_run_id
from gpstudy.reporting.redaction import redact_paths
from gpstudy.reporting.text import format_count, format_number, format_to_precision
from gpstudy.study.claims import list_claim_names
from gpstudy.study.experiments.claim import Claim, find_claim
from gpstudy.study.experiments.risk_exhibits import has_table_inputs
from gpstudy.study.report.findings import build_findings_section
from gpstudy.study.report.loss_figure import build_loss_blocks
from gpstudy.study.report.sampling_page import build_sampling_section
from gpstudy.study.report.summary import (
    format_headline,
    format_verdict_counts,
    read_checks,
    read_settings,
    sort_failures_first,
)
from gpstudy.study.report.sweep_page import build_sweep_sections
from gpstudy.study.report.sweep_table import sweep_table
from gpstudy.study.settings.setting import Setting

_MAX_CHECK_ROW_COUNT = 60
_MAX_CALLOUT_COUNT = 8
# The parts of a report, besides those that `Claim.part` names.
_UNPASSED_PART = "Failed or inconclusive"
_SWEEPS_PART = "Sweeps"
_SETTING_PART = "The setting"
_USER_CLAIMS_PART = "Your own claims"
_APPENDIX_PART = "Appendix"
_NOTATION = (
    "The claims follow a lecture on how kernel ridge regression (KRR) generalises, with sharper "
    "forms where they exist. f ~ N(0, ρ²K) is observed at n inputs, with noise of standard "
    "deviation σ. K has the eigenvalues μⱼ. KRR is K(K + λI)⁻¹y, with λ* = σ²/ρ² and λₙ = λ/n. "
    "With features Φ, S = ΦᵀΦ/n, and S* is its population mean. N = Σ μⱼ/(μⱼ + λ) is the "
    "effective dimension, and N* is that of S* at λₙ. Unless labelled otherwise, an error is "
    "a mean squared error against f, which is simulated unless a problem gives it as a function. "
    "The in-sample error against f is measured at the training inputs, and is not the residual "
    "against y. The test error is measured at new inputs. MCSE is the Monte Carlo standard error."
)


def build_study_report(results: xr.DataTree) -> Report:
    checks, settings = read_checks(results), read_settings(results)
    chapters = [
        Chapter.model_validate_json(text) for text in results["chapters"].to_dataset().json.values
    ]
    titles = {chapter.name: chapter.title for chapter in chapters}
    definitions = _find_definitions(titles)
    checks = _rename_in_sample_error(checks, list(definitions))
    checks["on_table"] = [has_table_inputs(settings[problem]) for problem in checks.problem]
    sections = [
        _build_section(
            results, chapter, checks[checks.claim == chapter.name], definitions.get(chapter.name)
        )
        for chapter in chapters
    ]
    if "traces" in results.children:
        sections.append(build_sampling_section(results))
    sections.append(Section("notation", "Notation", [Text(_NOTATION)]))
    sections.append(_build_methods_section(results, definitions.values()))
    sweeps = build_sweep_sections(results, titles, definitions)
    # Sweeps precede the claims if at least half of the problems are swept.
    sweeps_first = 2 * len(sweeps) >= len(json.loads(results.attrs["study"]).get("problems", []))
    body = _arrange_sections(sections, sweeps, sweeps_first, definitions)
    findings = build_findings_section(results, checks, titles, definitions)
    return Report(
        title="Does the theory of kernel ridge regression hold?",
        headline=format_headline(checks),
        verdict=combine_verdicts(checks.verdict),
        notes=results.attrs["notes"].splitlines(),
        sections=[findings, *body] if findings.blocks else body,
        run=compute_run_id(results.attrs),
        numbers=partial(sweep_table, results),
    )


def _find_definitions(names: Collection[str]) -> dict[str, Claim]:
    """Return the built-in claims among `names`, in order of `Claim.position`."""
    definitions = {name: find_claim(name) for name in list_claim_names() if name in names}
    return dict(sorted(definitions.items(), key=lambda item: item[1].position))


def _arrange_sections(
    sections: list[Section],
    sweeps: list[Section],
    sweeps_first: bool,
    definitions: Mapping[str, Claim],
) -> list[Section]:
    """Return all sections with their parts set, in reading order. Failures come first."""
    parts = [_SETTING_PART, *(claim.part for claim in definitions.values()), _USER_CLAIMS_PART]
    parts = [_SWEEPS_PART, *parts] if sweeps_first else [*parts, _SWEEPS_PART]
    order = [_UNPASSED_PART, *parts, _APPENDIX_PART]
    worst_first = sorted(sections, key=lambda section: get_verdict_rank(section.verdict or "pass"))
    assigned = [replace(section, part=_get_part(section, definitions)) for section in worst_first]
    assigned += [replace(section, part=_SWEEPS_PART) for section in sweeps]
    return sorted(assigned, key=lambda section: order.index(section.part))


def _get_part(section: Section, definitions: Mapping[str, Claim]) -> str:
    if not section.verdict:
        return _SETTING_PART if section.name == "notation" else _APPENDIX_PART
    if section.verdict != "pass":
        return _UNPASSED_PART
    return definitions[section.name].part if section.name in definitions else _USER_CLAIMS_PART


def _rename_in_sample_error(checks: pd.DataFrame, built_in_names: list[str]) -> pd.DataFrame:
    """Replace "training error" in the stored names of built-in checks, for display."""
    texts = checks.loc[checks.claim.isin(built_in_names), ["name", "control"]]
    renamed = checks.copy()
    renamed.update(texts.replace("training error", "in-sample error against f", regex=True))
    return renamed


def _build_section(
    results: xr.DataTree, chapter: Chapter, checks: pd.DataFrame, definition: Claim | None
) -> Section:
    statement = Text(chapter.statement, "" if checks.empty else "Claim.")
    blocks: list[Block] = [statement, *map(Formula, chapter.formulas)]
    if chapter.why:
        blocks.append(Text(chapter.why, "Why it matters."))
    if definition and not definition.uses_targets:
        blocks += _describe_table_problems(checks.problem[checks.on_table].unique().tolist())
    worst_first = sort_failures_first(checks)
    unpassed, passed = worst_first[worst_first.verdict != "pass"], checks[checks.verdict == "pass"]
    for row in unpassed.head(_MAX_CALLOUT_COUNT).itertuples():
        lead = f"{row.verdict.capitalize()}: {row.name} ({row.location})."
        blocks.append(Text(redact_paths(row.note), lead, row.verdict))
    if not unpassed.empty:
        blocks.append(_build_check_table(unpassed))
    blocks += [_convert_exhibit(exhibit) for exhibit in chapter.exhibits]
    blocks += build_loss_blocks(results, chapter.name)
    if checks.empty:
        return Section(chapter.name, chapter.title, blocks)
    if not passed.empty:
        blocks.append(
            CollapsedTable(
                f"{format_count(len(passed), 'check')} passed", _build_check_table(passed)
            )
        )
    return Section(
        chapter.name,
        chapter.title,
        blocks,
        combine_verdicts(checks.verdict),
        format_verdict_counts(checks),
    )


def _describe_table_problems(problems: list[str]) -> list[Block]:
    if not problems:
        return []
    others = f" and {format_count(len(problems) - 1, 'other problem')}" if len(problems) > 1 else ""
    text = (
        f"For “{problems[0]}”{others}, the table supplies the inputs, not f. No number in this "
        "section is an error in predicting its targets; the claim held-out-curve measures that."
    )
    return [Text(text, "Real inputs, simulated data.")]


def _convert_exhibit(exhibit: Exhibit) -> Block:
    if isinstance(exhibit, RankPlot):
        images = [
            Image(f"Rank plot. {title}.", partial(arviz_figures.plot_calibration, title, ranks))
            for title, ranks in exhibit.ranks.items()
        ]
        return Figure(exhibit.caption, images)
    return Figure.from_chart(exhibit) if isinstance(exhibit, Chart) else exhibit


def _build_check_table(checks: pd.DataFrame) -> Table:
    def build_row(row: Any) -> list[Cell]:
        outcome = "rejected" if row.control_rejected else "not rejected"
        return [
            row.verdict,
            row.name + (f" (at {row.where})".replace(" = ", "\u00a0=\u00a0") if row.where else ""),
            row.location,
            Estimate(value=row.estimate, mcse=row.mcse),
            f"{row.relation} {format_to_precision(row.exact, row.mcse)}".strip(),
            format_number(row.detectable, 2),
            f"{row.control}: {outcome}" if row.control else "–",
        ]

    caption = (
        "Each check at its largest discrepancy. MCSE is the Monte Carlo standard error, "
        "and a control is a wrong variant that the check has to reject."
    )
    if len(checks) > _MAX_CHECK_ROW_COUNT:
        caption += f" These are {_MAX_CHECK_ROW_COUNT} of {len(checks)}; results.nc holds all."
    return Table(
        caption=caption,
        header=[
            "Verdict",
            "Check",
            "Problem",
            "Estimate ± MCSE",
            "Theory",
            "Detectable",
            "Control",
        ],
        rows=[build_row(row) for row in checks.head(_MAX_CHECK_ROW_COUNT).itertuples()],
    )


def _build_methods_section(results: xr.DataTree, claims: Iterable[Claim]) -> Section:
    study, versions = (json.loads(results.attrs[key]) for key in ("study", "versions"))
    data_generation = (
        "Inputs come from each problem's distribution or table. Where a built-in claim simulates f "
        f"and y, it draws them through a PyMC model, with {study['replicates']:,} replicates for "
        f"a mean loss and up to {study['designs']:,} designs for a mean over training inputs. "
        f"Every task is seeded from the seed {study['seed']} and its own identity."
    )
    methods = (
        "A simulated mean loss is tested against its exact distribution, and computed numbers "
        "against a stated tolerance."
    )
    methods = " ".join(
        [methods, *filter(None, (claim.describe_methods(study) for claim in claims))]
    )
    paragraphs = {
        "Aims.": "To test each claim on the problems below, and to show that each test can fail.",
        "Data generation.": data_generation,
        "Estimands.": "The quantities in each claim's formulas.",
        "Methods.": methods,
        "Performance measures.": "Each check gives its estimate, its Monte Carlo standard error "
        "(MCSE), the value or bound from the theory, and the smallest discrepancy that it could "
        "detect. It also tests a control, a wrong variant, and is inconclusive unless it "
        "rejects that. The checks share one budget: a correct study fails with probability at most "
        f"{results.attrs['false_alarm_rate']:g}.",
    }
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    return Section(
        "methods",
        "Methods",
        [
            *(Text(text, lead) for lead, text in paragraphs.items()),
            Text("The run, and the settings of its problems:", "To reproduce."),
            Code(redact_paths(results.attrs["command"])),
            _build_settings_table(results),
            Text(f"{software}.", "Software."),
        ],
    )


def _describe_kernel(setting: dict[str, Any]) -> str:
    """Return the kernel's name and parameter values, followed by any keys of the truth."""
    values = setting | dict(setting.get("kernel_parameters") or ())
    definition, text = KERNELS.get(setting["kernel"]), setting["kernel"]
    for key, parameter in definition.parameters.items() if definition else ():
        if key == "features":
            terms = Setting(inputs=values["inputs"], n=values["n"], features=values[key]).term_count
            text += f", rank {terms:,}" if terms else ""
        elif (value := values.get(key, parameter.default)) is not None:
            text += f", {parameter.symbol} = {value}"
    truth = {
        key.removeprefix("truth_"): value
        for key, value in setting.items()
        if key.startswith("truth_") and value is not None
    }
    truth |= dict(truth.pop("kernel_parameters", ()))
    truth_text = ", ".join(f"{key} = {value}" for key, value in truth.items())
    return f"{text} (truth: {truth_text})" if truth else str(text)


def _build_settings_table(results: xr.DataTree) -> Table:
    rows: list[list[Cell]] = []
    for problem, setting in read_settings(results).items():
        scales = [f"{setting[key]:g}" for key in ("rho", "sigma")]
        inputs = setting["inputs"]
        if setting.get("dimensions", 1) > 1:
            inputs += f", d = {setting['dimensions']}"
        if setting.get("test_inputs"):
            inputs += f", tested on {setting['test_inputs']}"
        rows.append([problem, _describe_kernel(setting), inputs, setting["n"], *scales])
    caption = "The problems."
    if any(str(row[2]).startswith("diabetes") for row in rows):
        caption += " The diabetes data are from Efron, Hastie, Johnstone and Tibshirani (2004)."
    return Table(caption=caption, header=["Problem", "Kernel", "Inputs", "n", "ρ", "σ"], rows=rows)
