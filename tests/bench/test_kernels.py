"""A profile has the run's own sizes and work, and no share of a peak that misleads."""

import re
from dataclasses import replace

import numpy as np
import pytest
from rich.cells import cell_len

import tilewright as tw
from tests.commands import result, run
from tests.networks import Net, encoder, feeds
from tilewright.backend.peaks import Peaks
from tilewright.bench import kernels
from tilewright.bench.formulas import with_sizes
from tilewright.bench.kernels import KernelTime, KernelTimes, Remark, kernel_rows
from tilewright.bench.runs import Run
from tilewright.cli.kernel_tables import say_kernels
from tilewright.compiler.compilation import Compilation
from tilewright.ir import te
from tilewright.options.settings import Settings
from tilewright.runtime.model import manifest_of
from tilewright.schedule.knobs import ALGORITHM

AMPLE = Peaks(1e18, 1e18)
MASK = np.arange(24) < np.array([[24], [5], [11]])


def rows_of(built, inputs, peaks=AMPLE, manifest=None):
    """Returns the rows that are called, as if each call in the program took a nanosecond."""
    manifest, tally = manifest or manifest_of(built), Run(inputs).tally(built)
    rows = kernel_rows(manifest, tally, 1e-9 * (tally.counts > 0), peaks)
    return [row for row in rows if row.calls]


def flops(row):
    return round(row.gflops * row.ms * 1e6)


def peak_of(amount):
    """Returns peaks at which a nanosecond does this many operations, and moves as many bytes."""
    return Peaks(amount * 1e9, amount * 1e9)


@pytest.fixture(scope="module")
def padded():
    model = encoder("batch", "tokens")
    module = tw.from_onnx(model, dims={"batch": (1, 4), "tokens": (1, 32)}, padding="mask")
    return tw.build(module, threads=1), feeds(model, batch=3, tokens=24) | {"mask": 1 * MASK}


def product(rows="n", dtype="float32"):
    net = Net()
    model = net.model(
        net.MatMul(net.input(rows, 64, dtype=dtype), net.weight(64, 32).astype(dtype))
    )
    dims = {"n": (1, 256)} if rows == "n" else None
    return tw.build(tw.from_onnx(model, dims=dims), threads=1), feeds(model, n=3)


def test_sizes_and_work_are_those_of_the_run_also_in_a_saved_file():
    built, inputs = product()
    built.save("product.tw")
    (row,) = rows_of(tw.load("product.tw"), inputs)
    assert (row.kind, row.signature, row.calls) == ("products", "3x64, 64x32 -> 3x32", 1)
    assert flops(row) == 2 * 3 * 64 * 32


def test_packed_rows_are_counted_and_masked_keys_give_only_a_bound(padded):
    rows = rows_of(*padded)
    assert not any(re.search("[a-wyz?]", row.signature.replace("scalar", "")) for row in rows)
    products = [row for row in rows if row.kind == "products"]
    assert products and all(row.signature.startswith(f"{MASK.sum()}x") for row in products)
    assert {row.remark for row in products} == {Remark.NONE}
    assert {row.remark for row in rows if row.kind == "attention"} == {Remark.AT_MOST}


def test_a_peak_that_is_too_low_gives_a_reason_and_no_share(padded):
    for row in rows_of(*padded, peak_of(1)):
        reason = {"products": Remark.NO_PEAK, "attention": Remark.SKIPS}.get(row.kind, Remark.CACHE)
        assert (row.of_peak_flops, row.of_peak_bytes, row.remark) == (None, None, reason)


def test_winograd_counts_the_multiplications_that_it_does():
    net = Net()
    model = net.model(net.conv(net.input(1, 32, 16, 16), 32, 32, 3, 3, pads=[1] * 4))
    compilation = Compilation(tw.from_onnx(model), Settings.of(threads=1))
    task = max(compilation.tasks, key=lambda task: task.flops)
    found = {}
    for algorithm in "direct", "winograd4x4":
        rows = rows_of(compilation.build({task: {ALGORITHM: algorithm}}), feeds(model))
        (row,) = (row for row in rows if row.kind == "convolutions")
        found[row.is_fast_algorithm] = flops(row)
    assert found == {False: 2 * 16 * 16 * 32 * 32 * 9, True: 2 * 4 * 4 * 32 * 32 * 36}


def test_only_bytes_that_must_come_from_memory_count_against_its_peak(monkeypatch):
    built, inputs = product(rows=1)
    assert rows_of(built, inputs, peak_of(1e5))[0].of_peak_bytes is None
    small = replace(kernels.host(), l3_bytes=1024)
    monkeypatch.setattr(kernels, "host", lambda: small)
    (row,) = rows_of(built, inputs, peak_of(1e5))
    assert row.of_peak_bytes == pytest.approx(4 * (64 + 64 * 32 + 32) / 1e5)
    (row,) = rows_of(built, inputs, peak_of(5000))
    assert (row.of_peak_bytes, row.remark) == (None, Remark.CACHE)


def test_float64_is_not_measured_against_the_peak_of_float32():
    (row,) = rows_of(*product(3, "float64"))
    assert (row.of_peak_flops, row.remark) == (None, Remark.NO_PEAK)


def test_a_slice_reads_only_what_it_picks():
    net = Net()
    model = net.model(net.Slice(net.input(100, 8), [3], [5], [0]))
    (row,) = rows_of(tw.build(tw.from_onnx(model)), feeds(model))
    assert (row.kind, row.gbytes) == ("data movement", pytest.approx(2 * 2 * 8 * 4))


def test_each_turn_of_a_loop_is_a_call():
    net = Net()
    weights = net.weight(1, 16, 16), net.weight(1, 16, 16)
    model = net.model(net.RNN(net.input("n", 2, 16), *weights, hidden_size=16))
    built = tw.build(tw.from_onnx(model, dims={"n": (1, 64)}), threads=1)
    rows = rows_of(built, feeds(model, n=7))
    assert sum(flops(row) for row in rows if row.kind == "products") == 2 * 7 * 2 * 2 * 16 * 16
    assert max(row.calls for row in rows) >= 7


def test_a_size_that_a_loop_may_find_anew_gives_no_rate(padded):
    built, inputs = padded
    once = Run(inputs).tally(built)
    twice = once._replace(counts=2 * once.counts)
    rows = kernel_rows(manifest_of(built), twice, 1e-9 * once.counts, AMPLE)
    found = {(row.gflops, row.remark) for row in rows if row.calls and row.kind == "products"}
    assert found == {(None, Remark.VARIES)}


def test_the_kind_of_an_operator_of_ones_own_follows_from_its_structure():
    def blur(x, w):
        k = te.axis(3)
        return te.compute((30,), lambda i: te.reduce("add", [k], x[i + k] * w[k]), "blur")

    def energy(x, w):
        k = te.axis(32)
        return te.compute((), lambda: te.reduce("add", [k], x[k] * x[k]), "matmul")

    def square(x, w):
        return te.compute((32,), lambda i: x[i] * x[i], "conv")

    inputs = {"x": np.ones(32, "float32"), "w": np.ones(3, "float32")}
    kinds = {blur: "convolutions", energy: "norms and reductions", square: "element-wise"}
    for define, kind in kinds.items():
        built = tw.build(tw.from_te(define, *inputs.values()))
        given = dict(zip((info.name for info in built.inputs), inputs.values(), strict=True))
        assert [row.kind for row in rows_of(built, given)] == [kind]


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        ("batchxseqx8, 8x4 -> scalar", "2x7x8, 8x4 -> scalar"),
        ("max(seq - 9, 0)x3, batch*seq + 1 -> (seq // 2)xbatch", "0x3, 15 -> 3x2"),
        ("needed_rowsx8, seq2x? -> 32*height/32", "?x8, ?x? -> 96"),
    ],
)
def test_an_earlier_files_formulas_get_the_sizes_that_are_known(signature, expected):
    assert with_sizes(signature, {"batch": 2, "seq": 7, "height/32": 3}) == expected


def test_an_earlier_file_has_kinds_but_no_rates_at_free_sizes(padded):
    manifest = manifest_of(padded[0])
    old = replace(manifest, kernels=[replace(each, work=None) for each in manifest.kernels])
    kinds = {row.name: row.kind for row in rows_of(*padded)}
    for row in rows_of(*padded, manifest=old):
        assert (row.gflops, row.remark) == (None, Remark.OLD_FILE)
        assert row.kind == kinds[row.name] or kinds[row.name] not in kernels.MULTIPLYING


def test_the_tables_fit_in_100_columns_whatever_the_names(capsys):
    sizes = "x".join(["123456"] * 12)
    figures = {"calls": 10**7, "ms": 1e6, "share": 1 / 30, "gflops": 1e4, "of_peak_flops": 0.5}
    names = [
        f"{start}.{n}" for n, start in enumerate(["[bold]a\x1b[2J\n", "表" * 90, "b" * 200] * 10)
    ]
    rows = [KernelTime(name, "products", f"{sizes} -> {sizes}", "", **figures) for name in names]
    peaks = Peaks(1e12, 1e12, {f"instruction_{n}": 1e12 for n in range(9)})
    say_kernels(KernelTimes(rows, peaks, is_busy=True), threads=2)
    text = capsys.readouterr().out
    assert max(map(cell_len, text.splitlines())) <= 100 and "\x1b" not in text
    assert "[bold]a" in text and "b.2 " in text and "20 other kernels" in text


def test_bench_prints_a_few_kernels_and_lists_them_all_as_json(padded):
    padded[0].save("model.tw")
    np.savez("in.npz", **padded[1])
    command = "tilewright bench model.tw --per-kernel --inputs in.npz"
    found, text = result(command), run(command).stdout
    assert len(found["kernels"]) == len(manifest_of(padded[0]).kernels)
    assert sum(kind["share"] for kind in found["kinds"]) == pytest.approx(1)
    assert found["peak_gflops"] > 0 < found["peak_gbytes"] and found["instruction_peaks"] == {}
    assert all(kind["kind"] in text for kind in found["kinds"]) and "other kernels" in text
