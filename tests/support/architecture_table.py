"""Writes docs/architectures.md: python -m tests.support.architecture_table > docs/architectures.md"""

import transformers
from transformers.models.auto import modeling_auto as auto

from asr_train.models.families import GENERAL
from asr_train.models.families.creating import family_for
from asr_train.models.families.general.family import KINDS
from asr_train.models.families.general.quirks import quirks_of
from tests.support.tiny_recognisers import WITH_A_SCALAR, WRITERS

KIND_NAMES = dict(zip(KINDS, ("CTC", *["Transducer"] * 2, "Audio LLM", *["Encoder-decoder"] * 2), strict=True))
REAL_WEIGHTS = {
    "canary": "nvidia/canary-1b-v2",
    "granite_speech5_ctc": "ibm-granite/granite-speech-5.0-470m-turboctc",
    "parakeet_ctc": "nvidia/parakeet-ctc-0.6b",
    "parakeet_tdt": "nvidia/parakeet-tdt-0.6b-v3",
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "wav2vec2-bert": "facebook/w2v-bert-2.0, for a few steps",
    "whisper": "openai/whisper-tiny",
}
HEAD = """# Architectures

These are the speech architectures of transformers {version}, and what [`model=pretrained`](pretrained.md) does with
each.

- **Passes** means that a small random model of it passes `tests/models/test_architectures.py`. Each clip has
  transformers' own loss and gradient, whatever its batch. FSDP2 on two processes, a resume and a stand-in for CUDA give
  the same run. Stock transformers gives our transcripts with the export.
- **Not tried** means that we have no small model of it. It is [tried when it is opened](pretrained.md#the-trial), and
  then either runs or is refused.

`python -m tests.support.architecture_table` prints this page.

| `model_type` | Kind | Result | Real weights that were tried |
|---|---|---|---|
"""


def configs():
    """Each default config of an architecture that takes speech and writes text."""
    speech = [
        auto.MODEL_FOR_CTC_MAPPING_NAMES,
        auto.MODEL_FOR_RNNT_MAPPING_NAMES,
        auto.MODEL_FOR_TDT_MAPPING_NAMES,
        auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    ]
    names = {name for mapping in speech for name in mapping}
    for name in sorted(
        names | {*auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES}
    ):
        kind = transformers.CONFIG_MAPPING[name]
        if name in names or any("audio" in key or "thinker" in key for key in (*kind.sub_configs, *vars(kind))):
            parts = {"encoder": transformers.Wav2Vec2Config(), "decoder": transformers.BertConfig()}
            yield kind(
                **{key: each.to_dict() for key, each in parts.items()} if name == "speech-encoder-decoder" else {}
            )


def row(config):
    name, family = config.model_type, family_for(config)
    kind = next((KIND_NAMES[each] for each in KINDS if each.auto_class_for(config)), "")
    processor = transformers.PROCESSOR_MAPPING.get(type(config), None)
    if family != GENERAL:
        result = f"Has its own family, `model={family}`" + (". MMS passes" if name == "wav2vec2" else "")
    elif refusal := quirks_of(config).refusal:
        result = f"Refused: {refusal}"
    elif not kind:
        result = "Refused: it is of none of the four kinds"
    elif kind == "Audio LLM" and not hasattr(processor, "apply_transcription_request"):
        result = "Refused: its processor does not say how to ask for a transcript"
    elif name in WITH_A_SCALAR:
        result = "Passes, except that FSDP2 refuses its scalar weight"
    else:
        result = "Passes" if name in WRITERS else "Not tried"
    return f"| `{name}` | {kind} | {result} | {REAL_WEIGHTS.get(name, '')} |\n"


def page():
    return HEAD.format(version=transformers.__version__) + "".join(map(row, configs()))


if __name__ == "__main__":
    print(page(), end="")
