"""Rejection of a study that sets a key which none of its tasks reads."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from gpstudy.core.errors import InputError
from gpstudy.maths.kernels.registry import get_kernel_parameters
from gpstudy.study.execution.validation import get_requested_claims
from gpstudy.study.experiments.claim import TEST_INPUT_KEYS, Claim
from gpstudy.study.experiments.designs import MATRIX_POOL_SIZE
from gpstudy.study.settings.case import POINTWISE_INPUT_COUNT, RISK_INPUT_COUNT, Case
from gpstudy.study.settings.config import ProblemSweep, Study, read_study
from gpstudy.study.settings.setting import Setting
from gpstudy.study.settings.sweeps import SweepPoint, get_problem_name
from gpstudy.study.settings.user_code import PythonObject, get_label
from gpstudy.study.settings.values import Effort

# These define `Case.problem`, together with the parameters that its kernel takes.
_PROBLEM_KEYS = ("kernel", "inputs", "dimensions", "n", "rho", "sigma")
# A sweep over n also gets a learning curve, in `/rates`, which reads these.
_RATE_KEYS = ("designs", "lam", "truth", *TEST_INPUT_KEYS)


@dataclass
class _ProblemUsage:
    """A problem's settings, the claims that run on them, and the keys that those read."""

    settings: list[Setting] = field(default_factory=list)
    claim_names: dict[str, None] = field(default_factory=dict)
    read_keys: set[str] = field(default_factory=set)


class KeyUsage:
    """Records the keys that a study's tasks read, and rejects any other with a non-default value.

    The values in the default study's problem of the same name count as defaults, so that a file
    from `gpstudy init` runs with any choice of `claims`.
    """

    def __init__(self, study: Study) -> None:
        self._study = study
        self._problems = defaultdict[str, _ProblemUsage](_ProblemUsage)

    def record_point(self, point: SweepPoint) -> None:
        self._problems[point.problem].settings.append(point.setting)

    def record_task(self, point: SweepPoint, claim_name: str, claim: Claim, case: Case) -> None:
        usage = self._problems[point.problem]
        usage.claim_names[claim_name] = None
        usage.read_keys |= get_read_keys(claim, case)
        if "n" in point.swept:
            usage.read_keys |= _expand_keys({*_get_problem_keys(case), *_RATE_KEYS}, case)

    def require_all_used(self) -> None:
        default_study = read_study(None)
        default_problems = {sweep.name: sweep for sweep in default_study.problems}
        for number, sweep in enumerate(self._study.problems, 1):
            name, default_sweep = get_problem_name(sweep, number), default_problems.get(sweep.name)
            if sweep != default_sweep:
                self._require_claims_used(name, sweep, default_sweep)
                _require_problem_keys_used(name, sweep, default_sweep, self._problems[name])
        read_keys = {key for usage in self._problems.values() for key in usage.read_keys}
        for key in ("models", *Effort._fields):
            value = getattr(self._study, key)
            if key not in read_keys and value != getattr(default_study, key):
                names = {
                    name: None
                    for problem in self._problems.values()
                    for name in problem.claim_names
                }
                labels = list(map(get_label, value)) if key == "models" else value
                raise InputError(f"{key} = {labels} has no effect: {_format_no_reader(names)}")

    def _require_claims_used(
        self, name: str, sweep: ProblemSweep, default_sweep: ProblemSweep | None
    ) -> None:
        """Reject a claim of `sweep` that the study's `claims` omit."""
        accepted = get_requested_claims(self._study, sweep)
        if accepted and default_sweep:
            accepted = [*accepted, *(default_sweep.claims or [])]
        if omitted := [claim for claim in sweep.claims or [] if claim not in accepted]:
            raise InputError(
                f"{name}: claims lists {get_label(omitted[0])!r}, which the study's claims omit. "
                "Add it there, or remove it from the problem"
            )


def get_read_keys(claim: Claim, case: Case) -> set[str]:
    """Return the study keys that can change the outcome of `claim` on `case`."""
    declared = claim.reads(case) if callable(claim.reads) else claim.reads
    if declared is None:
        declared = [*Effort._fields, *case.setting.to_dict(), "truth", "y"]
    keys = {*_get_problem_keys(case), *declared, *(["models"] if claim.per_model else [])}
    if claim.supports_estimators:
        keys.add("estimator")
    return _expand_keys(keys - set(claim.ignores), case)


def _get_problem_keys(case: Case) -> set[str]:
    return {*_PROBLEM_KEYS, *case.setting.kernel_values}


def _expand_keys(keys: set[str], case: Case) -> set[str]:
    """Replace `truth` by the keys that define it, and drop the keys that another one overrides."""
    setting, keys = case.setting, set(keys)
    if "truth" in keys:
        parameters, given = setting.truth_kernel_values, setting.to_dict()
        keys |= {f"truth_{key}" for key in ("kernel", "rho", "sigma", "f", *parameters)}
        if setting.truth_f is None:
            keys |= {key for key in parameters if f"truth_{key}" not in given}
    if case.test_rows is not None:
        keys.discard("test_input_count")
    if setting.has_truth:
        keys.discard("y")
    return keys


def _require_problem_keys_used(
    name: str, sweep: ProblemSweep, default_sweep: ProblemSweep | None, usage: _ProblemUsage
) -> None:
    default_values = _get_given_values(default_sweep) if default_sweep else {}
    for key, values in _get_given_values(sweep).items():
        if key in usage.read_keys or values == default_values.get(key):
            continue
        defaults = [value for setting in usage.settings for value in _get_defaults(key, setting)]
        if all(value in defaults for value in values):
            continue
        reason = _find_kernel_reason(key, usage.settings)
        if reason is None and not usage.claim_names:
            continue  # No claim applies to the problem, which the run reports in a note.
        labels = [
            get_label(value) if isinstance(value, str | PythonObject) else value for value in values
        ]
        value_text = labels if len(labels) > 1 else labels[0]
        raise InputError(
            f"{name}: {key.replace('truth_', 'truth.')} = {value_text} has "
            f"no effect: {reason or _format_no_reader(usage.claim_names)}"
        )


def _get_given_values(sweep: ProblemSweep) -> dict[str, list[Any]]:
    """Return the values of each key that only some claims or kernels read."""
    values = sweep.axes | ({"lam": sweep.lam} if sweep.lam else {})
    # Otherwise `y` selects the input columns, or the scales are fitted to it.
    if sweep.y and sweep.x and sweep.rho and sweep.sigma and sweep.lengthscale:
        values["y"] = [sweep.y]
    return values


def _get_defaults(key: str, setting: Setting) -> list[Any]:
    """Return the values of `key` that are equivalent to leaving it out."""
    if key.startswith("truth_"):
        return [setting.to_dict().get(key.removeprefix("truth_"))]
    dependent_defaults: dict[str, list[Any]] = {
        "test_inputs": [setting.inputs],
        "test_input_count": [POINTWISE_INPUT_COUNT, RISK_INPUT_COUNT],
        "pool": [MATRIX_POOL_SIZE],
    }
    defaults = {name: parameter.default for name, parameter in get_kernel_parameters().items()}
    return dependent_defaults.get(key) or [(defaults | Setting().to_dict()).get(key)]


def _find_kernel_reason(key: str, settings: list[Setting]) -> str | None:
    """Return why `key` has no effect, if it is a parameter that no kernel of `settings` takes."""
    parameter, is_truth_key = key.removeprefix("truth_"), key.startswith("truth_")
    accepted = (
        setting.truth_kernel_values if is_truth_key else setting.kernel_values
        for setting in settings
    )
    if parameter not in get_kernel_parameters() or any(parameter in values for values in accepted):
        return None
    kernels = {
        (setting.truth_kernel if is_truth_key else None) or setting.kernel for setting in settings
    }
    return f"it sets {parameter}, which {' or '.join(sorted(kernels))} does not take"


def _format_no_reader(claim_names: dict[str, None]) -> str:
    return f"none of the claims that run ({', '.join(claim_names)}) reads it. Remove the key"
