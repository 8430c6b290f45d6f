"""The report's plots, as images for its page."""

import base64
import io
from typing import Any

from tpnll.agents.regions import REGIONS
from tpnll.diagnosis.measures import HEADLINES, MEASURES


def panels(rows: int, columns: int, height: float) -> tuple[Any, list[Any]]:
    from matplotlib.figure import Figure  # here, because it takes a second to import

    figure = Figure((10, height), layout="constrained")
    for panel in figure.subplots(rows, columns, squeeze=False).flat:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, figure.axes


def _image(figure: Any) -> str:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _label(text: str) -> str:
    return text[-28:].replace("$", r"\$").lstrip("_")  # matplotlib reads $ as mathematics, and hides a _label


def curves(entries: list[dict[str, Any]]) -> str | None:
    """The main measures over each run's checkpoints, with their controls. None if no run has two."""
    runs = list(dict.fromkeys(entry["run"] for entry in entries))
    names = [name for name in HEADLINES if any(entry[name]["n"] for entry in entries)]
    if len(runs) == len(entries) or not names:
        return None
    rows = (len(names) + 2) // 3
    figure, six = panels(rows, min(3, len(names)), 2.6 * rows)
    for panel in six[len(names) :]:
        panel.set_visible(False)
    for panel, name in zip(six, names, strict=False):
        for i, run in enumerate(runs):
            own = [entry for entry in entries if entry["run"] == run]
            points = [(e["step"] or 0, e[name]) for e in own if e[name]["low"] is not None]
            errors = [
                [max(0, m["value"] - m["low"]) for _, m in points],
                [max(0, m["high"] - m["value"]) for _, m in points],
            ]
            steps, values = [step for step, _ in points], [m["value"] for _, m in points]
            panel.errorbar(steps, values, errors, marker="os^D"[i % 4], capsize=3, color=f"C{i}", label=_label(run))
            if control := MEASURES[name].control:
                steps, values = [e["step"] or 0 for e in own], [e[control]["value"] for e in own]
                panel.plot(steps, values, "--x", color=f"C{i}", alpha=0.6)
        if paper := MEASURES[name].paper:
            panel.axhspan(*paper, color="0.88", zorder=0)
        if "decisive" in name:
            panel.axhline(0.2, color="0.4", linestyle=":")
        end = max(entry["step"] or 0 for entry in entries)
        panel.set(ylim=(-0.04, 1.04), xlim=(-0.06 * end - 0.5, 1.06 * end + 0.5), xlabel="updates" if end else "")
        good = MEASURES[name].good
        panel.set_title(f"{name}\n{good} is good" if good else f"{name}\n", fontsize=10)
        panel.locator_params("x", integer=True, nbins=5) if end else panel.set_xticks([])
    figure.legend(*six[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return _image(figure)


def attention(entries: list[dict[str, Any]]) -> str | None:
    if not (entries := [entry for entry in entries if entry["attention"]["task"]["n"]]):
        return None
    figure, (regions, layers) = panels(1, 2, 3.6)
    present = [region for region in REGIONS if any(entry["attention"][region]["n"] for entry in entries)]
    for i, entry in enumerate(entries):
        places = [place + 0.8 * ((i + 0.5) / len(entries) - 0.5) for place in range(len(present))]
        shares = [entry["attention"][region]["value"] or 0 for region in present]
        regions.bar(places, shares, 0.8 / len(entries), color=f"C{i}", label=_label(entry["name"]))
        layers.plot(entry["attention_by_layer"]["task"], color=f"C{i}")
    regions.set(xticks=range(len(present)), xticklabels=present, ylabel="share of attention")
    layers.set(xlabel="layer", ylabel="the task's share")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return _image(figure)
