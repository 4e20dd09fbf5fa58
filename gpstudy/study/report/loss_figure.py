"""ArviZ's view of the stored losses of a claim, beside the formula for their mean."""

from functools import partial

import arviz_stats
import xarray as xr

from gpstudy.comparison.hypothesis_tests import MIN_REPLICATES
from gpstudy.reporting import arviz_figures
from gpstudy.reporting.document import Block, Figure, Image
from gpstudy.reporting.exhibits import Cell, Estimate, Table
from gpstudy.reporting.text import format_number
from gpstudy.simulation.draws.traces import split_replicates
from gpstudy.study.experiments.risk_exhibits import (
    IN_SAMPLE_ERROR,
    format_error_label,
    format_estimator_label,
    select_lam_star,
)

_CLAIM_NAME = "expected-risk"
_MAX_TASK_COUNT = 2


def build_loss_blocks(results: xr.DataTree, claim_name: str) -> list[Block]:
    """Return a figure and a table of the losses nearest λ*, or [] for a claim that shows none."""
    if claim_name != _CLAIM_NAME or claim_name not in results.children.get("claims", ()):
        return []
    images, rows = [], list[list[Cell]]()
    for node in list(results["claims"][claim_name].children.values())[:_MAX_TASK_COUNT]:
        if not {"loss", "exact"} <= node.data_vars.keys():
            continue
        data = select_lam_star(node.to_dataset(inherit=False))
        if data.sizes["replicate"] < MIN_REPLICATES or not data.loss.std() > 0:
            continue
        name = format_estimator_label(data.attrs["label"], data)
        label = f"{name}, λ = {format_number(float(data.lam))}"
        exact, data = float(data.exact), data.drop_vars("lam")
        losses, x_label = split_replicates(data[["loss"]]), format_error_label(IN_SAMPLE_ERROR)
        draw = partial(arviz_figures.plot_losses, label, x_label, losses, exact)
        images.append(Image(f"The distribution of the loss for {label}.", draw))
        # ArviZ treats draws with a tiny range as constant, so they are in units of their mean.
        unit = float(data.loss.mean())
        summary = arviz_stats.summary(losses / unit, ci_kind="eti", ci_prob=0.89, round_to="none")
        row = unit * summary.iloc[0]
        mean = Estimate(value=row["mean"], mcse=row["mcse_mean"])
        rows.append([label, exact, mean, row["sd"], row["eti89_lb"], row["eti89_ub"]])
    if not images:
        return []
    figure_caption = (
        "ArviZ's plot_dist of the loss of single replicates, at the ridge nearest λ*. The formula "
        "gives the mean of this distribution, and one data set's error can be far from it."
    )
    table_caption = (
        "ArviZ's summary of those losses. gs.to_arviz gives them for any task and ridge."
    )
    header = ["Problem", "Formula", "Mean ± MCSE", "SD", "5.5% quantile", "94.5% quantile"]
    return [Figure(figure_caption, images), Table(caption=table_caption, header=header, rows=rows)]
