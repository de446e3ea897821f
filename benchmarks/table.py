"""Renders results as the tables and the plot of `docs/performance.md`.

python -m benchmarks.table RESULTS.jsonl [PLOT.svg]
"""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

Result = dict[str, Any]
_RUNTIMES = {
    "tuned": "Tuned",
    "untuned": "Untuned",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "openvino-default": "OpenVINO by default",
    "eager": "PyTorch eager",
    "torch.compile": "`torch.compile`",
}


def _faster_peer(result: Result) -> str:
    """Return the peer to beat. A float32 model's must compute in float32."""
    peers = ["onnxruntime", "openvino", *["openvino-default"] * ("distance" in result)]
    return min((peer for peer in peers if peer in result["ms"]), key=result["ms"].__getitem__)


def ratio(result: Result, ours: str) -> float:
    return float(result["ms"][_faster_peer(result)] / result["ms"][ours])


def _errors(result: Result) -> dict[str, str]:
    if distance := result.get("distance"):
        ours, theirs = distance.get("tuned", distance["untuned"]), distance[_faster_peer(result)]
        return {"Distance": f"{ours:.3f}", "The peer's": f"{theirs:.3f}"}
    kinds = {"Error": "error", "OpenVINO's by default": "default_error"}
    return {heading: f"{result[key]:.0e}" for heading, key in kinds.items() if key in result}


def _title(threads: int) -> str:
    return f"{threads} thread{'s' * (threads > 1)}"


def _markdown(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["--:"] * (len(headings) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *rows))


def _speed(results: Sequence[Result]) -> str:
    runtimes = [name for name in _RUNTIMES if any(name in r["ms"] for r in results)]
    ours = [name for name in ("tuned", "untuned") if all(name in r["ms"] for r in results)]
    errors = dict.fromkeys(heading for r in results for heading in _errors(r))
    rows = [
        [
            r["model"],
            *(f"{ratio(r, name):.2f}" for name in ours),
            *(f"{r['ms'][name]:.1f}" if name in r["ms"] else "" for name in runtimes),
            *(_errors(r).get(heading, "") for heading in errors),
        ]
        for r in results
    ]
    means = [f"**{geometric_mean(ratio(r, name) for r in results):.2f}**" for name in ours]
    rows.append(["Geometric mean", *means, *[""] * (len(runtimes) + len(errors))])
    times = (f"{_RUNTIMES[name]}, ms" for name in runtimes)
    return _markdown(["Model", *(f"Ratio, {name}" for name in ours), *times, *errors], rows)


def _costs(results: Sequence[Result]) -> str:
    headings = "Model", "Threads", "Tune, s", "Load, s", "Weights, MB", "Arena, MB", "Resident, MB"
    rows = (
        [
            *(r["model"], str(r["threads"]), f"{r['tune_s']:.0f}", f"{r['load_s']:.2f}"),
            *(f"{r[key] / 1e6:.0f}" for key in ("weights", "arena", "resident")),
        ]
        for r in results
    )
    return _markdown(headings, rows)


def render(results: Sequence[Result]) -> str:
    parts = []
    for threads in sorted({r["threads"] for r in results}):
        for is_quantized in (False, True):
            alike = (r for r in results if ("distance" in r) == is_quantized)
            if own := [r for r in alike if r["threads"] == threads]:
                parts += [f"{_title(threads)}{', quantised' * is_quantized}:", _speed(own)]
    if tuned := [r for r in results if r["trials"]]:
        parts.append(_costs(tuned))
    return "\n\n".join(parts)


def plot(results: Sequence[Result], path: str) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    counts = sorted({r["threads"] for r in results})
    figure = Figure(figsize=(4.5 * len(counts), 3.8), layout="constrained")
    panels = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
    for axes, threads in zip(panels, counts, strict=True):
        own = [r for r in reversed(results) if r["threads"] == threads]
        for name, shift, colour in (("tuned", 0.2, "#1f6fb2"), ("untuned", -0.2, "#a9c7e3")):
            places = [n + shift for n in range(len(own))]
            bars = axes.barh(places, [ratio(r, name) for r in own], 0.4, color=colour, label=name)
            axes.bar_label(bars, fmt="%.2f", fontsize=7, padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(own)), [r["model"] for r in own])
        axes.set(title=_title(threads), xlabel="the faster peer's time / ours")
        axes.margins(x=0.1)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper left", ncols=2)
    figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    lines = map(json.loads, Path(sys.argv[1]).read_text().splitlines())
    latest = list({(r["model"], r["threads"]): r for r in lines}.values())
    print(render(latest))
    for target in sys.argv[2:]:
        plot(latest, target)
