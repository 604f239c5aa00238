"""The README's picture: bytes for each parameter against step error, and against step time."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

_STYLES = {"leanadam": ("#0b6fb8", "o"), "bitsandbytes": ("#d1620a", "s"), "torchao": ("#6b6b6b", "^")}
_PANELS = {
    "step error": "Step error against fp32 AdamW",
    "CPU step time": "CPU step time over torch's, with AVX-512",
}
_LINE = 0.055  # a label's height, as a share of the panel's


def draw(points: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        shown = [point for point in points if point[key]]
        for library, (colour, marker) in _STYLES.items():
            own = [point for point in shown if _library(point) == library]
            sizes, values = ([point[each] for point in own] for each in ("bytes a parameter", key))
            axes.scatter(sizes, values, color=colour, marker=marker, label=library, s=38, alpha=0.85, zorder=3)
        axes.set(xscale="log", xlim=(0.85, 11), xlabel="Bytes of state a parameter", title=title)
        axes.set_xticks([1, 2, 4, 8], ["1", "2", "4", "8"])
        axes.set(**{"yscale": "log"} if key == "step error" else {"ylim": (0, 1.1 * max(each[key] for each in shown))})
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.yaxis.set_major_formatter("{x:g}")
        axes.margins(y=0.1)
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)
        _label(axes, shown, key)
    figure.axes[0].legend(title="Lower left is better")
    figure.axes[0].text(
        0.99,
        0.02,
        "lossless (6.7) and fp32 (8): no error",
        transform=figure.axes[0].transAxes,
        ha="right",
        size=9,
        color=_STYLES["leanadam"][0],
    )
    figure.savefig(path, dpi=110)


def _library(point: dict[str, Any]) -> str:
    return next((name for name in _STYLES if point["optimizer"].startswith(name)), "leanadam")


def _label(axes: Any, points: list[dict[str, Any]], key: str) -> None:
    """Beside each point, and lower where that of a point above is in the way."""
    axes.autoscale_view()
    to_panel = axes.transScale + axes.transLimits
    lowest: dict[int, float] = {}
    for point in sorted(points, key=lambda each: -each[key]):
        x, y = to_panel.transform((point["bytes a parameter"], point[key]))
        column = round(point["bytes a parameter"])
        lowest[column] = y = min(y, lowest.get(column, 2) - _LINE)
        axes.text(
            x + 0.022,
            y,
            point["optimizer"],
            transform=axes.transAxes,
            va="center",
            size=9,
            color=_STYLES[_library(point)][0],
        )
