"""The features of an observation that the regression adjustment uses."""

from collections.abc import Sequence

import numpy as np

from torch_ami.selection.config import EstimationConfig


def extract_features(rows: np.ndarray, categories: Sequence[int], config: EstimationConfig) -> np.ndarray:
    """(N, D) -> (N, F) float64: the columns, with discrete ones one-hot. Of too many, an evenly spaced subset.

    Args:
        categories: (D,) as in `Spec`.
    """
    widths = np.maximum(categories, 1)
    ends = widths.cumsum()
    indexes = np.linspace(0, ends[-1] - 1, min(ends[-1], config.max_feature_count)).astype(np.int64)
    columns = ends.searchsorted(indexes, "right")
    values = rows[:, columns].astype(np.float64)
    return np.where(np.take(categories, columns) > 0, values == indexes - (ends - widths)[columns], values)
