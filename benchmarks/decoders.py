"""The decoders that `benchmarks.generation` times, as the usual tools write them.

Plain exports need `optimum-cli`, which pins an older `transformers`, so install it in an
environment of its own. The others need `onnxruntime-genai` and `onnx-ir`, and llama.cpp's files
need `gguf`.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.models import FOLDER

SMOLLM2, DISTILGPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


@dataclass(frozen=True)
class Decoder:
    name: str
    repo: str
    write: Callable[[str, Path], None]
    is_packed: bool = False

    def path(self) -> Path:
        if not (folder := FOLDER / self.name).exists():
            FOLDER.mkdir(parents=True, exist_ok=True)
            self.write(self.repo, draft := Path(tempfile.mkdtemp(dir=FOLDER)))
            draft.rename(folder)
        return folder / "model.onnx"

    def first_feed(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        """Return all the inputs for a prompt with an empty past."""
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.repo)
        past = np.zeros((len(ids), config.num_key_value_heads, 0, config.head_dim), np.float32)
        mask = np.ones_like(ids)
        rows = {"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(axis=1) - 1}
        inputs = onnx.load(self.path(), load_external_data=False).graph.input
        return {each.name: rows.get(each.name, past) for each in inputs}


def cut_to_last_logits(source: Path, keeps_cache: bool = False) -> Path:
    """Return a file that gives only the last logits, with their slice before the head."""
    if (path := source.with_name(f"last-logits{'-and-cache' * keeps_cache}.onnx")).exists():
        return path
    model = onnx.load(source, load_external_data=False)  # The two files share those.
    graph, helper = model.graph, onnx.helper
    place, head = next((n, x) for n, x in enumerate(graph.node) if "logits" in x.output)
    bounds = {"last/starts": -1, "last/ends": np.iinfo(np.int64).max, "last/axes": 1}
    for name, value in bounds.items():
        graph.initializer.append(onnx.numpy_helper.from_array(np.int64([value]), name))
    last = helper.make_node("Slice", [head.input[0], *bounds], ["last"], "last")
    head.input[0] = "last"
    graph.node.insert(place, last)
    if not keeps_cache:
        del graph.output[1:]
    graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, draft := path.with_suffix(".part"))
    return draft.rename(path)


def _by_optimum(repo: str, folder: Path) -> None:
    command = "optimum-cli", "export", "onnx", "--task", "text-generation-with-past"
    subprocess.run([*command, "--model", repo, folder], check=True)


def _by_builder(repo: str, folder: Path, precision: str) -> None:
    options = ["hf_token=false"]
    if precision == "int4":
        options += "int4_accuracy_level=4", "int4_op_types_to_quantize=MatMul/Gather"
        options += ["shared_embeddings=true"]
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-e", "cpu"]
    command += "--cache_dir", str(FOLDER / "downloads")  # Its default is in the current folder.
    flags = "-m", repo, "-o", folder, "-p", precision, "--extra_options", *options
    subprocess.run([*command, *flags], check=True)


def _by_quantizer(repo: str, folder: Path) -> None:
    """Quantise the plain export. The quantiser passes over `Gemm`, so those become `MatMul`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model, nodes = onnx.load(DECODERS["distilgpt2-plain"].path()), []
    for node in model.graph.node:
        if node.op_type == "Gemm":
            (x, weight, bias), product = node.input, f"{node.name}/product"
            nodes.append(onnx.helper.make_node("MatMul", [x, weight], [product], product))
            nodes.append(onnx.helper.make_node("Add", [product, bias], node.output, node.name))
        else:
            nodes.append(node)
    model.graph.CopyFrom(
        onnx.helper.make_graph(
            nodes, "decoder", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, folder / "model.onnx")


def gguf_twin(repo: str) -> Path:
    """Return a file of the same sizes for llama.cpp, all in Q4_0. Its weights are random."""
    import gguf
    import transformers

    if (path := FOLDER / f"{repo.rpartition('/')[2]}-q4_0.gguf").exists():
        return path
    config, random = transformers.AutoConfig.from_pretrained(repo), np.random.default_rng(0)
    is_llama, width = config.model_type == "llama", config.hidden_size
    heads, hidden = config.num_attention_heads, config.intermediate_size if is_llama else 4 * width
    shared = config.num_key_value_heads if is_llama else heads
    writer = gguf.GGUFWriter(draft := path.with_suffix(".part"), config.model_type)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared)
    (writer.add_layer_norm_rms_eps if is_llama else writer.add_layer_norm_eps)(1e-5)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    layer = {"attn_norm": (width,), "ffn_norm": (width,), "attn_output": (width, width)}
    layer |= {"ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    if is_llama:
        layer |= dict.fromkeys(("attn_k", "attn_v"), (width // heads * shared, width))
        layer |= {"attn_q": (width, width), "ffn_gate": (hidden, width)}
    else:
        layer["attn_qkv"] = 3 * width, width
        writer.add_tensor("position_embd.weight", np.zeros((config.n_positions, width), "float32"))
    shapes = {f"blk.{n}.{k}": v for n in range(config.num_hidden_layers) for k, v in layer.items()}
    shapes |= {"output_norm": (width,), "token_embd": (config.vocab_size, width)}
    for name, shape in shapes.items():
        values, kind = random.normal(0, 0.02, shape).astype("float32"), gguf.GGMLQuantizationType
        if len(shape) == 2:
            packed = gguf.quants.quantize(values, kind.Q4_0)
            writer.add_tensor(f"{name}.weight", packed, raw_dtype=kind.Q4_0)
        else:
            writer.add_tensor(f"{name}.weight", values + 1)
        if not is_llama and name != "token_embd":
            writer.add_tensor(f"{name}.bias", np.zeros(shape[0], "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return draft.rename(path)


_DECODERS = (
    Decoder("smollm2-plain", SMOLLM2, _by_optimum),
    Decoder("smollm2-gqa", SMOLLM2, partial(_by_builder, precision="fp32")),
    Decoder("smollm2-int4", SMOLLM2, partial(_by_builder, precision="int4"), is_packed=True),
    Decoder("distilgpt2-plain", DISTILGPT2, _by_optimum),
    Decoder("distilgpt2-int4", DISTILGPT2, _by_quantizer, is_packed=True),
)
DECODERS = {decoder.name: decoder for decoder in _DECODERS}
