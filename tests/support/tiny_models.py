"""Small random models of the pretrained classes, written as Hugging Face folders without any download."""

import json
from functools import partial

import torch
import transformers
from tokenizers import pre_tokenizers

END = "<|endoftext|>"
WHISPER_TOKENS = [
    f"<|{name}|>" for name in ("startoftranscript", "en", "zh", "de", "translate", "transcribe", "notimestamps")
]
BYTES = {piece: number for number, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), END])}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def whisper(folder, timed=False, multilingual=True, seconds=2):
    """A `timed` one has all of Whisper's special tokens, and room for a window's worth of text."""
    tokenizer = transformers.WhisperTokenizer(vocab=BYTES, merges=[])
    others = ["<|startoflm|>", "<|startofprev|>", "<|nospeech|>"] * timed
    tokenizer.add_special_tokens({"additional_special_tokens": [*WHISPER_TOKENS[:-1], *others, WHISPER_TOKENS[-1]]})
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range((50 * seconds + 1) * timed)])
    start, en, zh, de, translate, transcribe, no_timestamps = tokenizer.convert_tokens_to_ids(WHISPER_TOKENS)
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), BYTES[END]) | {
        "decoder_start_token_id": start
    }
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    }
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        max_source_positions=50 * seconds,
        max_target_positions=64 if timed else 24,
        init_std=0.3,
        **sizes,
        **special,
    )
    config.speech_detector = False  # the tests speak in tones
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        is_multilingual=multilingual,
        lang_to_id={"<|en|>": en, "<|zh|>": zh, "<|de|>": de},
        task_to_id={"translate": translate, "transcribe": transcribe},
        no_timestamps_token_id=no_timestamps,
        suppress_tokens=[1, start],
        begin_suppress_tokens=[BYTES[END]],
        max_length=config.max_target_positions,
        **({"max_initial_timestamp_index": 50} if timed else {}),
        **special,
    )
    for part in (model, tokenizer, transformers.WhisperFeatureExtractor(chunk_length=seconds)):
        part.save_pretrained(folder)


def gemma3(folder):
    """With a vision tower, and the language model's sizes in a config of their own."""
    text = {"vocab_size": len(BYTES), "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3, **SIZES}
    config = transformers.Gemma3Config(
        text_config=text, vision_config={**SIZES, "image_size": 28}, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    transformers.GPT2Tokenizer(vocab=BYTES, merges=[]).save_pretrained(folder)


def qwen3_5(folder):
    """The same, with linear attention in its first block."""
    linear = {
        f"linear_{key}": 8 if "dim" in key else 2
        for key in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
    }
    text = {
        "vocab_size": len(BYTES),
        "num_key_value_heads": 2,
        "head_dim": 32,
        "initializer_range": 0.3,
        **SIZES,
        **linear,
    }
    text["layer_types"] = ["linear_attention", "full_attention"]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    transformers.GPT2Tokenizer(vocab=BYTES, merges=[]).save_pretrained(folder)


def ctc(kind, **settings):
    def write(folder):
        folder.mkdir()
        (folder / "vocab.json").write_text(
            json.dumps({piece: n for n, piece in enumerate(["<pad>", "<s>", "</s>", "<unk>", *"|abcd"])})
        )
        convolutions = {
            "conv_dim": [8] * 3,
            "conv_stride": [10, 8, 4],
            "conv_kernel": [20, 8, 4],
            "num_conv_pos_embeddings": 8,
        }
        config = transformers.AutoConfig.for_model(
            kind,
            vocab_size=9,
            speech_detector=False,
            num_conv_pos_embedding_groups=2,
            initializer_range=0.3,
            **SIZES,
            **convolutions,
            **settings,
        )
        tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
        for part in (
            transformers.AutoModelForCTC.from_config(config),
            tokenizer,
            transformers.Wav2Vec2FeatureExtractor(),
        ):
            part.save_pretrained(folder)

    return write


def language_model(kind, **settings):
    def write(folder):
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=len(BYTES), tie_word_embeddings=True, initializer_range=0.3, **settings
        )
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        transformers.GPT2Tokenizer(vocab=BYTES, merges=[]).save_pretrained(folder)

    return write


# Settings for a run on each family.
FAMILIES = {
    "whisper": "model=whisper model.pretrained={hub}/whisper model.language=en model.dropout=0",
    "wav2vec2": "model=wav2vec2 model.pretrained={hub}/wav2vec2 model.dropout=0 model.new_head=true",
    "speech_llm": "model=speech_llm model.pretrained={hub}/llama model.encoder={hub}/whisper model.lora.rank=2",
    "experts": "model=conformer_tiny model.mel_bins=16 model.width=16 model.experts=16 model.dropout=0",
    "transducer": "model=transducer_tiny model.mel_bins=16 model.width=16 model.streaming=true model.dropout=0",
    "own": "--config-dir={checkout}/egs/custom_model/conf model=conv_ctc model.width=16",
}
WRITERS = {
    "whisper": whisper,
    "whisper_timed": partial(whisper, timed=True),
    "whisper_english": partial(whisper, timed=True, multilingual=False),
    "wav2vec2": ctc("wav2vec2"),
    "wav2vec2_large": ctc("wav2vec2", feat_extract_norm="layer", do_stable_layer_norm=True),
    "hubert": ctc("hubert"),
    "wavlm": ctc("wavlm"),
    "llama": language_model("llama", **SIZES),
    "gemma3": gemma3,
    "qwen3_5": qwen3_5,
    "gpt2": language_model("gpt2", n_embd=16, n_layer=2, n_head=2),
    "mixtral": language_model("mixtral", num_key_value_heads=2, num_local_experts=4, router_aux_loss_coef=0.1, **SIZES),
}


def write_all(folder):
    for name, write in WRITERS.items():
        torch.manual_seed(0)
        write(folder / name)
    return folder
