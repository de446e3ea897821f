"""A streaming chat with SmolLM2-135M-Instruct in 4 bits. The model keeps its own cache.

    pip install onnxruntime-genai onnx-ir torch transformers "tokenizers<1"
    python examples/generate.py ["A first message"]

The first run has ONNX Runtime's model builder write the ONNX file, and builds it.
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import tilewright as tw

REPO, FOLDER = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("build/smollm2")
PIECE, CONTEXT, LONGEST_ANSWER = 256, 4096, 300  # in tokens
TEMPERATURE, CANDIDATES = 0.3, 40
REPETITION_PENALTY = 0.7  # off a token's score for each use, or so small a model talks in circles


def chat_model() -> tw.Model:
    if not (FOLDER / "model.onnx").exists():
        builder = sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", REPO, "-e", "cpu"
        options = "int4_accuracy_level=4", "int4_op_types_to_quantize=MatMul/Gather"
        options += "shared_embeddings=true", "hf_token=false"
        flags = "-p", "int4", "-o", FOLDER, "-c", FOLDER / "downloads", "--extra_options"
        subprocess.run([*builder, *flags, *options], check=True, stdout=sys.stderr)
    if not (FOLDER / "model.tw").exists():
        dims = {"sequence_length": (1, PIECE), "past_sequence_length": (0, CONTEXT)}
        state = {"past_key_values.*": "present.*"}
        module = tw.from_onnx(FOLDER / "model.onnx", dims=dims, state=state)
        tw.build(module).save(FOLDER / "model.tw")
    return tw.load(FOLDER / "model.tw")


def read(model: tw.Model, state: tw.State, tokens: list[int]) -> np.ndarray:
    """Add tokens to the state, and return the scores of the one that follows them."""
    for start in range(0, len(tokens), PIECE):
        ids = np.array([tokens[start : start + PIECE]])
        mask = np.ones((1, state.length + ids.size), np.int64)
        (logits,) = model.run({"input_ids": ids, "attention_mask": mask}, state=state)
    return logits[0, -1]


def answer(model: tw.Model, state: tw.State, prompt: list[int], stop: int) -> Iterator[int]:
    scores, random = read(model, state, prompt), np.random.default_rng()
    uses = np.zeros_like(scores)
    for _ in range(LONGEST_ANSWER):
        scores -= REPETITION_PENALTY * uses
        best = np.argpartition(scores, -CANDIDATES)[-CANDIDATES:]
        token = int(best[np.argmax(scores[best] / TEMPERATURE + random.gumbel(size=CANDIDATES))])
        if token == stop:
            break
        yield token
        uses[token] += 1
        scores = read(model, state, [token])
    read(model, state, [stop])


def messages() -> Iterator[str]:
    yield from sys.argv[1:]
    while print("> ", end="", flush=True) or (line := sys.stdin.readline()):
        yield line.strip()


def main() -> None:
    model, tokenizer = chat_model(), Tokenizer.from_file(str(FOLDER / "tokenizer.json"))
    state, stop = model.new_state(), tokenizer.token_to_id("<|im_end|>")
    system = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>"
    read(model, state, tokenizer.encode(system).ids)
    beginning = state.length
    for message in messages():
        turn = f"\n<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"
        prompt = tokenizer.encode(turn).ids[-CONTEXT // 2 :]
        if state.length + len(prompt) + LONGEST_ANSWER > CONTEXT:
            state.truncate(beginning)  # the model forgets the conversation
        text, count, start = DecodeStream(), 0, time.perf_counter()
        for token in answer(model, state, prompt, stop):
            print(text.step(tokenizer, token) or "", end="", flush=True)
            count += 1
        print(f"\n[{count / (time.perf_counter() - start):.0f} tokens/s]")


if __name__ == "__main__":
    main()
