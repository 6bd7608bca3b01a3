"""Every numeric setting, at any extreme, gives a message or a run."""

import os
import random
import resource
import shutil
import traceback
from dataclasses import asdict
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
from tests.support.harness import Job, Run, command, compose_config
from tests.support.marks import exhaustive_but
from tests.support.tiny_models import FAMILIES

EXTREMES = {
    int: [-1, 0, 1, 10**6, 2**31, 2**63, 10**30, 10**400],
    float: [-1e300, 0.0, 5e-324, 1e-30, 1 - 1e-16, 1e12, 1e39, 1.7e308, 10**400, float("nan"), float("inf")],
}
DRAWN = int(os.environ.get("EXTREMES", 2))  # of those values that a setting accepts; all of the others are tried

# The keys to vary, and the settings under which they act.
CASES = {
    "general": ("seed data optim schedule train checkpoint", "schedule=cosine data.augment.noise_dir={data}"),
    "conformer": ("model", "model.decoder_layers=1 model.ctc_weight=0.5 model.experts=2"),
    "muon": ("optim", "optim=muon"),
    "tokenizer": ("tokenizer", "tokenizer=bpe"),
    "decoding": ("decoding", "decoding.method=rescoring decoding.lm={lm} model.decoder_layers=1 model.ctc_weight=0.5"),
    "attention": (
        "decoding.length_penalty",
        "decoding.method=attention_beam model.decoder_layers=1 model.ctc_weight=0.5",
    ),
    "fp16": ("loss_scale", "precision=fp16"),
    "deepspeed": ("deepspeed", "deepspeed=zero3"),
    "distill": ("objective", "objective=distill objective.teacher={trained} tokenizer.path={trained}"),
    "dpo": ("objective", "objective=dpo init_from.path={trained} objective.pairs=model"),
    "grpo": ("objective", "objective=grpo init_from.path={trained} objective.group=2"),
    "wav2vec2": ("model", "model.lora.rank=1"),
    "whisper": ("model", ""),
    "speech_llm": ("model", ""),
}


def numeric_settings(config, prefixes):
    for key in flatten(asdict(config)):
        section, *path = key.split(".")
        kinds = (
            kinds_at(type(getattr(config, section)), path)
            if section in ("model", "objective")
            else kinds_at(type(config), [section, *path])
        )
        if is_under(key, prefixes) and (numbers := kinds & EXTREMES.keys()) and str not in kinds:
            yield key, EXTREMES[numbers.pop()], kinds


def try_each(settings, prefixes):
    """Each run has a process of its own, with little memory to take."""
    config, draw, failures, tried = compose_config(settings), random.Random(0), [], 0
    for key, extremes, kinds in numeric_settings(config, prefixes):
        accepted = []
        for value in extremes:
            shaped = [value] * 2 if list in kinds else {"encoder": value} if dict in kinds else value
            try:
                accepted.append((value, run_config(nested(as_settings(asdict(config)) | {key: shaped}))))
            except UserError as error:
                assert key.rpartition(".")[2] in str(error), error
        for value, changed in draw.sample(accepted, min(DRAWN, len(accepted))):
            tried += 1
            if (child := os.fork()) == 0:
                os._exit(train_two_steps(changed))
            if os.waitpid(child, 0)[1]:
                failures.append(f"{key}={str(value)[:12]}")
            shutil.rmtree(config.output_dir, ignore_errors=True)
    assert tried
    assert not failures


def train_two_steps(config):
    resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    stop_soon = running.Caller(
        lambda stop: stop.request_when("the test", lambda: has_two_steps(config)), lambda _: None
    )
    try:
        running.train(RunJob(config, CommandRecord()), stop_soon)
    except UserError:
        pass
    except BaseException:
        print(traceback.format_exc(-3), flush=True)
        return 1
    return 0


def has_two_steps(config):
    return Path(config.output_dir, "diagnosis.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("case", exhaustive_but(CASES, "general", "decoding", "whisper"))
def test_settings(tmp_path, hub, trained, new_run, case):
    data, (prefixes, own) = tone_corpus(tmp_path / "data", 2), CASES[case]
    command("ngram", data, tmp_path / "lm").succeeded()
    own = own.format(data=data.parent, trained=trained.folder, lm=tmp_path / "lm").split()
    run = new_run(tmp_path / "run", case, data=data) if case in FAMILIES else Run(tmp_path / "run", data)
    settings = [*run.settings, f"data.valid={data}", "train.max_steps=2", "train.max_epoch=2", *own]
    outcome = Job(try_each, settings, prefixes.split()).wait(3000 if DRAWN > 2 else 600)
    assert outcome.status == 0, outcome.out + outcome.err[-1500:]


def test_flags(tmp_path, hybrid):
    data = tone_corpus(tmp_path / "data", 2)
    command("ngram", data, tmp_path / "lm").succeeded()
    decoding = f"{hybrid.folder} {data} --json --method rescoring --lm {tmp_path}/lm"
    arguments = {"transcribe": decoding, "evaluate": decoding, "pack": f"{data} OUT", "average": f"{hybrid.folder} OUT"}
    arguments |= {"ngram": f"{data} OUT", "check": str(data), "list": str(data)}
    arguments |= {"align": decoding.replace("--json", "OUT"), "audit": decoding.replace(" --json", "")}
    (commands,) = (action.choices for action in command_parser()._actions if action.choices)
    flags = {
        action.option_strings[0]: name
        for name, parser in commands.items()
        for action in parser._actions
        if action.type and name != "export"  # its --chunk-ms is that of the others
    }
    assert len(flags) > 12
    for number, (flag, value) in enumerate((flag, value) for flag in flags for value in (-1, 0, 1e-320, 1e308, 10**30)):
        given = arguments[flags[flag]].replace("OUT", str(tmp_path / str(number)))
        given = (
            given.replace(f"rescoring --lm {tmp_path}/lm", "attention_beam") if flag == "--length-penalty" else given
        )
        assert command(flags[flag], *given.split(), f"{flag}={value}").status in (0, 2), (flag, value)
