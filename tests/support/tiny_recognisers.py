"""A small random model of each architecture that `model=pretrained` is tried on, as a Hugging Face folder.

The processors are transformers' own. Their vocabularies and chat templates are made up here.
"""

import base64
import json
from functools import partial

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from tests.support import tiny_models
from tests.support.tiny_models import BYTES, SIZES

WIDE = {"initializer_range": 0.2}  # so that outputs depend on inputs, and a leak shows
TEXT = {**SIZES, **WIDE, "num_key_value_heads": 2, "head_dim": 8}
FAST_CONFORMER = {**SIZES, **WIDE, "num_hidden_layers": 3, "num_mel_bins": 16, "subsampling_conv_channels": 4}
OVER_SAMPLES = {"conv_dim": [8] * 3, "conv_stride": [10, 8, 4], "conv_kernel": [20, 8, 4], "num_conv_pos_embeddings": 8}
PIECES = ["<unk>", "<pad>", "</s>", *"▁abcd", "▁a", "▁b", "ab", "cd"]
MERGES = [("▁", "a"), ("▁", "b"), ("a", "b"), ("c", "d")]
CHAT = (
    "{%- for message in messages -%}<|im_start|>{{ message.role }}:{%- for part in message.content -%}"
    "{%- if part.type == 'audio' -%}AUDIO{%- else -%}{{ part.text or part.language }}{%- endif -%}{%- endfor -%}"
    "<|im_end|>{%- endfor -%}{%- if add_generation_prompt -%}<|im_start|>assistant:{%- endif -%}"
)


def pieces(kind=None, special=(), **named):
    model = tokenizers.models.BPE({piece: n for n, piece in enumerate(PIECES)}, MERGES, unk_token="<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    named = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "</s>"} | named
    tokenizer = (kind or transformers.TokenizersBackend)(tokenizer_object=backend, **named)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def chat_bytes(*special, **named):
    tokenizer = transformers.Qwen2Tokenizer(vocab=BYTES, merges=[], eos_token="<|im_end|>", **named)
    tokenizer.add_tokens(["<|im_start|>", *special], special_tokens=True)
    return tokenizer


def save(folder, auto_class, config, processor, sharpness=5, **generation):
    model = getattr(transformers, auto_class).from_config(config)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm1d):
            module.running_mean.normal_(0, 0.1)
            module.running_var.uniform_(0.5, 2)
    if joint := getattr(model, "joint", None):  # or it would write one token without end
        joint.head.weight.data *= sharpness
        model.decoder.embedding.weight.data *= 2 * sharpness
        joint.head.bias.data[config.blank_token_id] += 2
        joint.head.bias.data[config.vocab_size : config.vocab_size + 1] -= 8
    if head := getattr(joint, "head", None) or getattr(model, "ctc_head", None):  # no real model writes these
        head.bias.data[
            [token for token in range(3) if token != getattr(config, "blank_token_id", config.pad_token_id)]
        ] -= 20
    if generation:
        model.generation_config.update(**generation)
    model.config.speech_detector = False  # the tests speak in tones
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def parakeet_ctc(folder, bins=16, **encoder):
    tokenizer = pieces(transformers.ParakeetTokenizer, pad_token="<ctc>")
    config = transformers.ParakeetCTCConfig(
        encoder_config=FAST_CONFORMER | {"num_mel_bins": bins} | encoder,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
    )
    extractor = transformers.ParakeetFeatureExtractor(feature_size=bins)
    save(folder, "AutoModelForCTC", config, transformers.ParakeetProcessor(extractor, tokenizer))


def parakeet_transducer(folder, kind, bins=16, sharpness=5, **encoder):
    tokenizer = pieces(transformers.ParakeetTokenizer, ["<blank>"], eos_token=None)
    size, durations = len(tokenizer), 5 * (kind == "tdt")
    config = transformers.AutoConfig.for_model(
        f"parakeet_{kind}",
        encoder_config=FAST_CONFORMER | {"num_mel_bins": bins} | encoder,
        vocab_size=size,
        blank_token_id=size - 1,
        pad_token_id=1,
        decoder_hidden_size=16,
        max_symbols_per_step=4,
    )
    processor = transformers.ParakeetProcessor(
        transformers.ParakeetFeatureExtractor(bins), tokenizer, decoder_type=kind
    )
    generation = {"decoder_start_token_id": size - 1, "suppress_tokens": list(range(size, size + durations)) or None}
    save(folder, f"AutoModelFor{kind.upper()}", config, processor, sharpness, **generation)


def granite(folder):
    tokenizer = pieces(transformers.ParakeetTokenizer, pad_token="<unk>")
    encoder = {**TEXT, "num_hidden_layers": 4, "num_mel_bins": 16, "context_size": 8, "vocab_size": len(tokenizer)}
    config = transformers.GraniteSpeech5CTCConfig(encoder_config=encoder, vocab_size=len(tokenizer))
    processor = transformers.GraniteSpeech5Processor(transformers.GraniteSpeech5FeatureExtractor(16), tokenizer)
    save(folder, "AutoModelForCTC", config, processor)


def lasr(folder):
    tokenizer = pieces(transformers.ParakeetTokenizer)
    config = transformers.LasrCTCConfig(
        encoder_config=FAST_CONFORMER | {"conv_kernel_size": 5}, vocab_size=len(tokenizer), pad_token_id=1
    )
    save(
        folder, "AutoModelForCTC", config, transformers.LasrProcessor(transformers.LasrFeatureExtractor(16), tokenizer)
    )


def letters(folder, vocabulary=None, **options):
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps(vocabulary or alphabet("abcd")))
    return transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **options)


def alphabet(characters):
    return {piece: n for n, piece in enumerate(["<pad>", "<s>", "</s>", "<unk>", "|", *characters])}


def w2v_bert(folder, with_head=True):
    config = transformers.Wav2Vec2BertConfig(
        **SIZES, **WIDE, vocab_size=9 if with_head else None, feature_projection_input_dim=32
    )
    extractor = transformers.SeamlessM4TFeatureExtractor(16, num_mel_bins=16)
    if with_head:
        save(folder, "AutoModelForCTC", config, transformers.Wav2Vec2BertProcessor(extractor, letters(folder)))
    else:
        save(folder, "AutoModel", config, extractor)


def mms(folder):
    """With adapters for English, and for a language whose letters are others and in another order."""
    tiny_models.ctc("wav2vec2", feat_extract_norm="layer", do_stable_layer_norm=True, adapter_attn_dim=4)(folder)
    vocabularies = {"eng": alphabet("abcd"), "fas": alphabet("سdcba")}
    letters(folder, vocabularies, target_lang="eng").save_pretrained(folder)
    weights = transformers.AutoModelForCTC.from_pretrained(folder).state_dict()
    adapter = {name: each for name, each in weights.items() if "adapter_layer" in name or "lm_head" in name}
    save_file(adapter, folder / "adapter.eng.safetensors")
    sizes = {name: (10, *each.shape[1:]) if "lm_head" in name else each.shape for name, each in adapter.items()}
    save_file({name: 0.3 * torch.randn(size) for name, size in sizes.items()}, folder / "adapter.fas.safetensors")


def moonshine(folder):
    tokenizer = pieces()
    sizes = {
        f"{side}_num_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("hidden_layers", "attention_heads", "key_value_heads")
    }
    special = {"pad_token_id": 1, "decoder_start_token_id": 1, "eos_token_id": 2}
    config = transformers.MoonshineConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        partial_rotary_factor=0.5,
        **WIDE,
        **sizes,
        **special,
    )
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    save(folder, "AutoModelForSpeechSeq2Seq", config, transformers.Wav2Vec2Processor(extractor, tokenizer))


def canary(folder):
    tokenizer = pieces(special=["<|start|>", "<|en|>", "<|de|>"])
    special = {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2, "bos_token_id": len(PIECES)}
    config = transformers.CanaryConfig(
        encoder_config={"model_type": "parakeet_encoder", **FAST_CONFORMER},
        decoder_config=TEXT | special,
        decoder_start_token_id=len(PIECES),
        **special,
        **WIDE,
    )
    template = "<|start|>{%- set asked = messages[0].content[1] -%}<|{{ asked.source_language }}|>"
    processor = transformers.CanaryProcessor(transformers.ParakeetFeatureExtractor(16), tokenizer, template)
    save(folder, "AutoModelForSpeechSeq2Seq", config, processor)


def cohere_asr(folder):
    asked = "startofcontext startoftranscript emo:undefined en pnc noitn notimestamp nodiarize"
    tokenizer = pieces(special=[f"<|{each}|>" for each in asked.split()])
    config = transformers.CohereAsrConfig(
        encoder_config=FAST_CONFORMER | {"num_attention_heads": 2},
        vocab_size=len(tokenizer),
        pad_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=PIECES.index("▁"),
        **TEXT,
    )
    processor = transformers.CohereAsrProcessor(transformers.CohereAsrFeatureExtractor(16), tokenizer)
    save(folder, "AutoModelForSpeechSeq2Seq", config, processor)


def moonshine_streaming(folder):
    tokenizer, encoder = pieces(), SIZES | {"num_key_value_heads": 2, "sliding_windows": [[16, 4], [16, 0]]}
    config = transformers.MoonshineStreamingConfig(
        encoder_config=encoder,
        vocab_size=len(tokenizer),
        pad_token_id=1,
        decoder_start_token_id=1,
        num_key_value_heads=2,
        **SIZES,
    )
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False, return_attention_mask=True)
    save(folder, "AutoModelForSpeechSeq2Seq", config, transformers.MoonshineStreamingProcessor(extractor, tokenizer))


def speech_to_text(folder):
    tokenizer, sizes = pieces(), {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.Speech2TextConfig(
        vocab_size=len(tokenizer),
        d_model=16,
        conv_channels=16,
        input_feat_per_channel=16,
        init_std=0.2,
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()},
    )
    processor = transformers.Speech2TextProcessor(
        transformers.Speech2TextFeatureExtractor(16, num_mel_bins=16), tokenizer
    )
    save(folder, "AutoModelForSpeechSeq2Seq", config, processor)


def audio_llm(folder, model_type, processor, audio, text_type="qwen3", auto="AutoModelForSpeechSeq2Seq", **others):
    tokenizer = processor.tokenizer
    text = {"model_type": text_type, "vocab_size": len(tokenizer), "max_position_embeddings": 2048, **TEXT}
    config = transformers.AutoConfig.for_model(
        model_type, audio_config=audio | WIDE, text_config=text, audio_token_id=processor.audio_token_id, **others
    )
    ends = [tokenizer.eos_token_id] + [BYTES[tiny_models.END]] * (model_type != "voxtral")
    save(folder, auto, config, processor, eos_token_id=ends, pad_token_id=ends[0])


def qwen3_asr(folder):
    named = {"audio_token": "<|audio|>", "audio_bos_token": "<|from|>", "audio_eos_token": "<|to|>"}
    tokenizer = chat_bytes(**named)
    tokenizer.add_tokens(["<asr_text>"])
    template = CHAT.replace("AUDIO", "<|from|><|audio|><|to|>")
    processor = transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(16), tokenizer, template)
    sizes = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 16, "output_dim": 16}
    audio = {"num_mel_bins": 16, "downsample_hidden_size": 4, **sizes}
    audio_llm(folder, "qwen3_asr", processor, audio, pad_token_id=0, eos_token_id=0, **WIDE)


def fun_asr_nano(folder):
    extractor, template = transformers.FunAsrNanoFeatureExtractor(16), CHAT.replace("AUDIO", "<|audio|>")
    processor = transformers.FunAsrNanoProcessor(extractor, chat_bytes("<|audio|>"), template, "<|audio|>")
    audio = {**SIZES, "num_hidden_layers": 3, "num_timestamp_prediction_layers": 1, "num_mel_bins": 16}
    adaptor = SIZES | {"intermediate_size": 4, "projector_hidden_size": 16}
    audio_llm(folder, "fun_asr_nano", processor, audio, adaptor_config=adaptor, **WIDE)


def like_whisper(folder, model_type, processor_class, text_type):
    extractor, template = transformers.WhisperFeatureExtractor(16), CHAT.replace("AUDIO", "<|audio|>")
    processor = getattr(transformers, processor_class)(extractor, chat_bytes("<|audio|>"), template, "<|audio|>")
    audio = {**SIZES, "intermediate_size": 64, "num_mel_bins": 16}
    audio_llm(folder, model_type, processor, audio, text_type, "AutoModelForSeq2SeqLM")


def voxtral(folder):
    pytest.importorskip("mistral_common")
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    controls = {each["rank"]: each["token_str"] for each in Tekkenizer.DEPRECATED_SPECIAL_TOKENS}
    controls |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    tekken = {
        "config": {
            "pattern": r" ?\S+|\s+",
            "default_vocab_size": 296,
            "default_num_special_tokens": 40,
            "version": "v7",
        },
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)
        ],
        "special_tokens": [{"rank": n, "token_str": controls.get(n, f"<{n}>"), "is_control": True} for n in range(40)],
        "audio": {
            "sampling_rate": 16_000,
            "frame_rate": 12.5,
            "chunk_length_s": 30.0,
            "audio_encoding_config": {"num_mel_bins": 16, "hop_length": 160, "window_size": 400},
        },
    }
    (source := folder.with_name("tekken")).mkdir(parents=True)
    (source / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = transformers.MistralCommonBackend(source / "tekken.json")
    processor = transformers.VoxtralProcessor(transformers.WhisperFeatureExtractor(16), tokenizer)
    audio = {**SIZES, "num_hidden_layers": 1, "intermediate_size": 64, "num_mel_bins": 16}
    audio_llm(folder, "voxtral", processor, audio, "llama")


def nemotron(folder, is_multilingual=False, bins=16, sharpness=5, **encoder):
    """The multilingual one has a language's tag among its tokens, and other latencies, as the published one has."""
    tokenizer = pieces(transformers.ParakeetTokenizer, ["<en-US>"] * is_multilingual + ["<blank>"], eos_token=None)
    size = len(tokenizer)
    lookaheads = [3, 0, 6, 13] if is_multilingual else [13, 6, 1, 0]
    shape = {"num_mel_bins": bins, "sliding_window": 16, "default_num_lookahead_tokens": lookaheads[0]}
    config = transformers.AutoConfig.for_model(
        "nemotron3_5_asr" if is_multilingual else "nemotron_asr_streaming",
        encoder_config=FAST_CONFORMER | shape | {"scale_input": False} | encoder,
        vocab_size=size,
        blank_token_id=size - 1,
        pad_token_id=1,
        decoder_hidden_size=16,
        **{"prompt_intermediate_size": 64, "initializer_range": 0.2} if is_multilingual else {},
    )
    extractor = transformers.NemotronAsrStreamingFeatureExtractor(bins)
    kind = transformers.PROCESSOR_MAPPING[type(config)]
    processor = kind(extractor, tokenizer, supported_num_lookahead_tokens=lookaheads)
    save(folder, "AutoModelForRNNT", config, processor, sharpness, decoder_start_token_id=size - 1)


def omniasr_ctc(folder):
    tokenizer = pieces(transformers.ParakeetTokenizer, pad_token="<unk>")
    config = transformers.OmniASRCTCConfig(audio_config=SIZES | WIDE | OVER_SAMPLES, vocab_size=len(tokenizer), **WIDE)
    save(
        folder,
        "AutoModelForCTC",
        config,
        transformers.OmniASRCTCProcessor(transformers.OmniASRFeatureExtractor(), tokenizer),
    )


def omniasr(folder):
    shape = {key: OVER_SAMPLES[key] for key in ("conv_kernel", "conv_stride")}
    parts = (
        transformers.OmniASRFeatureExtractor(),
        chat_bytes("<|audio|>", "<|lang:eng_latn|>"),
        CHAT.replace("AUDIO", "<|audio|>"),
    )
    audio_llm(
        folder,
        "omniasr",
        transformers.OmniASRProcessor(*parts, "<|audio|>", **shape),
        SIZES | OVER_SAMPLES,
        "llama",
        **WIDE,
    )


def speecht5(folder):
    tokenizer, sizes = pieces(), {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sides = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
    config = transformers.SpeechT5Config(vocab_size=len(tokenizer), hidden_size=16, **WIDE, **OVER_SAMPLES, **sides)
    save(
        folder,
        "AutoModelForSpeechSeq2Seq",
        config,
        transformers.SpeechT5Processor(transformers.SpeechT5FeatureExtractor(), tokenizer),
    )


def speech_encoder_decoder(folder):
    tokenizer = pieces()
    config = transformers.SpeechEncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.Wav2Vec2Config(**SIZES, **WIDE, **OVER_SAMPLES),
        transformers.BertConfig(vocab_size=len(tokenizer), **SIZES, **WIDE),
    )
    config.decoder_start_token_id = config.pad_token_id = 1
    processor = transformers.Wav2Vec2Processor(transformers.Wav2Vec2FeatureExtractor(), tokenizer)
    save(folder, "AutoModelForSpeechSeq2Seq", config, processor, decoder_start_token_id=1, eos_token_id=2)


def cohere_asr_v2(folder):
    tokenizer = pieces(special=["<|en|>"])
    config = transformers.CohereAsrV2Config(
        encoder_config=FAST_CONFORMER,
        alignment_head_config={"word_timestamp_layer": 1, "word_boundary_layer": 1, "vocab_size": len(PIECES)},
        decoder_config=TEXT | {"vocab_size": len(tokenizer), "pad_token_id": 1, "eos_token_id": 2},
        pad_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=3,
        vocab_size=len(tokenizer),
    )
    template = "<|{{ messages[0].content[1].language }}|>"
    processor = transformers.CohereAsrV2Processor(
        transformers.CohereAsrFeatureExtractor(16), tokenizer, pieces(), template
    )
    save(folder, "AutoModelForSpeechSeq2Seq", config, processor)


def nemo_speechlm(folder):
    parts = transformers.NemotronAsrStreamingFeatureExtractor(16), chat_bytes("<|audio|>"), pieces()
    processor = transformers.Nemotron3_5TranscribeProcessor(*parts, CHAT.replace("AUDIO", "<|audio|>"))
    encoder = SIZES | WIDE | {"num_mel_bins": 16, "num_key_value_heads": 2}
    speakers = {"audio_config": encoder, "head_config": {"audio_hidden_size": 16, "hidden_size": 8}}
    times = SIZES | {"vocab_size": len(PIECES) + 1, "blank_token_id": len(PIECES)}
    # Random weights give probabilities of a half, at which rounding would decide who is speaking.
    audio = {"asr_config": encoder, "diarization_config": speakers, "speaker_activity_threshold": 0.3}
    audio_llm(folder, "nemo_speechlm", processor, audio, auto="AutoModelForMultimodalLM", word_timestamp_config=times)


RELATIVES = {
    "data2vec-audio": {"conv_pos_kernel_size": 7},
    "sew": {},
    "sew-d": {},
    "unispeech": {},
    "unispeech-sat": {"feat_extract_norm": "layer", "do_stable_layer_norm": True},
    "wav2vec2-conformer": {"conv_depthwise_kernel_size": 5},
}
# By `model_type`, apart from MMS, which is a wav2vec2.
WRITERS = {
    "parakeet_ctc": parakeet_ctc,
    "parakeet_rnnt": partial(parakeet_transducer, kind="rnnt"),
    "parakeet_tdt": partial(parakeet_transducer, kind="tdt"),
    "nemotron_asr_streaming": nemotron,
    "nemotron3_5_asr": partial(nemotron, is_multilingual=True),
    "granite_speech5_ctc": granite,
    "lasr_ctc": lasr,
    "wav2vec2-bert": w2v_bert,
    "mms": mms,
    **{kind: tiny_models.ctc(kind, **settings) for kind, settings in RELATIVES.items()},
    "moonshine": moonshine,
    "moonshine_streaming": moonshine_streaming,
    "canary": canary,
    "cohere_asr": cohere_asr,
    "speech_to_text": speech_to_text,
    "qwen3_asr": qwen3_asr,
    "fun_asr_nano": fun_asr_nano,
    "voxtral": voxtral,
    "omniasr_ctc": omniasr_ctc,
    "omniasr": omniasr,
    "speecht5": speecht5,
    "speech-encoder-decoder": speech_encoder_decoder,
    "cohere_asr_v2": cohere_asr_v2,
    "nemo_speechlm": nemo_speechlm,
    "audioflamingo3": partial(
        like_whisper, model_type="audioflamingo3", processor_class="AudioFlamingo3Processor", text_type="qwen2"
    ),
    "glmasr": partial(like_whisper, model_type="glmasr", processor_class="GlmAsrProcessor", text_type="llama"),
}
WITH_A_SCALAR = ("moonshine_streaming",)  # FSDP2 cannot shard such a weight
OTHERS = {"headless": partial(w2v_bert, with_head=False)}


def written(parent, name):
    """Its folder, which is made when it is first asked for."""
    if not (folder := parent / name).exists():
        torch.manual_seed(0)
        (WRITERS | OTHERS)[name](folder)
    return folder
