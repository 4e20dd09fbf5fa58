"""`gs.report`, which builds the report for the result of any job."""

import xarray as xr

from gpstudy.core.errors import InputError
from gpstudy.fitting.estimator import KernelRidge
from gpstudy.fitting.planning.plan import Plan
from gpstudy.fitting.report.fit_page import build_fit_report
from gpstudy.fitting.report.fit_summary import FitSummary
from gpstudy.fitting.report.plan_page import build_plan_report
from gpstudy.reporting.document import Report
from gpstudy.study.report.page import build_study_report
from gpstudy.study.storage.schema import validate_results
from gpstudy.verification.report import build_hsgp_report, build_verification_report
from gpstudy.verification.result import Verification


def report(result: object) -> Report:
    """Build the report of a study, a verification, a fitted KernelRidge, a plan or an HSGP study.

    A notebook displays it inline. It has `save(directory)`, `html()` and `figures()`.

    Parameters
    ----------
    result
        What `run`, `load`, `verify`, `plan`, `hsgp_study` or `KernelRidge.fit` returned.

    Examples
    --------
    >>> import gpstudy as gs
    >>> gs.report(gs.run({"claims": "views", "problems": [{"n": 10}]})).verdict
    'pass'
    """
    if isinstance(result, xr.DataTree) and "checks" in result.children:
        validate_results(result, "result")
        return build_study_report(result)
    if isinstance(result, Verification):
        return build_verification_report(result)
    if isinstance(result, KernelRidge) and hasattr(result, "lam_"):
        return build_fit_report(FitSummary(result))
    if isinstance(result, Plan):
        return build_plan_report(result)
    if isinstance(result, xr.Dataset) and "least_m" in result:
        return build_hsgp_report(result)
    raise InputError(
        "result must come from run, load, verify, plan, hsgp_study or KernelRidge.fit, "
        f"got {type(result).__name__}"
    )
