"""Planning: from a study to its tasks. Invalid input is rejected before the first task runs."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpstudy.comparison.checks import FALSE_ALARM_RATE
from gpstudy.core.errors import InputError
from gpstudy.core.hashing import hash_array
from gpstudy.core.limits import require_array_size, require_dense_size
from gpstudy.maths.kernels.registry import list_state_space_kernels
from gpstudy.maths.solvers.selection import select_exact_path
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.execution.key_usage import KeyUsage
from gpstudy.study.execution.task import Task, compute_digest, get_versions
from gpstudy.study.execution.user_claims import get_claim_name, load_claim
from gpstudy.study.execution.validation import (
    get_requested_claims,
    require_row_limit,
    resolve_claim_names,
)
from gpstudy.study.experiments.claim import Claim, find_claim
from gpstudy.study.settings.case import Case
from gpstudy.study.settings.config import ProblemSweep, Study
from gpstudy.study.settings.sweeps import expand_sweep, get_problem_name
from gpstudy.study.settings.user_code import UserCode, is_user_code
from gpstudy.study.settings.values import Effort

MAX_TASKS = 20_000


@dataclass(frozen=True)
class TaskPlan:
    """A study's tasks. `fingerprint` changes with any input that could change their results."""

    study: Study
    tasks: list[Task]
    fingerprint: str
    skip_notes: tuple[str, ...] = ()

    @property
    def level(self) -> float:
        """The significance level of each task: a Bonferroni share of the false-alarm rate."""
        return FALSE_ALARM_RATE / len(self.tasks)

    @property
    def notes(self) -> list[str]:
        """Sentences on the tables that were read, the fitted values and the skipped claims."""
        notes = (note for task in self.tasks for note in task.point.notes)
        return [*dict.fromkeys(notes), *self.skip_notes]


class _NamedClaim(NamedTuple):
    """A loaded claim. `code` defines it if it is the user's, and is otherwise None."""

    name: str
    claim: Claim
    code: UserCode | None


def plan_tasks(study: Study) -> TaskPlan:
    """Return the tasks of `study`, or raise InputError if any of its input is invalid."""
    study = resolve_claim_names(study)
    _require_task_limit(study)
    models = [ModelFile.find(model) for model in study.models]
    _require_distinct_names("models", [model.name for model in models])
    claims = _load_claims(study)
    require_row_limit(study, [key for key, named in claims.items() if not named.claim.linear_time])
    names = [get_problem_name(sweep, number) for number, sweep in enumerate(study.problems, 1)]
    _require_distinct_names("problems", names)

    selector, usage, tasks = _ClaimSelector(study, claims), KeyUsage(study), list[Task]()
    for sweep, name in zip(study.problems, names, strict=True):
        tasks += _plan_problem(study, sweep, name, models, selector, usage)
    selector.require_selected(study.claims or [])
    usage.require_all_used()
    for model in {task.model for task in tasks if task.model}:
        _ = model.copy_unloaded().module  # Importing raises the errors of an invalid model file.

    positions = {named.name: named.claim.position for named in claims.values()}
    tasks.sort(key=lambda task: (positions[task.claim], task.claim))
    fingerprint = compute_digest(study.seed, list(map(_list_dependencies, tasks)), get_versions())
    return TaskPlan(study, tasks, fingerprint, tuple(selector.format_skip_notes()))


def _load_claims(study: Study) -> dict[Any, _NamedClaim]:
    """Return each claim that `study` requests, keyed by its name, file or object."""
    sources = [source for sweep in study.problems for source in get_requested_claims(study, sweep)]
    claims = {}
    for source in dict.fromkeys([*sources, *(study.claims or [])]):
        code = UserCode.from_source(source, "CLAIM") if is_user_code(source) else None
        claim = load_claim(code) if code else find_claim(source)
        claims[source] = _NamedClaim(get_claim_name(source), claim, code)
    _require_distinct_names("claims", [named.name for named in claims.values()])
    return claims


def _plan_problem(
    study: Study,
    sweep: ProblemSweep,
    name: str,
    models: list[ModelFile],
    selector: "_ClaimSelector",
    usage: KeyUsage,
) -> list[Task]:
    """Return the tasks of the problem `name`, and record the keys that they read in `usage`."""
    requested_claims = get_requested_claims(study, sweep)
    if not requested_claims:
        return []
    effort = Effort(*(getattr(study, field) for field in Effort._fields))
    # A task's own ModelFile is pickled, so only these copies may cache a loaded module.
    loaded_models = {model: model.copy_unloaded() for model in models}
    tasks: list[Task] = []
    for point in expand_sweep(sweep, name):
        template = Task("", point, None, effort, study.seed)
        case = template.build_case()
        try:
            if selected := selector.select_claims(case, sweep, name):
                _require_feasible(case, [named.claim for named in selected])
        except InputError as error:
            raise InputError(f"{point.label}: {error}") from None
        usage.record_point(point)
        for claim_name, claim, code in selected:
            task = replace(template, claim=claim_name, is_slow=claim.is_slow, claim_code=code)
            for model in claim.select_models(models) if claim.per_model else [None]:
                tasks.append(replace(task, model=model))
                model_case = replace(case, model=loaded_models[model]) if model else case
                usage.record_task(point, claim_name, claim, model_case)
    if sweep.claims:
        selector.require_selected(requested_claims, name)
    return tasks


class _ClaimSelector:
    """Selects the claims that apply to each case, and records why the others were skipped."""

    def __init__(self, study: Study, claims: dict[Any, _NamedClaim]) -> None:
        self._study, self._claims = study, claims
        # By claim name, the problems on which the claim was selected.
        self._selected = defaultdict[str, set[str]](set)
        # By problem and unmet need, the names of the skipped claims.
        self._skipped = defaultdict[tuple[str, str], dict[str, None]](dict)

    def select_claims(self, case: Case, sweep: ProblemSweep, problem: str) -> list[_NamedClaim]:
        is_explicit = bool(sweep.claims or self._study.claims)
        selected = []
        for source in get_requested_claims(self._study, sweep):
            named = self._claims[source]
            claim = named.claim
            if not is_explicit and not (claim.runs_by_default(case) and claim.needs.holds(case)):
                continue
            needs = [*claim.list_premises(), claim.needs]
            unmet_needs = (need for need in needs if not need.holds(case))
            if need := next(unmet_needs, None):
                self._skipped[problem, need.description][named.name] = None
            else:
                selected.append(named)
                self._selected[named.name].add(problem)
        return selected

    def require_selected(self, sources: list[Any], problem: str | None = None) -> None:
        """Reject a claim in `sources` that never runs on `problem`, or on any problem for None."""
        for name in (self._claims[source].name for source in sources):
            if any(problem in (None, selected_on) for selected_on in self._selected[name]):
                continue
            reasons = [
                reason
                for (skipped_on, reason), names in self._skipped.items()
                if name in names and problem in (None, skipped_on)
            ]
            if not reasons:
                raise InputError(f"no problem checks {name!r}: add it to a problem's own claims")
            if problem is None:
                raise InputError(f"no problem checks {name!r}, which needs {reasons[0]}")
            raise InputError(f"{problem}: the claim {name!r} needs {reasons[0]}")

    def format_skip_notes(self) -> list[str]:
        notes = []
        for (problem, reason), names in self._skipped.items():
            is_partial = any(problem in self._selected[name] for name in names)
            scope = f"some settings of {problem}" if is_partial else problem
            verb = "they need" if len(names) > 1 else "it needs"
            notes.append(f"Not checked on {scope}: {', '.join(names)}, as {verb} {reason}.")
        return notes


def _require_distinct_names(kind: str, names: list[str]) -> None:
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two {kind} are named {duplicates[0]!r}")


def _require_task_limit(study: Study) -> None:
    setting_counts = [math.prod(map(len, sweep.axes.values())) for sweep in study.problems]
    claim_counts = [len(get_requested_claims(study, sweep)) for sweep in study.problems]
    if math.sumprod(setting_counts, claim_counts) > MAX_TASKS:
        raise InputError(
            f"the study sweeps {sum(setting_counts):,} settings, "
            f"past the limit of {MAX_TASKS:,} tasks"
        )


def _require_feasible(case: Case, claims: list[Claim]) -> None:
    """Reject a `case` that exceeds a size limit, is ill-conditioned, or has failing user code."""
    n, effort = case.setting.n, case.effort
    row_count, name = n + len(case.X_test), "n with the test inputs"
    is_linear_time = all(claim.linear_time for claim in claims)
    if is_linear_time and case.setting.kernel in list_state_space_kernels():
        select_exact_path(case.problem.gram_matrix).require_size(row_count, name)
    else:
        require_dense_size(row_count, name)
    if any(claim.per_model for claim in claims):
        require_array_size(2 * effort.chains * effort.draws * n, "draws")
    require_array_size(effort.replicates * len(case.lam), "replicates")
    if case.setting.has_truth:
        case.build_data_source(case.X_test)


def _list_dependencies(task: Task) -> tuple[Any, ...]:
    """Return all that the result of `task` depends on, besides the study seed and the versions."""
    arrays = [*(task.point.rows or ()), task.point.test_rows]
    data = [hash_array(array) for array in arrays if array is not None]
    code = [_hash_source(file) for file in task.files]
    return task.identity, task.label, task.point.notes, task.effort, code, data


@functools.lru_cache(maxsize=32)
def _hash_source(file: ModelFile) -> str:
    return compute_digest(file.source, file.local_modules)
