"""A task: one claim on one setting, with its seed, and its execution in any process."""

import functools
import json
import threading
from dataclasses import asdict, dataclass
from importlib import metadata, resources
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from gpstudy.comparison.checks import evaluate_checks
from gpstudy.core.errors import InputError, format_user_error, print_traceback_if_enabled
from gpstudy.core.hashing import compute_sha256
from gpstudy.core.threads import limit_blas_threads
from gpstudy.maths.spectrum import SpectrumCache
from gpstudy.reporting.redaction import redact_paths
from gpstudy.simulation.loading import ModelFile
from gpstudy.study.execution.user_claims import load_claim
from gpstudy.study.experiments.claim import Claim, find_claim
from gpstudy.study.settings.case import Case
from gpstudy.study.settings.sweeps import SweepPoint
from gpstudy.study.settings.user_code import UserCode
from gpstudy.study.settings.values import Effort

_LIBRARIES = (
    "gpstudy",
    "numpy",
    "scipy",
    "scikit-learn",
    "pymc",
    "pytensor",
    "numba",
    "nutpie",
    "arviz",
    "xarray",
)
# BLAS's thread count and PyTensor's configuration are process-wide, so tasks run one at a time.
_TASK_LOCK = threading.Lock()


@dataclass(frozen=True)
class Task:
    """One claim on one setting. It is self-contained, so it can be pickled to a worker."""

    claim: str
    point: SweepPoint
    model: ModelFile | None
    effort: Effort
    study_seed: int
    is_slow: bool = False
    claim_code: UserCode | None = None

    def load_definition(self) -> Claim:
        if self.claim_code is None:
            return find_claim(self.claim)
        return load_claim(self.claim_code, self.point.swept)

    @property
    def code(self) -> list[UserCode]:
        """The user's kernels, truth and claim."""
        return [*self.point.code.values(), *filter(None, [self.claim_code])]

    @property
    def files(self) -> list[ModelFile]:
        """Every source file that the task runs."""
        return [file for file in [self.model, *(code.file for code in self.code)] if file]

    @property
    def runs_users_code(self) -> bool:
        return bool(self.code) or not (self.model is None or self.model.is_built_in)

    @property
    def identity(self) -> str:
        """A hash that does not depend on the study's other tasks."""
        model = self.model and self.model.name
        setting = json.dumps(self.point.setting.non_default_values, sort_keys=True)
        return compute_digest(self.claim, self.point.problem, setting, model)

    @property
    def seed(self) -> int:
        return _derive_seed(self.study_seed, self.identity)

    @property
    def label(self) -> str:
        return self.point.label + (f", {self.model.name}" if self.model else "")

    def build_case(self, spectra: SpectrumCache | None = None) -> Case:
        """Return the argument of the claim's `run`, with `spectra` as its cache."""
        point = self.point
        return Case(
            setting=point.setting,
            # A problem's settings share their inputs, which reduces the variance of comparisons.
            seed=_derive_seed(self.study_seed, point.problem, point.setting.inputs),
            rng=np.random.default_rng(self.seed),
            effort=self.effort,
            rows=point.rows,
            model=self.model and self.model.copy_unloaded(),
            spectra=spectra,
            test_rows=point.test_rows,
            code=point.code,
        )


class TaskFailure(NamedTuple):
    """The error of a task, as text, since a user's exception may not unpickle.

    `internal` marks a bug in gpstudy, as opposed to an error of a model, a machine or a worker.
    """

    message: str
    internal: bool = False

    @classmethod
    def from_error(cls, error: BaseException, task: Task) -> "TaskFailure":
        """Return the failure for `error`. Paths are redacted, since the message is stored."""
        directories = [file.directory for file in task.files]
        prefix = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return cls(redact_paths(f"{prefix}{error}", directories), format_user_error(error) is None)


def run_task(
    task: Task, level: float, expected_versions: dict[str, str], spectra: SpectrumCache
) -> xr.DataTree | TaskFailure:
    """Run `task`, and test its checks at the significance `level`.

    The returned tree has the groups `numbers` and, if the task sampled, `trace`. Its attribute
    `decisions` holds the verdicts as JSON.
    """
    for name, expected in expected_versions.items():
        if (actual := get_versions()[name]) != expected:
            return TaskFailure(f"The worker has {name} {actual}, and the study {expected}")
    try:
        with _TASK_LOCK, limit_blas_threads():
            outcome = task.load_definition().run(task.build_case(spectra))
            decisions = evaluate_checks(outcome.checks, level)
    except Exception as error:  # An error in one task must not abort the others.
        print_traceback_if_enabled(error)
        return TaskFailure.from_error(error, task)
    setting = task.point.setting
    attributes = setting.to_dict() | {
        "problem": task.point.problem,
        "label": task.point.label,
        "model": task.model.name if task.model else "",
        "lam_star": (setting.sigma / setting.rho) ** 2,
        "seed": task.seed,
    }
    decisions_json = json.dumps([asdict(decision) for decision in decisions])
    tree = xr.DataTree(xr.Dataset(attrs={"decisions": decisions_json}))
    tree["numbers"] = outcome.data.assign_attrs(attributes)
    if outcome.trace is not None:
        tree["trace"] = outcome.trace
    return tree


@functools.cache
def get_versions() -> dict[str, str]:
    """Return the library versions, and a hash of gpstudy's source that detects local edits."""
    roots = [Path(str(resources.files(package))) for package in ("gpstudy", "gpstudy_models")]
    files = [file for root in roots for file in sorted(root.rglob("*.py"))]
    source = [file.read_text("utf-8") for file in files]
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    return versions | {"gpstudy source": compute_digest(source)[:12]}


def compute_digest(*parts: Any) -> str:
    return compute_sha256(repr(parts).encode())


def _derive_seed(*parts: Any) -> int:
    return int(compute_digest(*parts)[:15], 16)
