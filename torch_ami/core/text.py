"""Numbers, names and tables as text."""

import math


def figure(value: float) -> str:
    return "-" if not math.isfinite(value) else f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def printable(name: str) -> str:
    return name if name.isprintable() else repr(name)


def estimate(mean: float, interval: float) -> str:
    if interval < 1e-12 * abs(mean):  # only rounding
        interval = 0.0
    return f"{figure(mean)} ± {figure(float(f'{interval:.2g}'))}" if math.isfinite(interval) else figure(mean)


def aligned(lines: list[list[str]]) -> str:
    """Rows of cells as text, with the first column to the left and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:], strict=True)]).rstrip()
        for line in lines
    )
