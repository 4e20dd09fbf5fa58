"""The opening section of a report: claims that did not pass, and findings of those that did."""

from collections.abc import Mapping

import pandas as pd
import xarray as xr

from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.document import Block, Figure, Section, Text
from gpstudy.reporting.redaction import redact_paths
from gpstudy.study.experiments.claim import (
    RATE_TOPIC,
    Claim,
    Finding,
    FindingBuilder,
    FindingClause,
    Topic,
)
from gpstudy.study.report.rate_exhibits import build_rate_finding
from gpstudy.study.report.summary import sort_failures_first, summarize_claims
from gpstudy.study.report.sweep_labels import select_leading_claims
from gpstudy.study.report.sweep_table import read_sweeps

_MAX_FINDING_COUNT = 3


def build_findings_section(
    results: xr.DataTree,
    checks: pd.DataFrame,
    titles: Mapping[str, str],
    definitions: Mapping[str, Claim],
) -> Section:
    """Return the opening section, which can have no blocks.

    `titles` has all claims by name, and `definitions` has the built-in ones.
    """
    claims = summarize_claims(checks)
    blocks: list[Block] = [
        _describe_unpassed_claim(titles[row.claim], row.checks, checks[checks.claim == row.claim])
        for row in claims[claims.verdict != "pass"].itertuples()
    ]
    passed_names = set(claims.claim[claims.verdict == "pass"])
    passed = {name: claim for name, claim in definitions.items() if name in passed_names}
    by_topic = _append_clauses(_build_findings(results, passed), passed, checks)
    leading_topics = _find_leading_topics(results, passed)
    topics = sorted(by_topic, key=lambda topic: (topic not in leading_topics, topic))
    if findings := [by_topic[topic] for topic in topics[:_MAX_FINDING_COUNT]]:
        caption = " ".join(finding.caption for finding in findings)
        chart = ex.Chart(caption=caption, panels=[finding.panel for finding in findings])
        blocks += [Text(finding.text, f"{finding.heading}.") for finding in findings]
        blocks.append(Figure.from_chart(chart, columns=3))
    return Section("findings", "Findings", blocks)


def _find_leading_topics(results: xr.DataTree, passed: Mapping[str, Claim]) -> set[Topic]:
    """Return the topics of the claims that lead a sweep over n."""
    sweeps = read_sweeps(results).values()
    names = {name for claims in sweeps for name in select_leading_claims(claims, passed)}
    return {finding.topic for name in names if (finding := passed[name].finding)}


def _describe_unpassed_claim(title: str, verdict_counts: str, checks: pd.DataFrame) -> Text:
    worst = next(sort_failures_first(checks).itertuples())
    outcome = "failed" if worst.verdict == "fail" else "is inconclusive"
    note = redact_paths(worst.note)
    text = f"Checks: {verdict_counts}. The first is “{worst.name}” ({worst.location}). {note}"
    return Text(text, f"The claim “{title}” {outcome}.", worst.verdict)


def _build_findings(results: xr.DataTree, passed: Mapping[str, Claim]) -> dict[Topic, Finding]:
    """Return the first finding on each topic. The rate of a sweep over n precedes any claim's."""
    rate_finding = build_rate_finding(results)
    findings = {RATE_TOPIC: rate_finding} if rate_finding else {}
    for name, claim in passed.items():
        builder = claim.finding
        if not isinstance(builder, FindingBuilder) or builder.topic in findings:
            continue
        if tasks := _read_task_data(results, name, builder.variables):
            findings[builder.topic] = builder.build(tasks)
    return findings


def _read_task_data(results: xr.DataTree, claim: str, variables: set[str]) -> list[xr.Dataset]:
    """Return the data of each task of `claim`, or [] if any task lacks one of `variables`.

    An earlier release may not have stored a variable, and a user may have deleted one.
    """
    if claim not in results.children.get("claims", ()):
        return []
    tasks = [node.to_dataset(inherit=False) for node in results["claims"][claim].children.values()]
    return tasks if all(variables <= data.variables.keys() for data in tasks) else []


def _append_clauses(
    findings: Mapping[Topic, Finding], passed: Mapping[str, Claim], checks: pd.DataFrame
) -> dict[Topic, Finding]:
    """Return `findings`, with the clauses of the claims that passed on their problems."""
    extended = dict(findings)
    for name, claim in passed.items():
        clause = claim.finding
        if not isinstance(clause, FindingClause) or clause.topic not in extended:
            continue
        finding = extended[clause.topic]
        if finding.problem in set(checks.problem[checks.claim == name]):
            extended[clause.topic] = finding._replace(heading=finding.heading + clause.text)
    return extended
