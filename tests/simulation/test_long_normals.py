"""Stacked draws of long normal vectors."""

import numpy as np
from scipy import stats

from gpstudy.simulation.graph.batches import Batch
from gpstudy.simulation.graph.innovations import LongNormal


def test_long_normals_are_stacked_with_independent_rows():
    z = LongNormal.dist(2, 3, shape=200)
    batch = Batch([z, LongNormal.dist(z, 0.5, shape=200)])
    assert batch.is_stacked
    first, second = batch(50, rng=np.random.default_rng(0))
    noise = np.concatenate([(first - 2) / 3, (second - first) / 0.5])
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-4
    assert np.abs(np.triu(np.corrcoef(noise), 1)).max() < 6 / np.sqrt(200)
