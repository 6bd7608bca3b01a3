"""What the fork server imports once, so that no rank has to."""

import gc
import importlib
import os
from contextlib import suppress

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asks without starting CUDA, which a fork cannot inherit

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from asr_train.core.errors import UserError
from asr_train.models.families import BUILT_IN
from asr_train.models.families.creating import find_family
from asr_train.text.normalise import NAMED
from tests.support.harness import PlainRun, Run, compose_config

for module in (
    "asr_train.cli.train_command",
    "asr_train.cli.training",
    "asr_train.cli.sweep_command",
    "asr_train.engine.fsdp",
    "tests.support.tiny_models",
    "peft",
    "transformers.models.auto.processing_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.parakeet.modeling_parakeet",
    "transformers.models.wav2vec2.modeling_wav2vec2",
    "transformers.models.wav2vec2.processing_wav2vec2",
    "transformers.models.whisper.feature_extraction_whisper",
    "transformers.models.whisper.modeling_whisper",
    "transformers.models.whisper.processing_whisper",
    "transformers.models.whisper.tokenization_whisper",
    "torch._inductor.compile_fx",  # DeepSpeed's optimizers import it, which takes seconds
):
    importlib.import_module(module)

if not torch.cuda.is_available():
    from asr_train.engine.deepspeed import import_deepspeed

    # DeepSpeed refuses fp16 on most CPUs because it is slow there, not because it is wrong.
    import_deepspeed(torch.device("cpu")).get_accelerator().is_fp16_supported = lambda: True

# The first use of each of these takes a good part of a small run's time. Hydra's is for each choice of config files.
_PLAIN = PlainRun("run", "data")
for run in (_PLAIN, Run("run", "data")):
    for choices in ([], ["fsdp=full"], ["deepspeed=zero2"], ["deepspeed=zero3"]):
        compose_config([*run.settings, *choices])
for family in ("whisper", "wav2vec2", "speech_llm", "pretrained"):
    with suppress(UserError):  # model=pretrained lacks a name
        compose_config(_PLAIN.with_model(f"model={family}").settings)
for family in BUILT_IN:
    find_family(family)
NAMED["basic"]("")
get_checkpoint_conversion_mapping("whisper")

gc.freeze()  # or each rank's first collection would copy all of the server's memory

# Each run asks whether anything is frozen, and to count all of this would take a quarter of a small run's time.
_count_frozen = gc.get_freeze_count
_unfreeze = gc.unfreeze
_FROZEN = _count_frozen()


def _unfreeze_and_count_again():
    gc.get_freeze_count = _count_frozen
    _unfreeze()


gc.get_freeze_count = lambda: _FROZEN
gc.unfreeze = _unfreeze_and_count_again
