"""The benchmark models, fetched or exported once into a cache outside the checkout.

`python -m benchmarks.models [NAME ...]` fills the cache and prints the paths.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CACHE = Path(os.environ.get("TILEWRIGHT_CACHE", "~/.cache/tilewright")).expanduser()


@dataclass(frozen=True)
class Benchmark:
    name: str
    write: Callable[[Path], None]
    dims: dict[str, int] = field(default_factory=dict)

    def path(self) -> Path:
        folder = CACHE / self.name
        if not folder.exists():
            CACHE.mkdir(parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=CACHE))
            self.write(draft / "model.onnx")
            draft.rename(folder)
        return folder / "model.onnx"


def _published(repo: str) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(repo, "onnx/model.onnx"), path)

    return write


def _export(module: Any, inputs: dict[str, Any], output: str, path: Path) -> None:
    import torch

    class OneOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = module

        def forward(self, *args: Any) -> Any:
            return getattr(self.inner(**dict(zip(inputs, args, strict=True))), output)

    torch.onnx.export(
        OneOutput().eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=[output],
        opset_version=18,
        verbose=False,
    )


def _image(repo: str, batch: int = 1, output: str = "logits") -> Callable[[Path], None]:
    def write(path: Path) -> None:
        import torch
        import transformers

        auto = "AutoModelForImageClassification" if output == "logits" else "AutoModel"
        module = getattr(transformers, auto).from_pretrained(repo)
        _export(module, {"pixel_values": torch.randn(batch, 3, 224, 224)}, output, path)

    return write


def _untrained(family: str, batch: int = 1, **config: Any) -> Callable[[Path], None]:
    """An image classifier with seeded random weights, for networks with no reachable checkpoint."""

    def write(path: Path) -> None:
        import torch
        import transformers

        torch.manual_seed(0)
        settings = getattr(transformers, f"{family}Config")(num_labels=1000, **config)
        module = getattr(transformers, f"{family}ForImageClassification")(settings)
        # Without real batch statistics the activations die, and a comparison proves nothing.
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            module.train()(torch.randn(8, 3, 224, 224))
        _export(module, {"pixel_values": torch.randn(batch, 3, 224, 224)}, "logits", path)

    return write


def _text(repo: str, auto: str, tokens: int, output: str, **config: Any) -> Callable[[Path], None]:
    def write(path: Path) -> None:
        import torch
        import transformers

        module = getattr(transformers, auto).from_pretrained(repo, dtype=torch.float32, **config)
        ids = torch.randint(1000, (1, tokens))
        _export(module, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, output, path)

    return write


def _whisper_encoder(path: Path) -> None:
    import torch
    import transformers

    module = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    _export(module, {"input_features": torch.randn(1, 80, 3000)}, "last_hidden_state", path)


_RESNET18 = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
_HIDDEN = "last_hidden_state"

MODELS = {
    model.name: model
    for model in (
        Benchmark("resnet18", _untrained("ResNet", **_RESNET18)),
        Benchmark("resnet50", _image("microsoft/resnet-50")),
        Benchmark("mobilenetv2", _untrained("MobileNetV2")),
        Benchmark(
            "minilm",
            _published("Xenova/all-MiniLM-L6-v2"),
            {"batch_size": 1, "sequence_length": 128},
        ),
        Benchmark("bert", _text("google-bert/bert-base-uncased", "AutoModel", 128, _HIDDEN)),
        Benchmark(
            "distilgpt2",
            _text("distilbert/distilgpt2", "AutoModelForCausalLM", 64, "logits", use_cache=False),
        ),
        Benchmark("vit", _image("google/vit-base-patch16-224")),
        Benchmark("whisper-encoder", _whisper_encoder),
    )
}

if __name__ == "__main__":
    for name in sys.argv[1:] or MODELS:
        print(MODELS[name].path())
