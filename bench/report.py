"""The results as Markdown tables, and as a chart."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any


def number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    if abs(value) >= 1e6:
        return f"{value / 1e6:.3g}M"
    if abs(value) >= 1e4:
        return f"{value / 1e3:.3g}k"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{4 if 1 <= value < 1.1 else 3}g}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, ["---"] + ["---:"] * (len(head) - 1), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def race_table(results: list[Any], unit: str) -> str:
    ours, padded = results[0]["rate"][0], any(each["padding"][0] for each in results)
    head = ["", f"{unit}/s", "range", "first row ÷ this", "first batch, s", "memory, MB"]
    counted = [figure for figure in results[0] if figure.endswith(" each")]
    rows = []
    for each in results:
        rate, least, most = each["rate"]
        row = [
            each["name"],
            number(rate),
            f"{number(least)} to {number(most)}",
            f"{ours / rate:.2f}",
        ]
        costs = [f"{each['first'][0]:.2f}", f"{each['memory'][0] / 1e6:,.0f}"]
        row += ["", ""] if each["role"] == "limit" else costs
        row += [number(each[figure][0]) for figure in counted]
        rows.append(row + [f"{each['padding'][0]:.2%}"] * padded)
    stolen = max(each["stolen"][0] for each in results)
    warning = f"\n\nThe host took up to {stolen:.0%} of the cores during these runs." * (
        stolen > 0.05
    )
    return table(head + counted + ["padding"] * padded, rows) + warning


def figures_table(figures: dict[str, Any]) -> str:
    """Rows of named figures. A bare figure is a row of one."""
    rows = {name: row if isinstance(row, dict) else {"": row} for name, row in figures.items()}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    if len(columns) > 2 * len(rows):
        lines = ([c, *(number(row.get(c)) for row in rows.values())] for c in columns)
        return table(["", *rows], lines)
    return table(
        ["", *columns], ([n, *(number(r.get(c)) for c in columns)] for n, r in rows.items())
    )


def chart(races: dict[str, list[Any]], units: dict[str, str], path: Path) -> None:
    """For each workload: ours, each peer at its best, and the limit."""
    from matplotlib.figure import Figure

    races = {n: r for n, r in races.items() if any(each["role"] == "peer" for each in r)}
    figure = Figure(figsize=(9, 1.7 * -(-len(races) // 2)), layout="constrained")
    colours = {"ours": "#3f51b5", "peer": "#9e9e9e", "limit": "#e0e0e0"}
    for place, (name, results) in enumerate(races.items(), 1):
        best = {"functional_loader": results[0]}
        for each in sorted(results, key=lambda each: (each["role"] == "limit", -each["rate"][0])):
            if each["role"] != "ours":
                best.setdefault(
                    "limit" if each["role"] == "limit" else each["name"].split(",")[0], each
                )
        axes = figure.add_subplot(-(-len(races) // 2), 2, place)
        rates = [each["rate"] for each in best.values()]
        bars = axes.barh(
            list(best),
            [rate for rate, _, _ in rates],
            xerr=[[r - least for r, least, _ in rates], [most - r for r, _, most in rates]],
            color=[colours[each["role"]] for each in best.values()],
            error_kw={"linewidth": 0.8},
        )
        axes.bar_label(bars, [number(rate) for rate, _, _ in rates], padding=4)
        axes.set_title(f"{name}: {units[name]} a second", loc="left", fontsize=10, weight="bold")
        axes.set(xticks=[], xlim=(0, 1.2 * max(most for _, _, most in rates)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)
