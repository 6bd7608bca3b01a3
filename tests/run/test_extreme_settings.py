"""Every numeric setting, at any extreme, gives a run or the refusal that is expected."""

import os
import random
import re
import resource
import shutil
import traceback
from dataclasses import asdict
from itertools import product
from pathlib import Path

import pytest

from asr_train.cli.arguments import command_parser
from asr_train.config.job import Job as RunJob
from asr_train.config.schema import run_config
from asr_train.config.settings import as_settings, is_under, nested
from asr_train.config.stored import CommandRecord
from asr_train.core.errors import UserError
from asr_train.core.schema import flatten, kinds_at
from asr_train.run import train as running
from tests.support.corpora import tone_corpus
from tests.support.harness import Job, PlainRun, Run, command, compose_config
from tests.support.marks import exhaustive_but
from tests.support.tiny_models import FAMILIES

EXTREMES = {
    int: [-1, 0, 1, 10**6, 2**31, 2**63, 10**30, 10**400],
    float: [-1e300, 0.0, 5e-324, 1e-30, 1 - 1e-16, 1e12, 1e39, 1.7e308, 10**400, float("nan"), float("inf")],
}
DRAWN = int(os.environ.get("EXTREMES", 2))  # of those values that a setting accepts; all of the others are tried
TRAINED = "trained"
REFUSED = "refused"

HYBRID = "model.decoder_layers=1 model.ctc_weight=0.5"
# The model, the keys to vary (but for those after a minus), and the settings under which they act. The model is the
# default one, the plain Conformer, one of FAMILIES, or an architecture for `model=pretrained`.
CASES = {
    "general": ("default", "seed data schedule train checkpoint", "schedule=cosine data.augment.noise_dir={data}"),
    "muon": ("default", "optim", ""),
    "adamw": ("plain", "optim", ""),
    "transducer": ("default", "model.transducer model.ctc_weight", ""),
    "streaming": ("default", "model.chunks model.kernel decoding", "model.streaming=true"),
    "deep_encoder": ("default", "model -model.transducer -model.chunks", ""),
    "conformer": ("plain", "model -model.transducer -model.chunks", f"{HYBRID} model.experts=2"),
    "tokenizer": ("default", "tokenizer", "tokenizer=bpe"),
    "decoding": ("plain", "decoding -decoding.chunk_ms", f"{HYBRID} decoding.method=rescoring decoding.lm={{lm}}"),
    "attention": ("plain", "decoding.length_penalty", f"{HYBRID} decoding.method=attention_beam"),
    "fp16": ("default", "loss_scale", "precision=fp16"),
    "deepspeed": ("default", "deepspeed", "deepspeed=zero3"),
    "distill": ("plain", "objective", "objective=distill objective.teacher={trained} tokenizer.path={trained}"),
    "dpo": ("plain", "objective", "objective=dpo init_from.path={trained} objective.pairs=model"),
    "grpo": ("plain", "objective", "objective=grpo init_from.path={trained} objective.group=2"),
    "wav2vec2": ("wav2vec2", "model -model.transducer", "model.lora.rank=1"),
    "wav2vec2_transducer": ("wav2vec2", "model.transducer", "model.transducer.width=8 model.ctc_weight=0.5"),
    "whisper": ("whisper", "model", ""),
    "speech_llm": ("speech_llm", "model", ""),
    "pretrained_transducer": ("parakeet_tdt", "model", "model.lora.rank=1"),
    "pretrained_ctc": ("parakeet_ctc", "model", "model.new_head=true"),
    "pretrained_encoder_decoder": ("canary", "model", "model.lora.rank=1"),
}
IN_CI = ("general", "muon", "transducer", "streaming", "decoding", "whisper", "pretrained_transducer")

# A refusal is expected if it names the key that was set. These keys may also be refused with these words.
OTHER_REFUSALS = {
    "data.channel": ["2 unreadable audio"],
    "data.augment.noise_max_snr_db": ["is above noise_max_snr_db"],
    "decoding.beam": ["may be at most 1000"],
    "decoding.chunk_ms": ["no whole number of this model's frames"],
    "deepspeed.reduce_bucket_size": ["Out of memory"],
}
# The same for flags, whose refusals may name them with or without dashes.
OTHER_REFUSALS_OF_FLAGS = {
    "--chunk-ms": ["no whole number of this model's frames"],
    "--max-seconds": ["Nothing could be aligned"],
    "--steps": ["does not have the checkpoints asked for"],
}


def numeric_settings(config, prefixes):
    left_out = [each[1:] for each in prefixes if each.startswith("-")]
    for key in flatten(asdict(config)):
        section, *path = key.split(".")
        if section in ("model", "objective"):
            kinds = kinds_at(type(getattr(config, section)), path)
        else:
            kinds = kinds_at(type(config), [section, *path])
        numbers = kinds & EXTREMES.keys()
        if is_under(key, prefixes) and not is_under(key, left_out) and numbers and str not in kinds:
            yield key, EXTREMES[float if float in numbers else int], kinds


def with_value(config, key, value, kinds):
    if list in kinds:
        value = [value, value]
    elif dict in kinds:
        value = {"encoder": value}
    return run_config(nested(as_settings(asdict(config)) | {key: value}))


def is_expected(key, refusal):
    allowed = [words for prefix, each in OTHER_REFUSALS.items() if is_under(key, [prefix]) for words in each]
    return any(words in refusal for words in [key, *allowed])


def try_each(settings, prefixes):
    """Prints each value that neither trains nor is refused as expected."""
    config = compose_config(settings)
    assert ending_of(config) == TRAINED, "without an extreme value"
    tried = 0
    for key, extremes, kinds in numeric_settings(config, prefixes):
        accepted = []
        for value in extremes:
            try:
                accepted.append((value, with_value(config, key, value, kinds)))
            except UserError as error:
                if not is_expected(key, str(error)):
                    print(f"{key}={value!s:.12}: {error}")
        for value, changed in random.Random(key).sample(accepted, min(DRAWN, len(accepted))):
            tried += 1
            ending = ending_of(changed)
            if ending != TRAINED and not (ending.startswith(REFUSED) and is_expected(key, ending)):
                print(f"{key}={value!s:.12}: {ending}")
    assert tried


def ending_of(config):
    """Each run has a process of its own, with little memory to take."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        os.write(writing, train_two_steps(config).encode()[:4000])
        os._exit(0)
    os.close(writing)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    ending = f"its process ended with {status}" if status else os.read(reading, 4000).decode(errors="replace")
    os.close(reading)
    shutil.rmtree(config.output_dir, ignore_errors=True)
    return ending


def train_two_steps(config):
    resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    stop_soon = running.Caller(
        lambda stop: stop.request_when("the test", lambda: has_two_steps(config)), lambda _: None
    )
    try:
        running.train(RunJob(config, CommandRecord()), stop_soon)
    except UserError as error:
        return f"{REFUSED}: {error}"
    except BaseException:
        return traceback.format_exc(-3)
    return TRAINED


def has_two_steps(config):
    return Path(config.output_dir, "diagnosis.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("case", exhaustive_but(CASES, *IN_CI))
def test_settings(tmp_path, trained, new_run, general_run, case):
    model, prefixes, own = CASES[case]
    data = tone_corpus(tmp_path / "data", 2)
    command("ngram", data, tmp_path / "lm").succeeded()
    if model == "default":
        run = Run(tmp_path / "run", data)
    elif model == "plain":
        run = PlainRun(tmp_path / "run", data)
    elif model in FAMILIES:
        run = new_run(tmp_path / "run", model, data=data)
    else:
        run = general_run(tmp_path / "run", model, data=data)
    valid = tone_corpus(tmp_path / "valid", 2, seed=1, name="valid")
    settings = [*run.settings, f"data.valid={valid}", "train.max_steps=2", "train.max_epoch=2"]
    settings += own.format(data=data.parent, trained=trained.folder, lm=tmp_path / "lm").split()
    outcome = Job(try_each, settings, prefixes.split()).wait(3000 if DRAWN > 2 else 600).succeeded()
    assert not [line for line in outcome.out.splitlines() if re.match(r"[\w.]+=", line)], outcome.out


def numeric_flags():
    """Each with a command that has it."""
    (commands,) = (action.choices for action in command_parser()._actions if action.choices)
    return {
        action.option_strings[0]: name
        for name, parser in commands.items()
        for action in parser._actions
        if action.type and name not in ("export", "serve")  # the first shares its flags, and the second never ends
    }


def test_flags(tmp_path, hybrid, streaming):
    data = tone_corpus(tmp_path / "data", 2)
    command("ngram", data, tmp_path / "lm").succeeded()
    (tmp_path / "hotwords.txt").write_text("ab\n")
    rescoring = f"--method rescoring --lm {tmp_path}/lm"
    # The model and options under which a flag of the decoding commands acts, if they are not those of rescoring.
    decoders = {
        "--length-penalty": (hybrid, "--method attention_beam"),
        "--hotword-weight": (hybrid, f"--method ctc_beam --hotwords {tmp_path}/hotwords.txt"),
        "--chunk-ms": (streaming, ""),
        "--endpoint-ms": (streaming, "--chunk-ms 160"),
    }
    flags = numeric_flags()
    assert len(flags) > 12
    for number, (flag, value) in enumerate(product(flags, (-1, 0, 1e-320, 1e308, 10**30))):
        model, options = decoders.get(flag, (hybrid, rescoring))
        out = tmp_path / str(number)
        arguments = {
            "pack": f"{data} {out}",
            "ngram": f"{data} {out}",
            "check": f"{data}",
            "list": f"{data}",
            "average": f"{model.folder} {out}",
            "align": f"{model.folder} {data} {out} {options}",
        }.get(flags[flag], f"{model.folder} {data} {options}")
        outcome = command(flags[flag], *arguments.split(), f"{flag}={value}")
        if outcome.status:
            message = outcome.refused("error:").err.rpartition("error:")[2]  # a usage before it names every flag
            expected = [flag, flag[2:].replace("-", "_"), *OTHER_REFUSALS_OF_FLAGS.get(flag, [])]
            assert any(words in message for words in expected), f"{flag}={value}: {message}"
