"""Generates text through a key-value cache, with one build for the prompt and for every step.

    pip install torch transformers onnxscript onnxruntime
    python examples/generate.py "The capital of France is"

It does the same with ONNX Runtime, and compares the tokens and the speed.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

import tilewright as tw

LONGEST = 512
# Most runs take one new token, so that is the size to be fastest at.
DIMS = {"new": f"1:{LONGEST}@1,16", "past": f"0:{LONGEST}@64,256"}
Run = Callable[[dict[str, np.ndarray]], list[np.ndarray]]


class Step(torch.nn.Module):
    """From new tokens and the cache, to the next token's logits and the longer cache."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return [logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))]


def export(repo: str, path: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype="float32").eval()
    ids = torch.ones((1, 3), dtype=torch.int64)
    layers = model(ids.repeat(1, 2), use_cache=True).past_key_values.layers
    past = [part.detach().clone() for layer in layers for part in (layer.keys, layer.values)]
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        Step(model).eval(),
        (ids, past),
        path,
        input_names=["ids", *(f"past{n}" for n in range(len(past)))],
        dynamic_shapes=({1: "new"}, [{2: "past"}] * len(past)),
        verbose=False,
    )


def generate(run: Run, empty: dict[str, np.ndarray], prompt: list[int], count: int) -> list[int]:
    tokens, new, cache = [], prompt, empty
    for _ in range(count):
        logits, *longer = run({"ids": np.array([new], np.int64), **cache})
        new, cache = [int(logits.argmax())], dict(zip(cache, longer, strict=True))
        tokens += new
    return tokens


def onnxruntime_runner(path: Path, threads: int) -> Run:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--trials", type=int, default=0, help="tune for so many first")
    args = parser.parse_args()

    path = Path("build", args.model, "step.onnx")
    if not path.exists():
        export(args.model, path)
    module = tw.from_onnx(path, dims=DIMS)
    db = path.with_suffix(".db") if args.trials else None
    if db:
        tw.tune(module, trials=args.trials, db=db, threads=args.threads)
    model = tw.build(module, db=db, threads=args.threads)

    empty = {
        info.name: np.zeros([0 if n == "past" else n for n in info.shape], info.dtype)
        for info in model.inputs[1:]
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer.encode(args.prompt)
    runners = {"Tilewright": model.run, "ONNX Runtime": onnxruntime_runner(path, model.threads)}
    tokens, rates = {}, {name: [] for name in runners}
    for _ in range(3):
        for name, run in runners.items():
            time.sleep(0.2)  # until the other's threads have stopped spinning
            start = time.perf_counter()
            tokens[name] = generate(run, empty, prompt, args.tokens)
            rates[name].append(args.tokens / (time.perf_counter() - start))
    print(tokenizer.decode(prompt + tokens["Tilewright"]), end="\n\n")
    for name, each in rates.items():
        print(f"{name}: {statistics.median(each):.1f} tokens/s on {model.threads} thread(s)")
    if tokens["Tilewright"] != tokens["ONNX Runtime"]:
        raise SystemExit("The tokens differ.")
    print("The tokens are the same.")


if __name__ == "__main__":
    main()
