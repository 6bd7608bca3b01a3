"""What the fork server imports once, so that no rank has to."""

import gc
import importlib
import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asks without starting CUDA, which a fork cannot inherit

import torch

from asr_train.config.job import Command, training_job
from asr_train.text.normalise import NAMED
from tests.support.harness import SMALL

for module in (
    "asr_train.cli.train_command",
    "asr_train.engine.fsdp",
    "tests.support.tiny_models",
    "peft",
    "torch._inductor.compile_fx",  # DeepSpeed's optimizers import it, which takes seconds
):
    importlib.import_module(module)

if not torch.cuda.is_available():
    from asr_train.engine.deepspeed import import_deepspeed

    # DeepSpeed refuses fp16 on most CPUs because it is slow there, not because it is wrong.
    import_deepspeed(torch.device("cpu")).get_accelerator().is_fp16_supported = lambda: True

# The first use of each takes a good part of a small run's time.
training_job(Command(SMALL))
NAMED["basic"]("")
gc.freeze()  # or each rank's first collection would copy all of the server's memory
