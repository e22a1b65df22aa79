"""Printing results as Markdown tables."""

from collections.abc import Sequence


def figure(value: float | str | None) -> str:
    if isinstance(value, str | None):
        return value or ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[float | str | None]]) -> None:
    cells = [list(header), *([figure(value) for value in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    for row in (cells[0], ["-" * width for width in widths], *cells[1:]):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |", flush=True)
