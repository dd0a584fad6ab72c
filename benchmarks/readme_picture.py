"""The README's picture. It is drawn from the manual's tables, so that the two cannot disagree."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"


def table(page: str, first_heading: str) -> list[list[str]]:
    """The cells below the header of the table whose first column has this heading."""
    text = (DOCS / page).read_text(encoding="utf-8").replace("*", "").replace("`", "")
    lines = text[text.index(f"| {first_heading} |") :].split("\n\n")[0].splitlines()
    return [line.strip("| ").split(" | ") for line in lines[2:]]


def draw_bars(axes: Axes, groups: dict[str, tuple[str, str]], names: tuple[str, str]) -> None:
    """Ours and the peer's figure for each group. A figure may have a standard error after a ±."""
    for side, (name, colour) in enumerate(zip(names, ("tab:blue", "darkgrey"), strict=True)):
        parts = [pair[side].partition(" ± ") for pair in groups.values()]
        values, errors = [float(part[0]) for part in parts], [float(part[2] or "nan") for part in parts]
        places = [place + 0.4 * side for place in range(len(groups))]
        axes.bar_label(axes.barh(places, values, 0.38, xerr=errors, color=colour, label=name), fmt="%.1f", padding=3)
    axes.set_yticks([place + 0.2 for place in range(len(groups))], list(groups))
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, frameon=False)


def main() -> None:
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    speed, fusion = figure.subplots(1, 2)
    draw_bars(speed, {row[0]: (row[1], row[2]) for row in table("performance.md", "Model")}, ("hf_optim", "TRL"))
    speed.set_title("Seconds for a preference step, on a CPU")

    ours, _, dpo = table("infifpo.md", "Method")[:3]
    by_labels = table("infifpo.md", "Labels, of 2,048 rows")
    reviews = {f"Reviews, {row[0]} labels\nin 2,048 rows": (row[1], row[2]) for row in by_labels}
    facts = {
        "Made-up facts, 128 labels\n+ 1,920 unlabelled": (ours[3], dpo[3]),
        "Made-up facts, 768 labels\nand no other rows": (ours[1], dpo[1]),
    }
    draw_bars(fusion, reviews | facts, ("Fusion", "Length-normalised DPO"))
    fusion.set_title("Held-out accuracy, %")
    figure.savefig(DOCS / "images" / "overview.png", dpi=90)


if __name__ == "__main__":
    main()
