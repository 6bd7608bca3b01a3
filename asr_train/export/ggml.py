"""Writes a Whisper in the file format of whisper.cpp, and checks it there."""

import re
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from asr_train.core.errors import Disagreement
from asr_train.export.base import ExportRequest, require_close
from asr_train.export.whisper import StockWhisper, WhisperExporter, prompt_of
from asr_train.storage.files import read_json
from asr_train.storage.writing import write_json

FILE = "ggml-model.bin"
_MAGIC = 0x67676D6C
# ggml's numbers for a tensor's type, and for a file whose matrices are in 8 bits.
_FLOAT = 0
_HALF = 1
_Q8 = 8
_MOSTLY_Q8 = 2007
_SPACE = 220  # its token in each of OpenAI's vocabularies
_TOLERANCE = 0.5  # its matrices and much of its arithmetic are in half precision
# From transformers' names to OpenAI's, in this order.
_RENAMED = {
    r"^(encoder|decoder)\.embed_positions\.weight": r"\1.positional_embedding",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    "embed_tokens": "token_embedding",
    "layers": "blocks",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


class GgmlExporter(WhisperExporter):
    library = "whisper.cpp"
    runtime_module = "pywhispercpp"
    extra = "ggml"

    def convert(self, stock: StockWhisper, request: ExportRequest, folder: Path) -> float:
        _write_model(stock, folder / FILE, int8=False)
        difference = _compare(stock, folder / FILE)
        if request.options.int8:
            _write_model(stock, folder / FILE, int8=True)
        options = {"language": stock.language or "", "translate": stock.task == "translate"}
        if prompt_of(request):
            options |= {"initial_prompt": prompt_of(request), "carry_initial_prompt": True}
        write_json(folder / "transcribe_options.json", options)
        return difference


def _write_model(stock: StockWhisper, path: Path, int8: bool) -> None:
    with path.open("wb") as file:
        _write_header(file, stock, _MOSTLY_Q8 if int8 else _HALF)
        for name, weight in stock.network.model.state_dict().items():
            _write_tensor(file, name, weight, int8)


def _write_numbers(file: BinaryIO, *numbers: int) -> None:
    file.write(struct.pack(f"<{len(numbers)}i", *numbers))


def _write_header(file: BinaryIO, stock: StockWhisper, kind: int) -> None:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    config = stock.network.config
    filters = np.asarray(stock.extractor.mel_filters, "<f4").T
    _write_numbers(file, _MAGIC, config.vocab_size)
    _write_numbers(file, config.max_source_positions, config.d_model)
    _write_numbers(file, config.encoder_attention_heads, config.encoder_layers)
    _write_numbers(file, config.max_target_positions, config.d_model)
    _write_numbers(file, config.decoder_attention_heads, config.decoder_layers)
    _write_numbers(file, config.num_mel_bins, kind)
    _write_numbers(file, *filters.shape)
    file.write(filters.tobytes())
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = read_json(stock.folder / "vocab.json")
    pieces = sorted(vocabulary, key=vocabulary.get)[: config.eos_token_id]  # whisper.cpp adds the special tokens
    _write_numbers(file, len(pieces))
    for piece in pieces:
        _write_numbers(file, len(piece))
        file.write(bytes(byte_of[character] for character in piece))


def _write_tensor(file: BinaryIO, name: str, weight: Tensor, int8: bool) -> None:
    for old, new in _RENAMED.items():
        name = re.sub(old, new, name)
    is_half = weight.dim() > 1 and not name.endswith("positional_embedding")
    kind = _HALF if is_half else _FLOAT
    if int8 and is_half and weight.dim() == 2:
        kind = _Q8
    if re.search(r"conv\d\.bias", name):
        weight = weight[:, None]
    _write_numbers(file, weight.dim(), len(name), kind, *reversed(weight.shape))
    file.write(name.encode())
    values = weight.detach().numpy()
    file.write(_in_8_bits(values) if kind == _Q8 else values.astype("<f2" if is_half else "<f4").tobytes())


def _in_8_bits(matrix: np.ndarray) -> bytes:
    """Each block of 32 weights follows its scale."""
    blocks = matrix.reshape(-1, 32)
    stored = np.empty(len(blocks), [("scale", "<f2"), ("levels", "i1", 32)])
    scales = np.abs(blocks).max(1).clip(1e-12) / 127
    stored["scale"] = scales
    stored["levels"] = (blocks / scales[:, None]).round()
    return stored.tobytes()


def _compare(stock: StockWhisper, path: Path) -> float:
    """Compares the probabilities of the tokens that whisper.cpp writes, since it tells no others."""
    import _pywhispercpp as runtime

    runtime.whisper_log_set(lambda *_: None)
    parameters = runtime.whisper_context_default_params()
    parameters.flash_attn = False  # as in transcribe.py
    context = runtime.whisper_init_from_file_with_params(str(path), parameters)
    try:
        settings = runtime.whisper_full_default_params(runtime.whisper_sampling_strategy.WHISPER_SAMPLING_GREEDY)
        settings.language = "en"
        settings.no_timestamps = True
        settings.single_segment = True
        settings.max_tokens = 8
        settings.temperature_inc = 0
        settings.no_speech_thold = 2
        settings.print_progress = False
        settings.n_threads = torch.get_num_threads()
        runtime.whisper_full(context, settings, stock.signal, len(stock.signal))
        count = 0
        if runtime.whisper_full_n_segments(context):
            count = runtime.whisper_full_n_tokens(context, 0)
        written = [runtime.whisper_full_get_token_data(context, 0, place) for place in range(count)]
    finally:
        runtime.whisper_free(context)
        runtime.whisper_log_set(None)
    tokens = [each.id for each in written]
    if not tokens:
        raise Disagreement("whisper.cpp writes nothing with the export, so it was not kept.")
    logits = stock.logits(tokens)
    logits[0, [_SPACE, -1]] = -torch.inf  # whisper.cpp starts with neither
    ours = logits.log_softmax(1)[range(len(tokens)), tokens]
    return require_close(ours, torch.tensor([each.plog for each in written]), _TOLERANCE)
