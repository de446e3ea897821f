"""Checks each `ORTModelFor…` class of Optimum, on a small model with seeded random weights.

Each runs at two sizes, with and without bindings and `padding`, against ONNX Runtime.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import optimum.onnxruntime
import torch
import transformers as hf

import tilewright as tw
from benchmarks.clients.work import checked_error, expecting_builds

Inputs = Callable[[int, int], dict[str, Any]]  # from a batch and a length
_PATCHES = 12
_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_BERT = _LAYERS | {"intermediate_size": 64, "vocab_size": 99}
_VIT = _LAYERS | {"intermediate_size": 64, "image_size": 32, "patch_size": 8}
_WAV2VEC2 = _BERT | {"conv_dim": (16,) * 7, "num_conv_pos_embedding_groups": 2}
_ENDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_GPT2 = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 99} | _ENDS
_T5 = {"d_kv": 16, "d_ff": 64, "num_layers": 2, "num_heads": 2, "vocab_size": 99} | _ENDS


def _text(batch: int, tokens: int) -> dict[str, Any]:
    mask = (torch.arange(tokens) < tokens - torch.arange(batch)[:, None]).long()
    return {"input_ids": torch.randint(3, 99, mask.shape) * mask, "attention_mask": mask}


def _pairs(batch: int, tokens: int) -> dict[str, Any]:
    return (text := _text(batch, tokens)) | {"token_type_ids": text["input_ids"] % 2}


def _choices(batch: int, tokens: int) -> dict[str, Any]:
    return {name: x.view(batch, 2, -1) for name, x in _pairs(2 * batch, tokens).items()}


def _prompts(batch: int, tokens: int) -> dict[str, Any]:
    return {name: x.flip(1) for name, x in _text(batch, tokens).items()}


def _images(batch: int, _: int) -> dict[str, Any]:
    return {"pixel_values": torch.randn(batch, 3, 32, 32)}


def _captioned(batch: int, tokens: int) -> dict[str, Any]:
    return _text(batch, tokens) | _images(batch, tokens)


def _patches(batch: int, _: int) -> dict[str, Any]:
    mask = _text(batch, _PATCHES)["attention_mask"]
    return {"flattened_patches": torch.rand(batch, _PATCHES, 770) * 3, "attention_mask": mask}


def _audio(batch: int, length: int) -> dict[str, Any]:
    return {"input_values": torch.randn(batch, 1000 * length)}


def _spectra(batch: int, _: int) -> dict[str, Any]:
    return {"input_features": torch.randn(batch, 80, 3000)}


def _cases() -> Iterator[tuple[str, Any, Inputs]]:
    """Yield the end of each class's name, a model of `transformers` for it, and its inputs."""
    bert, wav2vec2 = partial(hf.BertConfig, **_BERT), partial(hf.Wav2Vec2Config, **_WAV2VEC2)
    yield "FeatureExtraction", hf.BertModel(bert()), _pairs
    for task in "MaskedLM", "QuestionAnswering", "SequenceClassification", "TokenClassification":
        yield task, getattr(hf, f"BertFor{task}")(bert()), _pairs
    yield "MultipleChoice", hf.BertForMultipleChoice(bert()), _choices
    yield "CustomTasks", hf.BertModel(bert()), _pairs
    yield "ImageClassification", hf.ViTForImageClassification(hf.ViTConfig(**_VIT)), _images
    clip = hf.CLIPConfig(text_config=_BERT | _ENDS, vision_config=_VIT)
    yield "ZeroShotImageClassification", hf.CLIPModel(clip), _captioned
    yield "SemanticSegmentation", hf.SegformerForSemanticSegmentation(hf.SegformerConfig()), _images
    swin = hf.Swin2SRConfig(image_size=32, embed_dim=16, depths=[2], num_heads=[2])
    yield "ImageToImage", hf.Swin2SRForImageSuperResolution(swin), _images
    yield "AudioClassification", hf.Wav2Vec2ForSequenceClassification(wav2vec2()), _audio
    yield "CTC", hf.Wav2Vec2ForCTC(wav2vec2()), _audio
    yield "AudioXVector", hf.Wav2Vec2ForXVector(wav2vec2()), _audio
    yield "AudioFrameClassification", hf.Wav2Vec2ForAudioFrameClassification(wav2vec2()), _audio
    yield "CausalLM", hf.GPT2LMHeadModel(hf.GPT2Config(**_GPT2)), _prompts
    yield "Seq2SeqLM", hf.T5ForConditionalGeneration(hf.T5Config(d_model=32, **_T5)), _text
    sides = {"layers": 2, "attention_heads": 2, "ffn_dim": 64}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()}
    whisper = hf.WhisperConfig(
        d_model=32, vocab_size=99, begin_suppress_tokens=None, **both, **_ENDS
    )
    yield "SpeechSeq2Seq", hf.WhisperForConditionalGeneration(whisper), _spectra
    joined = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(**_VIT), hf.GPT2Config(**_GPT2), **_ENDS
    )
    yield "Vision2Seq", hf.VisionEncoderDecoderModel(joined), _images
    pix2struct = hf.Pix2StructConfig(_T5 | {"hidden_size": 32}, _LAYERS | {"d_kv": 16, "d_ff": 64})
    yield "Pix2Struct", hf.Pix2StructForConditionalGeneration(pix2struct), _patches


def _results(kind: Any, folder: str, inputs: Inputs, binds: bool) -> tuple[list[Any], Any]:
    model, arrays, tokens = kind.from_pretrained(folder, use_io_binding=binds), [], []
    torch.manual_seed(0)
    for feed in inputs(1, 7), inputs(3, 12):
        if hasattr(model, "generate"):
            keep = {"return_dict_in_generate": True, "output_logits": True}
            result = model.generate(**feed, max_new_tokens=4, num_beams=2, **keep)
            arrays, tokens = [*arrays, *result.logits], [*tokens, result.sequences.tolist()]
        else:
            mask = feed.get("attention_mask", torch.ones(())).bool()  # of the positions to read
            outputs = model(**feed).values()
            arrays += (x[mask] if x.shape[:2] == mask.shape else x for x in outputs)
    return arrays, tokens


def _check(kind: Any, model: Any, inputs: Inputs) -> str:
    with tempfile.TemporaryDirectory() as original, tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(original)
        if kind is optimum.onnxruntime.ORTModelForPix2Struct:  # whose export reads its processor
            tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
            images = hf.Pix2StructImageProcessor(max_patches=_PATCHES)
            hf.Pix2StructProcessor(images, tokenizer).save_pretrained(original)
        is_custom = kind is optimum.onnxruntime.ORTModelForCustomTasks  # which cannot export
        exporter = optimum.onnxruntime.ORTModelForFeatureExtraction if is_custom else kind
        exporter.from_pretrained(original, export=True).save_pretrained(folder)
        expected = _results(kind, folder, inputs, binds=False)
        try:
            _results(kind, folder, inputs, binds=True)
            ways, note = (False, True), "Checked"
        except Exception as error:  # Optimum guesses some outputs' shapes wrongly
            ways, note = (False,), f"Fail on ONNX Runtime too: {str(error)[:60]}"
        with expecting_builds(), tw.patch_onnxruntime():
            found = [_results(kind, folder, inputs, binds) for binds in ways]
            with tw.patch_onnxruntime(padding="attention_mask"):
                found.append(_results(kind, folder, inputs, binds=False))
    return f"{max(checked_error(each, expected, 1e-4) for each in found):.0e} | {note}"


def checks() -> dict[str, Callable[[], str]]:
    torch.manual_seed(0)
    cases = ((f"ORTModelFor{task}", model, inputs) for task, model, inputs in _cases())
    return {n: partial(_check, getattr(optimum.onnxruntime, n), *rest) for n, *rest in cases}
