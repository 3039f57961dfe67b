"""Typed access to the columns of a pandas, Polars or Arrow data frame, through narwhals."""

from collections.abc import Callable, Hashable
from typing import Any

import narwhals as nw
import numpy as np

from torch_ami.logs.validation import Locate


class ColumnReader:
    """Reads columns as NumPy arrays in the frame's row order. The index levels of a pandas frame count as columns."""

    def __init__(self, frame: Any, episode: Hashable | None) -> None:
        # narwhals has no index, and rejects a pandas frame for duplicate names even among unused columns.
        self._index = frame.index if nw.dependencies.is_pandas_like_dataframe(frame) else None
        if self._index is None:
            frame = nw.from_native(frame, pass_through=True)
            frame = frame.collect() if isinstance(frame, nw.LazyFrame) else frame
            if not isinstance(frame, nw.DataFrame):
                raise TypeError(
                    "frame must be a pandas, Polars or Arrow data frame, such as pd.read_csv returns, "
                    f"got {type(frame).__name__}"
                )
        self._frame = frame
        self._episode = episode
        self.row_count = len(frame)

    def _get_series(self, name: Hashable) -> nw.Series:
        names = list(self._frame.columns)
        if names.count(name) > 1:
            raise ValueError(f"the frame has several columns named {name!r}")
        if name in names:
            return nw.from_native(self._frame[name], series_only=True)
        if self._index is not None and name in self._index.names:
            return nw.from_native(self._index.get_level_values(name).to_series(), series_only=True)
        raise ValueError(f"the frame has no column {name!r}. It has {names}")

    def _read_values(self, name: Hashable) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values, and the mask of the missing ones. Arrow and Polars do not count NaN as null."""
        series = self._get_series(name)
        values, is_missing = series.to_numpy(), series.is_null().to_numpy()
        return values, is_missing | np.isnan(values) if values.dtype.kind == "f" and values.ndim == 1 else is_missing

    def locate_cell(self, row: int, name: Hashable) -> str:
        """Returns the location of a cell for an error message. A pandas row is named by its index label."""
        location = f"row {row if self._index is None else self._index[row]}, column {name!r},"
        if self._episode is None or name == self._episode:
            return location
        return f"episode {self._read_values(self._episode)[0][row]}, {location}"

    def make_locator(self, names: list[Hashable], rows: np.ndarray) -> Locate:
        """Returns the locator for an array whose entry (i, j) is from row rows[i] and column names[j]."""
        return lambda row, column: self.locate_cell(int(rows[row]), names[column])

    def check_complete(self, name: Hashable, is_missing: np.ndarray) -> None:
        if is_missing.any():
            raise ValueError(f"{self.locate_cell(int(is_missing.argmax()), name)} is missing")

    def read_numbers(self, name: Hashable) -> np.ndarray:
        """Returns (rows, width) float64, with NaN for missing values. The width is 1 unless the cells are arrays."""
        values, is_missing = self._read_values(name)
        if values.dtype.kind in "Mm":
            raise ValueError(f"column {name!r} holds times. Convert them to numbers, such as the hour of the day")
        present = values[~is_missing]
        try:
            numbers = np.array(present.tolist() if present.dtype == object else present, np.float64)
        except TypeError, ValueError:
            numbers = self._convert_cells(name, values, np.flatnonzero(~is_missing))
        table = np.full((len(values), int(np.prod(numbers.shape[1:]))), np.nan)
        table[~is_missing] = numbers.reshape(len(present), table.shape[1])
        return table

    def _convert_cells(self, name: Hashable, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Converts one cell at a time, to name the first that fails. Blank text is a missing value."""
        cells: list[np.ndarray] = []
        for row, value in zip(rows.tolist(), values[rows], strict=True):
            try:
                cells.append(np.array(value.strip() or np.nan if isinstance(value, str) else value, np.float64).ravel())
            except TypeError, ValueError:
                raise ValueError(f"{self.locate_cell(row, name)} is not a number: {value!r}") from None
            if len(cells[-1]) != len(cells[0]):
                raise ValueError(
                    f"{self.locate_cell(row, name)} has {len(cells[-1])} numbers, expected {len(cells[0])}"
                )
        return np.array(cells)

    def read_scalars(self, name: Hashable) -> np.ndarray:
        """Returns (rows,) float64, with NaN for missing values."""
        numbers = self.read_numbers(name)
        if numbers.shape[1] != 1:
            raise ValueError(f"column {name!r} must hold one number in each row, got {numbers.shape[1]}")
        return numbers[:, 0]

    def read_labels(self, name: Hashable, normalize: Callable[[str], str] = str.strip) -> tuple[list[Any], np.ndarray]:
        """Returns the sorted distinct labels, with text normalized, and (rows,) each row's index, or -1 if missing."""
        values, is_missing = self._read_values(name)
        cells = [normalize(cell) if isinstance(cell, str) else cell for cell in values[~is_missing].tolist()]
        labels = sorted(set(cells), key=lambda label: (isinstance(label, str), label))
        index_by_label = {label: index for index, label in enumerate(labels)}
        indexes = np.full(len(values), -1, np.int64)
        indexes[~is_missing] = [index_by_label[cell] for cell in cells]
        return labels, indexes

    def read_times(self, name: Hashable) -> np.ndarray:
        """Returns (rows,) float64, the time since the earliest row, in the column's own unit."""
        values, is_missing = self._read_values(name)
        self.check_complete(name, is_missing)
        dtype = self._get_series(name).dtype
        if dtype == nw.Date or dtype == nw.Decimal:
            values = values.astype("datetime64[D]" if dtype == nw.Date else np.float64)
        if values.dtype.kind not in "iufMm" or values.ndim != 1:
            raise ValueError(f"column {name!r} must hold numbers or times, not {dtype}. For text, use pd.to_datetime")
        if values.dtype.kind == "f":
            self.check_complete(name, np.isinf(values))
            return values.astype(np.float64) - float(values.min())
        # The difference is exact modulo 2**64. It could overflow in the column's dtype, and be rounded in float64.
        integers = values.astype(np.int64).view(np.uint64)
        return (integers - integers[values.argmin()]).astype(np.float64)

    def is_local_time(self, name: Hashable) -> bool:
        """Returns whether the column holds datetimes without a time zone."""
        dtype = self._get_series(name).dtype
        return isinstance(dtype, nw.Datetime) and dtype.time_zone is None
