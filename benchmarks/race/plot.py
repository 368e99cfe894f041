"""Draw docs/performance.png from the first table of docs/performance.md: python -m benchmarks.race.plot."""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"
COLORS = {"SGLang, LoRA": "#d9a066", "SGLang, none": "#9aa3ad", "loramux": "#2563eb"}
MARK = "SGLang, none"


def read_table():
    """For each workload that every server ran, its figures by column."""
    lines = re.search(r"(^\|.*\n)+", PAGE.read_text(), re.MULTILINE)[0].splitlines()
    header, _, *rows = [[cell.strip(" *") for cell in line.strip("|").split("|")] for line in lines]
    table = {}
    for name, *cells in rows:
        figures = {
            column: int(cell.replace(",", ""))
            for column, cell in zip(header[1:], cells, strict=True)
            if re.fullmatch(r"[\d,]+", cell)
        }
        if figures.keys() >= COLORS.keys():
            table[name.split("`")[1]] = figures
    return table


def main():
    table, figure = read_table(), Figure(figsize=(11, 3.8), layout="constrained")
    panel, width = figure.subplots(), 0.84 / len(COLORS)
    for n, (column, color) in enumerate(COLORS.items()):
        places = [x + (n - 1) * width for x in range(len(table))]
        bars = panel.bar(places, [row[column] / row[MARK] for row in table.values()], width, color=color, label=column)
        panel.bar_label(bars, [f"{row[column]:,}" for row in table.values()], fontsize=7.5)
    panel.axhline(1, color=COLORS[MARK], linewidth=0.8, zorder=0)
    panel.set_xticks(range(len(table)), table)
    panel.yaxis.set_major_formatter("{x:.0%}")
    panel.set_ylabel("Of SGLang without adapters")
    panel.set_title("Tokens a second on one H100, Llama-3.1-8B's shape in FP8", fontsize=11)
    panel.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(COLORS), frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=120)


if __name__ == "__main__":
    main()
