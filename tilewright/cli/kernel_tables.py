"""Prints what `bench --per-kernel` found: totals by kind, and then the kernels that matter."""

import re
import textwrap
from collections.abc import Sequence

from rich.cells import cell_len

from tilewright.backend.peaks import Peaks
from tilewright.bench.kernels import MULTIPLYING, KernelTime, KernelTimes, Remark
from tilewright.cli.terminal import out, say, say_table
from tilewright.errors import one_line

WIDTH = 100
_MOST_ROWS, _ENOUGH, _LEAST = 10, 0.95, 0.01  # rows end at so many, at this total, or at this share
_LONGEST_NAME = 26
_LEGEND = {
    "*": "Winograd or Strassen. Only the multiplications that it really does are counted.",
    "<=": "An upper bound, since work that the kernel may skip is counted.",
    Remark.SKIPS: "It skips masked keys or padding, so its work is not known.",
    Remark.CACHE: "Its data may come from a cache, which the peak of memory does not bound.",
    Remark.VARIES: "Its sizes may change within a loop. Those of the last turn are shown.",
    Remark.OLD_FILE: "The file does not say what this run computes. Build it again for a rate.",
    Remark.NO_PEAK: "None of these peaks bounds its arithmetic.",
    Remark.GPU: "It runs on the GPU, and the peaks are the CPU's.",
}


def say_kernels(times: KernelTimes, threads: int) -> None:
    if not (called := [kernel for kernel in times.kernels if kernel.calls]):
        return say("\nThe run called no kernel.")
    width = min(WIDTH, out.width) if out.is_terminal else WIDTH
    digits = 1 if (ms := sum(k.ms for k in called)) >= 100 else 2 if ms >= 1 else 3

    def totals(kernels: Sequence[KernelTime]) -> list[str]:
        calls, ms = sum(k.calls for k in kernels), sum(k.ms for k in kernels)
        return [str(calls), f"{ms:.{digits}f}", f"{sum(k.share for k in kernels):.1%}"]

    def row(kernel: KernelTime) -> list[str]:
        name = _shortened(kernel.name)
        return [name, *totals([kernel]), *_rate(kernel, times.peaks), _sizes(kernel.signature)]

    groups = {total.kind: [k for k in called if k.kind == total.kind] for total in times.kinds}
    groups |= {"all": called} if len(groups) > 1 else {}
    say("")
    by_kind = ([kind, len(kernels), *totals(kernels)] for kind, kernels in groups.items())
    say_table(("kind", ">kernels", ">calls", ">ms", ">share"), by_kind, width)
    shown = _that_matter(called)
    rows, rest = list(map(row, shown)), called[len(shown) :]
    rows += [[f"{len(rest)} other kernels", *totals(rest)]] if rest else []
    say("")
    say_table(("kernel", ">calls", ">ms", ">share", ">rate", ">of peak", "sizes"), rows, width)
    say("")
    say(textwrap.fill(_peaks(times, threads), width).replace("~", " "))
    cells = [cell for kernel in shown for cell in _rate(kernel, times.peaks)]
    marks = [mark for mark in _LEGEND if any(mark in cell for cell in cells)]
    for mark in marks:
        label = mark.ljust(2 + max(map(len, marks)))
        say(textwrap.fill(label + _LEGEND[mark], width, subsequent_indent=" " * len(label)))
    return None


def _that_matter(kernels: Sequence[KernelTime]) -> Sequence[KernelTime]:
    """Return the first few of some kernels, the slowest first. The rest is never just one."""
    count, total = 0, 0.0
    while count < min(len(kernels), _MOST_ROWS) and total < _ENOUGH:
        if count and kernels[count].share < _LEAST:
            break
        total += kernels[count].share
        count += 1
    return kernels if count == len(kernels) - 1 else kernels[:count]


def _rate(kernel: KernelTime, peaks: Peaks) -> tuple[str, str]:
    """Return a kernel's rate and its share of the peak that it comes nearest to."""
    if (share := kernel.of_peak_bytes) is not None and share > (kernel.of_peak_flops or 0):
        return f"{_figure(share * peaks.bytes / 1e9)} GB/s", f"{share:.0%}"
    amount, unit = kernel.gbytes, "GB/s"
    is_cached = kernel.remark is Remark.CACHE
    if kernel.kind in MULTIPLYING and not is_cached:
        amount, unit = kernel.gflops, "GOP/s" if kernel.instruction else "GFLOP/s"
    rate = "" if amount is None else f"{_figure(amount)} {unit}"
    if kernel.of_peak_flops is None or is_cached:
        return rate, kernel.remark
    marks = "*" * kernel.is_fast_algorithm + "<=" * (kernel.remark is Remark.AT_MOST)
    return rate, f"{marks}{kernel.of_peak_flops:.0%}"


def _figure(amount: float) -> str:
    return f"{amount:.{int(amount < 10)}f}"


def _peaks(times: KernelTimes, threads: int) -> str:
    """Return the sentences on the peaks. A `~` stands for a space at which no line may break."""
    peaks = times.peaks
    each = [f"{peaks.flops / 1e9:.0f}~GFLOP/s~in~float32"]
    each += (f"{ops / 1e9:.0f}~GOP/s~on~{name}" for name, ops in peaks.instructions.items())
    each.append(f"{peaks.bytes / 1e9:.0f}~GB/s~from~memory")
    text = f"Peaks on {threads} thread{'s' * (threads > 1)}, timed in turn: {', '.join(each)}."
    return (
        text + " The machine was busy, so each call counts with its quickest time." * times.is_busy
    )


def _sizes(signature: str) -> str:
    """Return a signature without its axes of size 1, which only take room."""
    return re.sub(r"x1(?!\d)|(?<!\S)(1x)+", "", signature).strip()


def _shortened(name: str) -> str:
    """Return a name that fits its column. Its end stays, since that tells kernels apart."""
    name = one_line(name)
    if cell_len(name) <= _LONGEST_NAME:
        return name
    start, end = name[:_LONGEST_NAME], name[-(_LONGEST_NAME // 3) :]
    while cell_len(f"{start}...{end}") > _LONGEST_NAME:
        start = start[:-1]
    return f"{start}...{end}"
