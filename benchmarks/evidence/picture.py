"""Held-out loss against bytes a parameter, and each seed's loss beside fp32 AdamW's."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.evidence.comparison import Comparison
from benchmarks.evidence.contenders import CONTENDERS, REFERENCE

_COLOURS = ("#222222", "#0b6fb8", "#d1620a", "#2aa5c9", "#1b8a5a", "#7fae2e", "#b0479b", "#b8860b", "#7a5a08")
_STYLES = dict(zip(CONTENDERS, zip(_COLOURS, "oosv^<DPX", strict=True), strict=True))
_PAIRED = ("AdamW", "factored")  # the other rules' differences would dwarf theirs


def draw(comparison: Comparison, path: Path) -> None:
    figure, rows = Figure(figsize=(10, 4.6), layout="constrained"), comparison.rows()
    sizes, pairs = figure.subplots(1, 2)
    for row in rows:
        name, size, losses = row["optimizer"], row["bytes a parameter"], row["losses"]
        colour, marker = _STYLES[name]
        style = {"color": colour, "marker": marker, "markerfacecolor": "none", "linestyle": "", "markeredgewidth": 1.4}
        sizes.plot([size, size], [min(losses), max(losses)], color=colour, marker="_", linewidth=1)
        sizes.plot(size, row["loss"], label=name, markersize=8, **style)
        if name != REFERENCE and CONTENDERS[name].rule in _PAIRED:
            pairs.plot(row["excess by seed"], [name] * len(losses), **style)
    sizes.set(xscale="log", xlim=(0.45, 10), xlabel="Bytes of state a parameter", ylabel="Held-out loss")
    sizes.set_title("The mean of the seeds, and their range", size=10)
    sizes.set_xticks([0.5, 1, 2, 4, 8], ["0.5", "1", "2", "4", "8"])
    sizes.xaxis.set_minor_formatter(NullFormatter())
    pairs.axvline(0, color=_COLOURS[0], linewidth=1)
    pairs.set(xlabel="Held-out loss minus fp32 AdamW's", ymargin=0.12)
    pairs.invert_yaxis()
    pairs.set_title("AdamW's formats: each seed against the same seed", size=10)
    for axes in (sizes, pairs):
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"A Llama from scratch: {comparison.caption()}. Lower is better.")
    figure.savefig(path, dpi=110)
