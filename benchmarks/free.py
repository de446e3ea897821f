"""One MiniLM build for every length and batch, beside ONNX Runtime and a build for one shape.

python -m benchmarks.free [TRIALS] [THREADS]
"""

import sys
import tempfile
from functools import partial

import tilewright as tw
from benchmarks.models import MODELS, example
from tilewright.bench.peers import open_peer, output_error
from tilewright.bench.timing import latencies

LENGTHS, BATCHES = (1, 13, 41, 128, 203, 509), (1, 2, 3, 8)


def _built(dims: dict, trials: int, threads: int) -> tw.Model:
    module = tw.from_onnx(MODELS["minilm"].path(), dims=dims)
    if not trials:
        return tw.build(module, threads=threads)
    with tempfile.TemporaryDirectory() as folder:
        print(tw.tune(module, trials=trials, db=f"{folder}/a.db", threads=threads), file=sys.stderr)
        return tw.build(module, db=f"{folder}/a.db", threads=threads)


def main(trials: int = 500, threads: int = 1) -> None:
    free = _built({"batch_size": (1, 8), "sequence_length": (1, 512)}, trials, threads)
    fixed = _built(MODELS["minilm"].dims, trials, threads)
    path, errors = str(MODELS["minilm"].path()), []

    def feeds(*shape: int) -> dict:
        return {info.name: example(info.name, shape) for info in free.inputs}

    def ratio(given: dict) -> str:
        ours, peer = partial(free.run, given), open_peer("onnxruntime", path, given, threads)
        errors.append(output_error(ours(), peer()))
        rounds = 2 if given["input_ids"].size > 500 else 4
        times = latencies({"ours": ours, "peer": peer}, rounds)
        return f"{times['peer'] / times['ours']:.2f}"

    print(f"| Tokens | {' | '.join(map(str, LENGTHS))} |\n|---|{'--:|' * len(LENGTHS)}")
    for batch in BATCHES:
        print(f"| Batch {batch} | {' | '.join(ratio(feeds(batch, n)) for n in LENGTHS)} |")
    builds = {"free": free, "fixed": fixed}
    times = latencies({name: partial(m.run, feeds(1, 128)) for name, m in builds.items()}, 9)
    print(
        f"Error: {max(errors):.0e}. Free over fixed, at 128: {times['free'] / times['fixed']:.3f}"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
