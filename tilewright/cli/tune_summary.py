"""Prints what `tune` has found: what it gained and from what, and the table of plans."""

from collections.abc import Mapping

from tilewright.base.units import format_duration, format_error
from tilewright.cli.terminal import say, say_table
from tilewright.options.config import MEASURES
from tilewright.options.settings import Settings
from tilewright.tuner.result import TuneResult

_MEANINGS = {
    "l2": "the relative L2 error",
    "top1": "the share of rows whose largest element changes",
    "cosine": "1 less the least cosine similarity of any row",
    "max": "the largest absolute difference",
}


def say_summary(result: TuneResult, settings: Settings) -> None:
    say(
        f"{result.trials} trials ({result.failed} failed) on {result.tasks} tasks "
        f"in {format_duration(result.seconds)}."
    )
    default, tuned = result.default_ms, result.tuned_ms
    times = f"default {default:.3f} ms, tuned {tuned:.3f} ms ({default / (tuned or 1):.2f}×)"
    if not result.timed:
        sums = f" The kernels that were timed sum to: {times}." if round(tuned, 3) else ""
        say(f"The whole model was not timed.{sums}")
        return
    if not result.curve:
        say(f"The kernels, each timed alone during the search, sum to {result.kernels_ms:.3f} ms.")
    say(f"The whole model, on {settings.target_name} with {settings.threads} thread(s): {times}.")
    if untuned := result.plan_ms:
        say(f"Precision gives {default / untuned:.2f}×, and schedules {untuned / tuned:.2f}×.")
    if result.curve:
        _say_curve(result)


def _say_curve(result: TuneResult) -> None:
    first, *_ = curve = result.curve
    measures = [name for name in MEASURES if name in first]

    def row(point: Mapping[str, float]) -> list[str]:
        is_chosen = point["ms"] == result.tuned_ms
        remarks = ["float32"] * (point is first) + ["chosen"] * is_chosen
        speed = f"{point['ms']:.3f}", f"{first['ms'] / point['ms']:.2f}×"
        figures = (f"{point[name]:.2g}" for name in measures)
        return [format_error(point["error"]), *speed, *figures, "; ".join(remarks)]

    say("")
    headings = ">--error", ">ms", ">speed", *(f">{name}" for name in measures), ""
    say_table(headings, map(row, curve))
    say(
        f"\n--error is in {result.measure}, with a margin for fresh inputs."
        "\n`build --from-db` gives the chosen plan, and with `--error E` any other."
        "\nThe other figures are those of the samples:"
    )
    for name in measures:
        say(f"  {name} is {_MEANINGS[name]}.")
    if result.complete and len(curve) > 1 and curve[-1]["ms"] == result.tuned_ms:
        say("No plan is faster, so a looser --error gains nothing.")
