"""For the test suites of gpstudy's users."""

from typing import Any

from gpstudy.verification.options import ProblemSpecification
from gpstudy.verification.result import Verification
from gpstudy.verification.verify import verify


def assert_equivalent(
    subject: Any, problem: ProblemSpecification | None = None, *arguments: Any, **options: Any
) -> Verification:
    """Raise AssertionError with the diagnosis unless `gs.verify` passes. Inconclusive raises too.

    Parameters
    ----------
    subject, problem, *arguments, **options
        As in `gs.verify`.

    Examples
    --------
    >>> import gpstudy as gs
    >>> from sklearn.gaussian_process.kernels import RBF
    >>> problem = gs.Problem([0, 0.5, 1], RBF(0.5), rho=1, sigma=0.5, y=[1, 2, 0])
    >>> gs.testing.assert_equivalent("latent", problem).verdict
    'pass'
    """
    __tracebackhide__ = True
    result = verify(subject, problem, *arguments, **options)
    if result.verdict != "pass":
        raise AssertionError(repr(result))
    return result
