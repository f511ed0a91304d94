# SPDX-License-Identifier: MIT
"""Draws the results of tools/bench."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import SIDES
from .runs import Results

COLOURS = dict(zip(SIDES, ("tab:gray", "tab:blue", "tab:orange"), strict=True))
Ratios = dict[str, dict[str, float]]


def over_stock(results: Results, figure: str) -> Ratios:
    return {
        name: {side: sides[side][figure] / sides["stock"][figure] for side in sides}
        for name, sides in results.items()
        if "boxed" in sides and sides["stock"].get(figure)
    }


def draw(ratios: Ratios, title: str, path: Path) -> None:
    if not ratios:
        return
    figure = Figure(figsize=(9, 1.5 + 0.4 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for offset, side in zip((-0.2, 0.2), SIDES[1:], strict=True):
        rows = [(row, sides[side]) for row, sides in enumerate(ratios.values()) if side in sides]
        if rows:
            positions, values = [row + offset for row, _ in rows], [value for _, value in rows]
            bars = axes.barh(positions, values, 0.4, label=side, color=COLOURS[side])
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color=COLOURS["stock"], label="stock")
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def plot(results: dict[str, Any], directory: Path) -> None:
    for kind, figure, name, title in (
        ("measured", "cpu_ns", "cpu-time", "Measured: CPU time over stock, mode user"),
        ("measured", "user_ns", "user-time", "Measured: user time over stock, mode user"),
        ("measured", "p999_us", "latency", "Measured: p99.9 latency over stock, mode user"),
        ("emulated", "cpu_ns", "instructions", "Emulated: guest instructions over stock"),
        ("direct", "cpu_ns", "direct", "Measured: CPU time over stock, in ring 0"),
    ):
        ratios = over_stock(results.get(kind, {}), figure)
        draw(ratios, f"{title} (less is better)", directory / f"{name}.png")
    speedups = results.get("projected", {}).get("speedups", {})
    for name, cost in (("projected-here", "this CPU"), ("projected-1000ns", "1,000 ns")):
        ratios = {w: {s: by[cost] for s, by in sides.items()} for w, sides in speedups.items()}
        title = f"Projected: throughput over stock (more is better). Crossing: {cost}"
        draw(ratios, title, directory / f"{name}.png")
