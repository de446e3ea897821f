"""Builds of models unlike the benchmark ones: their error and time beside ONNX Runtime.

    python -m benchmarks.breadth [NAME ...] [--threads 1] [--per-kernel] [--trials N | --time 10m]

The `light_*` networks ship with the onnx package, with one number for all their weights. That
hides most faults, so their error is also taken with seeded random weights. Kokoro takes the
phases of a spectrum, which rounding errors can turn from -π to π. So its second error is taken
with our spectrum given to both.

The builds are untuned, unless trials or a time are given, which count for each model.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import tilewright as tw
from benchmarks.models import HIDDEN, Benchmark, Exported, _pretrained, example
from tilewright.bench.peers import open_peer, output_error
from tilewright.bench.timing import latencies
from tilewright.runtime.model import manifest_of, profile

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
# The checkpoint names its ResNet's weights as timm does, and `transformers` has a ResNet too.
_TIMM_NAMES = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    **{rf"\.layer{n + 1}\.": f".encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


@dataclass(frozen=True)
class Case:
    path: Callable[[], Path]
    dims: dict[str, int] = field(default_factory=dict)
    feeds: dict[str, np.ndarray] = field(default_factory=dict)  # where `example` will not do
    unstable: str = ""  # a tensor that rounding errors change completely

    def feeds_for(self, model: tw.Model) -> dict[str, np.ndarray]:
        return self.feeds or {i.name: example(i.name, tuple(i.shape)) for i in model.inputs}


def _detr() -> Any:
    import transformers

    model, report = transformers.DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50",
        backbone_config=transformers.ResNetConfig(out_features=["stage4"]),
        key_mapping=_TIMM_NAMES,
        output_loading_info=True,
    )
    assert not report["missing_keys"], report["missing_keys"]
    return model


def from_hub(repo: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repo, file))


_DETR = Exported(_detr, {"pixel_values": (1, 3, 480, 640)}, "logits")
_DECODER = Exported(
    _pretrained("WhisperModel", "openai/whisper-tiny", "decoder", use_cache=False),
    {"input_ids": (1, 32), "encoder_hidden_states": (1, 1500, 384)},
    HIDDEN,
)
_TOKENS = 50
_PHONEMES, _VOICE = 61, "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CASES = {
    **{path.stem: Case(partial(Path, path)) for path in sorted(LIGHT.glob("light_*.onnx"))},
    "detr": Case(Benchmark("detr", _DETR).path),
    "whisper-decoder": Case(Benchmark("whisper-decoder", _DECODER).path),
    "minilm-quantized": Case(
        partial(from_hub, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
        {"batch_size": 1, "sequence_length": 128},
    ),
    "piper": Case(
        partial(from_hub, "rhasspy/piper-voices", _VOICE),
        {"batch_size": 1, "phonemes": _PHONEMES},
        {
            "input": np.random.default_rng(0).integers(14, 60, (1, _PHONEMES)),
            "input_lengths": np.array([_PHONEMES]),
            "scales": np.array([0, 1, 0], np.float32),  # noise, length, noise of the durations
        },
    ),
    "kokoro": Case(
        partial(from_hub, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        {"sequence_length": _TOKENS},
        {
            "input_ids": np.random.default_rng(0).integers(40, 160, (1, _TOKENS)),
            "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
            "speed": np.ones(1, np.float32),
        },
        unstable="/decoder/decoder/generator/Concat_3_output_0",
    ),
}


def with_random_weights(path: Path) -> onnx.ModelProto:
    """Return a light network with seeded weights, which are scaled as in a trained layer."""
    model, random = onnx.load(path), np.random.default_rng(0)
    given = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for node in [node for node in model.graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(given[node.input[0]])
        if sum(n > 1 for n in shape) > 1:
            values = (
                random.standard_normal(shape, np.float32)
                * (max(shape[0], 2) / np.prod(shape)) ** 0.5
            )
        else:
            values = random.uniform(0.5, 1, shape)
        weight = onnx.numpy_helper.from_array(values.astype(np.float32), node.output[0])
        model.graph.node.remove(node)
        model.graph.initializer.append(weight)
    model.ir_version = max(model.ir_version, 4)  # from which weights need not be inputs too
    return model


def _seeded_error(path: Path, feeds: dict[str, np.ndarray], threads: int) -> float:
    model = with_random_weights(path)
    expected = open_peer("onnxruntime", model.SerializeToString(), feeds, threads)()
    return output_error(tw.build(tw.from_onnx(model), threads=threads).run(feeds), expected)


def _error_after(case: Case, feeds: dict[str, np.ndarray], found: list[np.ndarray]) -> float:
    """Return the error if ONNX Runtime goes on from our unstable tensor, the last of `found`."""
    name, model = case.unstable, onnx.load(case.path())
    (node,) = (node for node in model.graph.node if name in node.output)
    model.graph.node.remove(node)
    model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None))
    peer = open_peer("onnxruntime", model.SerializeToString(), feeds | {name: found[-1]}, 1)
    return output_error(found[:-1], peer())


def _graph(case: Case) -> Path | onnx.ModelProto:
    """Return a case's model, with any unstable tensor as its last output."""
    if not case.unstable:
        return case.path()
    model = onnx.load(case.path())
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(case.unstable))
    return model


def _built(case: Case, args: argparse.Namespace) -> tw.Model:
    module = tw.from_onnx(_graph(case), dims=case.dims)
    if not (args.trials or args.time):
        return tw.build(module, threads=args.threads)
    with tempfile.TemporaryDirectory() as folder:
        shared: dict[str, Any] = {"db": Path(folder, "tuning.db"), "threads": args.threads}
        samples = [case.feeds] if case.feeds else None
        tw.tune(module, trials=args.trials, time=args.time, inputs=samples, **shared)
        return tw.build(module, **shared)


def _print_kernels(model: tw.Model, feeds: dict[str, np.ndarray]) -> None:
    manifest, inputs = manifest_of(model), [feeds[info.name] for info in model.inputs]
    calls = np.min([profile(model, inputs) for _ in range(5)], axis=0)
    seconds = np.bincount(manifest.calls, calls)
    for n in np.argsort(-seconds)[:12]:
        kernel = manifest.kernels[n]
        print(f"{1e3 * seconds[n]:8.2f} ms  {kernel.name}  {kernel.signature}", file=sys.stderr)


def row(name: str, args: argparse.Namespace) -> str:
    case, threads = CASES[name], args.threads
    path, model = case.path(), _built(case, args)
    feeds = case.feeds_for(model)
    peer = open_peer("onnxruntime", str(path), feeds, threads)
    found, expected = model.run(feeds), peer()
    errors = [output_error(found[: len(expected)], expected)]
    if case.unstable:
        errors.append(_error_after(case, feeds, found))
    if path.parent == LIGHT:
        errors.append(_seeded_error(path, feeds, threads))
    shown = ", ".join(f"{error:.0e}" for error in errors)
    ours, theirs = latencies({"ours": partial(model.run, feeds), "theirs": peer}, 5).values()
    if args.per_kernel:
        _print_kernels(model, feeds)
    times = f"{1e3 * ours:.1f} | {1e3 * theirs:.1f} | {theirs / ours:.2f}"
    return f"| {name} | {times} | {shown} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"some of: {' '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--per-kernel", action="store_true", help="list the slowest kernels")
    parser.add_argument("--trials", type=int, help="tune each model with so many trials")
    parser.add_argument("--time", help="tune each model for so long, such as 10m")
    args = parser.parse_args()
    ours = "Tuned" if args.trials or args.time else "Untuned"
    print(f"| Model | {ours}, ms | ONNX Runtime, ms | Ratio | Error |")
    print("|---|" + "---:|" * 4)
    for name in args.names or CASES:
        print(row(name, args), flush=True)


if __name__ == "__main__":
    main()
