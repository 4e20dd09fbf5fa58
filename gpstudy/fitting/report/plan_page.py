"""The report page, terminal table and JSON of a plan."""

from gpstudy.fitting.planning.forecast import EDGES, TESTED_GROWTH
from gpstudy.fitting.planning.plan import Plan
from gpstudy.reporting import exhibits as ex
from gpstudy.reporting.document import Block, Figure, Report, Section, Text
from gpstudy.reporting.text import format_number

_STATUS_TEXT = {
    "passed": "The backtest passed: forecasts from halves of the pilot held its measured error.",
    "widened": "The backtest failed: forecasts from halves of the pilot missed its measured error, "
    "so the band has been widened.",
    "withheld": "The forecast is withheld: forecasts from halves of the pilot were below a "
    "tenth of its measured error. Collect a larger pilot, or try another kernel.",
    "no targets": "There are no targets to test the model on, so the forecast holds only if the "
    "kernel, ρ and σ are right. The band covers the extrapolation alone.",
}


def _format_headline(plan: Plan) -> str:
    """Return the plan's conclusion, starting with the forecast and its range."""
    goal = f"RMSE of {plan.target_rmse or 0:g}"
    if plan.reach == "impossible":
        return (
            f"An {goal} is impossible with these inputs: by {plan.noise_evidence}, the noise "
            f"alone is at least {format_number(plan.noise_band[0])}."
        )
    if plan.status == "withheld":
        return _STATUS_TEXT["withheld"]
    if plan.reach is None:
        return _format_last_forecast(plan)
    if plan.n_needed is None:
        return (
            f"{_format_last_forecast(plan)} The forecast stays above an {goal} at every size, so "
            f"whether more rows reach it is unknown. {_format_next_step(plan)}"
        )
    min_size, max_size = plan.n_needed_band
    text = f"An {goal} needs about {plan.n_needed:,} rows"
    if max_size is None:
        reach_text = (
            f"The present {plan.n:,} rows probably reach it, but are too few to confirm that."
            if plan.n_needed <= plan.n
            else "The range has no upper end, so whether more rows reach it is unknown."
        )
        return f"{text} (90% range: {min_size:,} or more). {reach_text} {_format_next_step(plan)}"
    return (
        f"{text}." if min_size == max_size else f"{text} (90% range: {min_size:,} to {max_size:,})."
    )


def _format_last_forecast(plan: Plan) -> str:
    last = plan.forecast.isel(n=-1)
    lower, rmse, upper = (format_number(float(last[key])) for key in EDGES)
    return f"With {int(last.n):,} rows, expect an RMSE of {rmse} (90% range: {lower} to {upper})."


def _format_next_step(plan: Plan) -> str:
    """Suggest the next pilot's size: the required size, within the range that the band covers."""
    max_size = TESTED_GROWTH * plan.n
    size = min(max(plan.n_needed or max_size, 2 * plan.n), max_size)
    return f"To narrow the range, plan again with {size:,} rows."


def _collect_notes(plan: Plan) -> list[str]:
    notes = [*plan.notes, f"The error is for {plan.scope}."]
    if plan.status != "withheld":
        notes += [_STATUS_TEXT[plan.status], _format_noise_note(plan)]
    largest_size = max(int(plan.forecast.n.max()), plan.n_needed_band[1] or plan.n_needed or 0)
    if largest_size > TESTED_GROWTH * plan.n and plan.status in ("passed", "widened"):
        notes.append(
            f"Forecasts beyond {TESTED_GROWTH} times the pilot are less sure than their band says."
        )
    if plan.scope.startswith("later rows"):
        notes.append("The band assumes a steady series, and has not been measured on later rows.")
    return notes + plan.approximations


def _format_noise_note(plan: Plan) -> str:
    low, high = map(format_number, plan.noise_band)
    if low == high:
        return f"The noise floor is {low}."
    upper_limit = f"With unlimited rows, the RMSE is at most {high}, and may be lower."
    present_rmse = float(plan.curve.rmse.sel(n=plan.n))
    if plan.noise_band[1] > present_rmse:
        upper_limit += (
            f" That limit exceeds the present {format_number(present_rmse)}, because "
            f"{plan.n:,} rows may underestimate the error."
        )
    if plan.noise_evidence:
        return f"{upper_limit} By {plan.noise_evidence}, it is at least {low}."
    return f"{upper_limit} Only replicates, error bars or a given σ would show a lower limit."


def convert_plan_to_json(plan: Plan) -> dict[str, object]:
    keys = ["reach", "n_needed", "n_needed_band", "supported_rmse", "noise_floor", "noise_band"]
    keys += ["noise_evidence", "scope", "status", "approximations"]
    forecast = plan.forecast.to_dataframe().reset_index().to_dict("records")
    return {"forecast": forecast} | {key: getattr(plan, key) for key in keys}


def build_plan_table(plan: Plan) -> ex.Table:
    frame = plan.forecast[["rmse", "lower", "upper"]].to_dataframe()
    return ex.Table(
        caption="The RMSE on new observations, noise included, with its 90% band. On 24 public "
        "tables, the band covered 84% of the outcomes at four times the pilot's size.",
        header=["Rows", "RMSE", "Lower", "Upper"],
        rows=[[int(n), *map(float, values)] for n, *values in frame.itertuples()],
    )


def build_plan_report(plan: Plan, target: str | None = None) -> Report:
    sections = []
    if plan.status != "withheld":
        sections.append(
            Section(
                "forecast",
                "The forecast",
                [_build_curve_figure(plan, target), build_plan_table(plan)],
            )
        )
    if plan.backtest is not None:
        backtest = plan.backtest
        start, end, measured = int(backtest.n_from), int(backtest.n_to), float(backtest.measured)
        rows: list[list[ex.Cell]] = [
            [split + 1, rmse, lower, upper, "yes" if lower <= measured <= upper else "no"]
            for split, rmse, lower, upper in backtest[["rmse", "lower", "upper"]]
            .to_dataframe()
            .itertuples()
        ]
        blocks: list[Block] = [
            Text(
                f"The whole method is run on {start:,} random rows, and forecasts the error with "
                f"{end:,}. Most of its bands should hold the cross-validated error measured there."
            ),
            ex.Table(
                caption=f"The measured error is {format_number(measured)}.",
                header=["Half", "Forecast", "Lower", "Upper", "Held"],
                rows=rows,
            ),
        ]
        sections.append(Section("backtest", "The backtest", blocks))
    verdict = "inconclusive" if plan.status == "withheld" else ""
    return Report(
        "How much data is needed?", _format_headline(plan), sections, verdict, _collect_notes(plan)
    )


def _build_curve_figure(plan: Plan, target: str | None) -> Figure:
    sizes = [*plan.forecast.n.values, plan.n, plan.n_needed_band[1] or plan.n_needed or plan.n]
    curve = plan.curve.sel(n=slice(min(sizes) / 2, 1.5 * max(sizes)))
    series = [
        ex.band(curve.n, curve.lower, curve.upper, "90% band"),
        ex.line(curve.n, curve.rmse, "Forecast"),
        ex.points(plan.forecast.n, plan.forecast.rmse),
        ex.vertical(plan.n, "Current rows"),
    ]
    if plan.noise_evidence:
        series.append(ex.horizontal(plan.noise_band[0], "Noise lower limit"))
    if plan.target_rmse:
        series.append(ex.horizontal(plan.target_rmse, "Target", 1))
    label = f"RMSE of {target}" if target else "RMSE"
    panel = ex.Panel(
        title="Learning curve", x_label="Rows n", y_label=label, series=series, log="xy"
    )
    return Figure.from_chart(
        ex.Chart(caption="The error to expect on new observations.", panels=[panel])
    )
