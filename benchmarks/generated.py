"""Clips and pretrained models that are generated, so that a benchmark downloads nothing."""

import json
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BYTES = {piece: n for n, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"])}


def write_clips(path: Path, count: int, letters_a_second: int, shrink: float) -> Path:
    """Of LibriSpeech's lengths: three in four from 12 to 17 s, and the others from 2 to 12 s."""
    draw, audio = np.random.default_rng(0), path.with_suffix(".wav")
    noise = draw.normal(0, 0.1, round(17 * max(shrink, 1) * 16_000))
    soundfile.write(audio, np.roll(noise, count), 16_000)  # so that a validation set is not the training audio
    lengths = np.where(draw.random(count) < 0.75, draw.uniform(12, 17, count), draw.uniform(2, 12, count)) * shrink
    with path.open("w") as file:
        for number, seconds in enumerate(lengths.round(2).tolist()):
            text = "".join(draw.choice(list("abcdefghijklmnopqrstuvwxyz"), 1 + int(letters_a_second * seconds)))
            row = {"id": str(number), "audio": str(audio), "start": 0, "duration": seconds, "text": text}
            file.write(json.dumps(row) + "\n")
    return path


def write_whisper(folder: Path, layers: int, width: int, classes: int, decoder_layers: int | None = None) -> Path:
    """With a tokenizer of single bytes, so that a letter stands for one of Whisper's tokens."""
    tokenizer = transformers.WhisperTokenizer(vocab=BYTES, merges=[])
    end, start, english, task, no_timestamps = range(256, 261)
    special = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": layers, "attention_heads": max(1, width // 64), "ffn_dim": 4 * width}
    both = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    both["decoder_layers"] = decoder_layers or layers
    config = transformers.WhisperConfig(vocab_size=classes, d_model=width, **both, **special)
    model = transformers.WhisperForConditionalGeneration(config)
    tokens = {
        "lang_to_id": {"<|en|>": english},
        "task_to_id": {"transcribe": task},
        "no_timestamps_token_id": no_timestamps,
    }
    model.generation_config = transformers.GenerationConfig(is_multilingual=True, **tokens, **special)
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor()):
        part.save_pretrained(folder)
    return folder


def write_parakeet(folder: Path, layers: int, width: int, classes: int) -> Path:
    """A TDT whose tokens are the letters, and pieces that no transcript has."""
    pieces = ["<unk>", "<pad>", *"▁abcdefghijklmnopqrstuvwxyz"]
    pieces += [f"x{number}" for number in range(classes - 1 - len(pieces))]
    backend = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend, unk_token="<unk>", pad_token="<pad>")
    tokenizer.add_tokens(["<blank>"], special_tokens=True)
    encoder = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    encoder["subsampling_conv_channels"] = width // 4
    tokens = {"vocab_size": classes, "blank_token_id": classes - 1, "pad_token_id": 1}
    config = transformers.ParakeetTDTConfig(encoder_config=encoder, decoder_hidden_size=width * 5 // 8, **tokens)
    transformers.AutoModelForTDT.from_config(config).save_pretrained(folder)
    transformers.ParakeetProcessor(transformers.ParakeetFeatureExtractor(), tokenizer).save_pretrained(folder)
    return folder


def write_language_model(folder: Path, layers: int, width: int, classes: int) -> Path:
    """Of Llama's architecture, stored in bf16."""
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_attention_heads": max(1, width // 128)}
    config = transformers.LlamaConfig(vocab_size=classes, num_hidden_layers=layers, tie_word_embeddings=True, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    transformers.GPT2Tokenizer(vocab=BYTES, merges=[]).save_pretrained(folder)
    return folder
