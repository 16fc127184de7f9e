"""A panel of step times for each timed case."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.report import Result, lead

LONGEST = 4  # bars are cut at this many times the fastest other Muon, to keep the rest readable


def draw(results: Sequence[Result], hardware: str, path: Path) -> None:
    timed = [result for result in results if "step" in result["rows"].get(OURS, {})]
    if not timed:
        return
    across = min(3, len(timed))
    down = -(-len(timed) // across)
    figure = Figure(figsize=(max(6, 4 * across), 2.5 * down + 0.4), layout="constrained")
    figure.suptitle(f"Milliseconds for a step (less is better)\n{hardware}", fontsize=10)
    for position, result in enumerate(timed, 1):
        rows, best = result["rows"], lead(result["rows"])
        times = {name: row["step"] * 1e3 for name, row in rows.items() if "step" in row}
        names = sorted(times, key=times.__getitem__, reverse=True)
        cut = LONGEST * max(times[OURS], times[best[0]] if best else 0)
        axes = figure.add_subplot(down, across, position)
        bars = axes.barh(names, [min(times[n], cut) for n in names], color=list(map(_color, names)))
        labels = [
            f"{times[n]:,.{int(times[n] < 100)}f}" + " (cut)" * (times[n] > cut) for n in names
        ]
        axes.bar_label(bars, labels, padding=3, fontsize=9)
        ratio = f"\n{best[1]:.2f}× as fast as {best[0]}" if best else ""
        axes.set_title(result["name"] + ratio, fontsize=10, loc="left")
        axes.margins(x=0.3)
        axes.set_xticks([])
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=80)


def _color(name: str) -> str:
    if name.startswith(OURS):
        return "#0b6fb8"
    return "#8a8f98" if CONTENDERS[name].step else "#d5d8dc"
