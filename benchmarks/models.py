"""The benchmark models, fetched or exported once into a folder outside the checkout.

`python -m benchmarks.models [NAME ...]` fills the folder and prints the paths.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw

# It does not follow TILEWRIGHT_CACHE, which benchmarks point at an empty folder.
FOLDER = Path(os.environ.get("TILEWRIGHT_BENCHMARKS", "~/.cache/tilewright")).expanduser()
IMAGE, HIDDEN = (1, 3, 224, 224), "last_hidden_state"


@dataclass(frozen=True)
class Published:
    """This is a model whose makers publish an ONNX file."""

    repo: str

    def write(self, path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(self.repo, "onnx/model.onnx"), path)


@dataclass(frozen=True)
class Exported:
    """This is a `transformers` model, exported with fixed shapes unless `free` names its axes."""

    load: Callable[[], Any]
    inputs: dict[str, tuple[int, ...]]
    output: str
    free: tuple[str, ...] = ()

    def module(self) -> Any:
        """Return the model as a function of positional inputs with one result."""
        import torch

        names, output = list(self.inputs), self.output

        class OneOutput(torch.nn.Module):
            def __init__(self, inner: Any) -> None:
                super().__init__()
                self.inner = inner

            def forward(self, *args: Any) -> Any:
                return getattr(self.inner(**dict(zip(names, args, strict=True))), output)

        return OneOutput(self.load()).eval()

    def write(self, path: Path) -> None:
        import torch

        examples = tuple(torch.from_numpy(example(*item)) for item in self.inputs.items())
        names = {"input_names": list(self.inputs), "output_names": [self.output]}
        axes = ((dict(enumerate(self.free)),) * len(examples),) if self.free else None
        options = {"dynamic_shapes": axes, "opset_version": 18, "verbose": False}
        torch.onnx.export(self.module(), examples, path, **names, **options)


@dataclass(frozen=True)
class Quantized:
    """This is another benchmark's file, after ONNX Runtime's quantiser.

    The form is "dynamic", "qdq" or "qoperator". The last two have a scale for each channel.
    """

    source: "Benchmark"
    form: str
    samples: Sequence[Any] = ()  # to calibrate on, in the place of random ones
    reduce_range: bool = False  # weights of 7 bits, as advised for CPUs without VNNI

    def write(self, path: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        from onnxruntime import quantization as q

        weights = {"weight_type": q.QuantType.QInt8, "reduce_range": self.reduce_range}
        if self.form == "dynamic":
            return q.quantize_dynamic(self.source.path(), path, **weights)
        inputs = self.source.torch.inputs.items()
        drawn = ({name: example(name, shape, seed) for name, shape in inputs} for seed in range(8))
        feeds = iter(self.samples or drawn)

        class Samples(q.CalibrationDataReader):
            def get_next(self) -> Any:
                return next(feeds, None)

        form = q.QuantFormat.QDQ if self.form == "qdq" else q.QuantFormat.QOperator
        types = {"activation_type": q.QuantType.QUInt8, **weights}
        return q.quantize_static(
            self.source.path(), path, Samples(), form, per_channel=True, **types
        )


@dataclass(frozen=True)
class Benchmark:
    name: str
    torch: Exported
    file: Published | Quantized | None = None  # the ONNX file to use in the place of an export
    dims: dict[str, int] = field(default_factory=dict)

    def path(self) -> Path:
        folder = FOLDER / self.name
        if not folder.exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=FOLDER))
            (self.file or self.torch).write(draft / "model.onnx")
            draft.rename(folder)
        return folder / "model.onnx"

    def imported(self) -> "tw.ir.IRModule":
        return tw.from_onnx(self.path(), dims=self.dims)


def example(name: str, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Return seeded token ids, a mask that pads the last eighth, or normal floats."""
    random = np.random.default_rng(seed)
    if name == "input_ids":
        return random.integers(1000, 20000, shape)
    if name == "attention_mask":
        return np.broadcast_to(np.arange(shape[1]) < shape[1] * 7 / 8, shape).astype(np.int64)
    if name == "token_type_ids":
        return np.zeros(shape, np.int64)
    return random.standard_normal(shape).astype(np.float32)


def dim_flags(dims: dict[str, int]) -> list[str]:
    return [f"--dim={dim}={size}" for dim, size in dims.items()]


def _pretrained(kind: str, repo: str, part: str | None = None, **config: Any) -> Callable[[], Any]:
    def load() -> Any:
        import transformers

        model = getattr(transformers, kind).from_pretrained(repo, dtype="float32", **config)
        return getattr(model, part) if part else model

    return load


def _image(repo: str, batch: int = 1) -> Exported:
    load = _pretrained("AutoModelForImageClassification", repo)
    return Exported(load, {"pixel_values": (batch, *IMAGE[1:])}, "logits")


def _text(
    repo: str, tokens: int, batch: int = 1, kind: str = "AutoModel", **config: Any
) -> Exported:
    inputs = dict.fromkeys(("input_ids", "attention_mask"), (batch, tokens))
    if kind == "AutoModelForCausalLM":
        return Exported(_pretrained(kind, repo, use_cache=False), inputs, "logits")
    return Exported(_pretrained(kind, repo, **config), inputs, HIDDEN)


def _untrained(family: str, shape: tuple[int, ...] = IMAGE, **config: Any) -> Exported:
    """Return an image classifier with seeded random weights, which do not affect its speed."""

    def load() -> Any:
        import torch
        import transformers

        torch.manual_seed(0)
        settings = getattr(transformers, f"{family}Config")(num_labels=1000, **config)
        module = getattr(transformers, f"{family}ForImageClassification")(settings)
        if family == "EfficientNet":  # its own pool is 1280 wide, which OpenVINO refuses
            module.efficientnet.pooler = torch.nn.AdaptiveAvgPool2d(1)
        # Without real batch statistics the activations die, and a comparison proves nothing.
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                torch.nn.init.uniform_(layer.weight, 0.5, 1)
        with torch.no_grad():
            module.train()(torch.randn(8, *shape[1:]))
        return module

    return Exported(load, {"pixel_values": shape}, "logits")


_BASIC = {"layer_type": "basic", "depths": [2, 2, 2, 2]}
MINILM, MS_MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224}

HEADLINE = (
    Benchmark("resnet18", _untrained("ResNet", **_BASIC, hidden_sizes=[64, 128, 256, 512])),
    Benchmark("resnet50", _image("microsoft/resnet-50")),
    Benchmark("mobilenetv2", _untrained("MobileNetV2")),
    Benchmark(
        "minilm",
        _text(MINILM, 128),
        Published("Xenova/all-MiniLM-L6-v2"),
        {"batch_size": 1, "sequence_length": 128},
    ),
    Benchmark("bert", _text("google-bert/bert-base-uncased", 128)),
    Benchmark("distilgpt2", _text("distilbert/distilgpt2", 64, kind="AutoModelForCausalLM")),
    Benchmark("vit", _image("google/vit-base-patch16-224")),
    Benchmark(
        "whisper-encoder",
        Exported(
            _pretrained("WhisperModel", "openai/whisper-tiny", "encoder"),
            {"input_features": (1, 80, 3000)},
            HIDDEN,
        ),
    ),
)

# Other families, odd sizes and batches, to show that nothing is fitted to the list above.
OTHERS = (
    Benchmark("convnext", _untrained("ConvNext", layer_scale_init_value=0.5)),
    Benchmark("efficientnet", _untrained("EfficientNet", **_B0)),
    Benchmark(
        "regnet",
        _untrained("RegNet", depths=[1, 3, 6, 6], hidden_sizes=[48, 104, 208, 440], groups_width=8),
    ),
    Benchmark(
        "resnext",
        _untrained(
            "RegNet",
            layer_type="x",
            depths=[2, 2, 2, 2],
            hidden_sizes=[128, 256, 256, 512],
            groups_width=4,
        ),
    ),
    Benchmark("swin", _untrained("Swin", attn_implementation="eager")),
    Benchmark(
        "resnet-odd",
        _untrained(
            "ResNet", (1, 3, 199, 161), **_BASIC, embedding_size=35, hidden_sizes=[35, 77, 150, 301]
        ),
    ),
    Benchmark("resnet50-batch8", _image("microsoft/resnet-50", batch=8)),
    Benchmark("minilm-batch8", _text(MINILM, 45, batch=8)),
    Benchmark("roberta-short", _text("FacebookAI/roberta-base", 11)),
    Benchmark(
        "t5-encoder",
        _text("google-t5/t5-small", 100, kind="T5EncoderModel", attn_implementation="eager"),
    ),
    Benchmark(
        "smollm2", _text("HuggingFaceTB/SmolLM2-135M-Instruct", 32, kind="AutoModelForCausalLM")
    ),
    Benchmark(
        "dinov2",
        Exported(
            _pretrained("AutoModel", "facebook/dinov2-small"), {"pixel_values": IMAGE}, HIDDEN
        ),
    ),
    Benchmark(
        "wav2vec2",
        Exported(
            _pretrained("AutoModel", "facebook/wav2vec2-base-960h"),
            {"input_values": (1, 32000)},
            HIDDEN,
        ),
    ),
)

_FORMS = dict.fromkeys(("minilm", "bert"), ("dynamic",))
_FORMS |= dict.fromkeys(("resnet50", "mobilenetv2"), ("qdq", "qoperator"))
QUANTIZED, REDUCED = (
    tuple(
        replace(model, name=f"{model.name}-{form}{end}", file=Quantized(model, form, (), reduced))
        for model in HEADLINE
        for form in _FORMS.get(model.name, ())
    )
    for end, reduced in (("", False), ("-reduced", True))
)

RERANKER = Benchmark(
    "reranker",
    Exported(
        _pretrained("AutoModelForSequenceClassification", MS_MARCO),
        dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (2, 128)),
        "logits",
        free=("batch_size", "sequence_length"),
    ),
    dims={"batch_size": 2, "sequence_length": 128},
)

MODELS = {model.name: model for model in (*HEADLINE, *QUANTIZED, *REDUCED, *OTHERS, RERANKER)}

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(MODELS[name].path())
