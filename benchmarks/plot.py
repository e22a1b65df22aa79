"""Draws the README's plot of throughput against batch size, from the table in docs/performance.md."""

import argparse
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
STYLES = {"Limit": ":", "jaxserve": "o-", "SGLang": "s-"}


def throughputs(page: str) -> dict[str, dict[int, float]]:
    """Tokens a second by batch size, for each column in `STYLES` of the page's Llama table."""
    section = page.split("### Llama-3.1-8B\n")[1].split("\n#")[0]
    header, *rows = ([cell.strip() for cell in line.split("|")[1:]] for line in re.findall(r"(?m)^\|.*", section))
    curves: dict[str, dict[int, float]] = {name: {} for name in STYLES}
    for row in rows:
        if match := re.fullmatch(r"Decode, batch (\d+)", row[0]):
            for name, curve in curves.items():
                if milliseconds := row[header.index(name)].removesuffix(" ms"):
                    curve[int(match[1])] = 1e3 * int(match[1]) / float(milliseconds)
    return curves


def draw(curves: dict[str, dict[int, float]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, curve), colour in zip(curves.items(), ("gray", "C0", "C1"), strict=True):
        axes.plot(list(curve), list(curve.values()), STYLES[name], color=colour, label=name)
    axes.set(title="Llama-3.1-8B decode on one H100", xlabel="Batch size", ylabel="Tokens a second")
    axes.set(xticks=list(curves["jaxserve"]), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxserve"}):  # The same table, the same file.
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=DOCS / "throughput.svg")
    draw(throughputs((DOCS / "performance.md").read_text()), parser.parse_args().output)


if __name__ == "__main__":
    main()
