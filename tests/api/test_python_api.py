"""Training, transcribing and the tools, from a script and from a notebook."""

import gc
import json
import logging
import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile
import torch

from asr_train import api
from asr_train.config.compose import as_overrides
from tests.support.corpora import read_rows, speak, write_rows
from tests.support.harness import CHECKOUT, Job, PlainRun, Run, assert_identical, command, compose_config


def process_state():
    import transformers
    from accelerate.state import AcceleratorState, PartialState
    from hydra.core.global_hydra import GlobalHydra

    loggers = (logging.getLogger(name) for name in (None, "asr_train"))
    return {
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "logging": [(list(each.handlers), each.level, each.propagate) for each in loggers],
        "transformers": (transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()),
        "generator": torch.get_rng_state().tolist(),
        "kernels": (
            torch.get_float32_matmul_precision(),
            torch.backends.cudnn.allow_tf32,
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
        ),
        "gc": (gc.isenabled(), gc.get_freeze_count()),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "accelerate": (dict(PartialState._shared_state), dict(AcceleratorState._shared_state)),
        "hydra": GlobalHydra.instance().hydra,
        "directory": Path.cwd(),
        "allocator": returns_large_blocks(),
    }


def returns_large_blocks():
    """glibc does so by default, and the command line's allocator settings stop it."""
    block = np.ones(200_000_000, np.uint8)
    held = psutil.Process().memory_info().rss
    del block
    return held - psutil.Process().memory_info().rss > 100e6


def several_runs(first, second, pretrained, valid_set):
    import hydra

    gc.unfreeze()  # the fork server's doing, which a user's process does not have
    signal.signal(signal.SIGTERM, lambda *_: None)
    torch.set_float32_matmul_precision("medium")
    torch.set_grad_enabled(False)
    logging.basicConfig(level=logging.WARNING)
    with hydra.initialize_config_module("asr_train", version_base="1.3"):
        before = process_state()
        assert api.train(*first, {"train.max_steps": 4}, "data.num_workers=1", "deterministic=true").finished
        api.train(*pretrained, "train.max_steps=1")
        result = api.train(*second, {"train": {"max_steps": 8}})
        assert (result.finished, result.step, result.model.name) == (True, 8, "final")
        assert api.train(*first, "train.max_steps=8").step == 8
        assert api.evaluate(result.model, valid_set, trust_code=True)["utterances"] == 7
        api.load(result.model, trust_code=True).transcribe([speak("ab")])
        assert api.check(valid_set, model=result.model)["utterances"] == 7
        with pytest.raises(api.UserError, match="no longer the same run"):
            api.train(*first, "seed=5")
        assert process_state() == before
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # torch's newer interface, which its older one cannot express
    assert api.train(*first, "train.max_steps=8").finished
    assert torch.backends.cudnn.conv.fp32_precision == "ieee"


def test_several_runs_in_one_process_equal_the_commands_and_leave_it_as_it_was(tmp_path, new_run, train_set, valid_set):
    first = Run(tmp_path / "first", train_set, f"data.valid={valid_set}", "train.validate_interval=4")
    second, pretrained = first.again(tmp_path / "second"), new_run(tmp_path / "whisper", "whisper")
    outcome = Job(several_runs, first.settings, second.settings, pretrained.settings, valid_set).wait().succeeded()
    assert outcome.out == ""
    assert "Whisper" not in (first.folder / "train.log").read_text()
    by_command = first.again(tmp_path / "command").train("train.max_steps=8")
    assert_identical(first, by_command)
    assert_identical(second, by_command)


def interrupted(run, processes):
    def press_ctrl_c():
        run.wait_for_step(3)
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        api.train(*run.settings, "train.max_steps=1000", processes=processes)
    assert run.steps() == run.column("step")[-1:]
    os.environ["FAULT"] = ""
    stopped = api.train(*run.settings, "train.max_minutes=1e-6", processes=1)
    assert stopped == (False, run.steps()[0] + 1, None)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_keyboard_interrupt_saves_and_is_then_raised(tmp_path, train_set, processes):
    Job(interrupted, PlainRun(tmp_path, train_set), processes, env={"FAULT": "slow:*"}).wait().succeeded()


@pytest.mark.slow
def test_several_processes_and_sharding_go_through_processes_of_their_own(tmp_path, train_set, capsys):
    run = Run(tmp_path / "run", train_set)
    assert api.train(*run.settings, "train.max_steps=4", processes=2) == (True, 4, run.folder / "final")
    assert "DDP, on 2 x CPU" in capsys.readouterr().err
    assert_identical(run, run.again(tmp_path / "command").train("train.max_steps=4", processes=2))
    with pytest.raises(api.UserError, match="seed was 0 and is 1"):
        api.train(*run.settings, "seed=1", processes=2)
    assert api.train(*run.settings, "train.max_steps=5", "fsdp=full").step == 5
    assert not torch.distributed.is_initialized()


def train_on_two_ranks(run):
    api.train(*run.settings, "train.max_steps=1000", processes=2)


@pytest.mark.slow
def test_the_ranks_save_and_stop_if_their_caller_is_killed(tmp_path, train_set):
    run = PlainRun(tmp_path, train_set)
    job = Job(train_on_two_ranks, run, env={"FAULT": "slow:*"})
    run.wait_for_step(2)
    started = psutil.Process(job.ranks[0].pid).children(recursive=True)
    job.ranks[0].kill()
    job.wait()
    deadline = time.monotonic() + 60
    while any(is_alive(each) for each in started):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    assert run.steps() == run.column("step")[-1:]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_notebook_shows_a_bar_and_its_interrupt_saves(tmp_path, train_set, valid_set):
    from jupyter_client import KernelManager

    run, manager = PlainRun(tmp_path / "run", train_set), KernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=str(CHECKOUT), env=os.environ | {"FAULT": "slow:*"})
    client = manager.blocking_client()

    def cell(code):
        shown = []
        reply = client.execute_interactive(
            code, output_hook=lambda message: shown.append(message["content"]), timeout=180
        )
        return reply["content"].get("ename"), "".join(each.get("text", "") for each in shown)

    try:
        client.start_channels()
        client.wait_for_ready(60)
        error, shown = cell(
            f"from asr_train.api import *; settings = {run.settings}; train(*settings, 'train.max_steps=2')"
        )
        assert (error, "| 2/2" in shown) == (None, True), shown
        threading.Thread(target=lambda: (run.wait_for_step(4), manager.interrupt_kernel()), daemon=True).start()
        assert cell("train(*settings, 'train.max_steps=1000')")[0] == "KeyboardInterrupt"
        saved = run.steps()[-1]
        assert 4 <= saved == run.column("step")[-1]
        error, shown = cell(f"result = train(*settings, 'train.max_steps={saved + 2}', processes=2)")
        assert (error, f"| {saved + 2}/{saved + 2}" in shown) == (None, True), shown
        assert cell(f"print(evaluate(result.model, '{valid_set}', trust_code=True)['utterances'])") == (None, "7\n")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_evaluate_returns_what_the_command_prints(trained, train_set, valid_set):
    printed = command("evaluate", trained.folder, valid_set, train_set, "--json", "--method", "ctc_beam", "--beam", 3)
    returned = api.evaluate(trained.folder, [valid_set, train_set], method="ctc_beam", beam=3)
    speed = {"audio_seconds_per_second": 0}
    assert returned | speed == json.loads(printed.succeeded().out) | speed


def test_check_audit_and_align_return_what_the_commands_give_and_print_nothing(tmp_path, trained, valid_set, capsys):
    rows = [row | {"audio": str(valid_set.parent / row["audio"])} for row in read_rows(valid_set)]
    data = write_rows(tmp_path / "data.jsonl", [rows[0] | {"text": "zzzz zzzz zzzz"}, *rows[1:]])
    checked = api.check([data, valid_set], model=trained.folder, trust_code=True, channel=0)
    audited = api.audit(trained.folder, data, clean=tmp_path / "clean.jsonl", max_score=0.5, method="ctc_beam")
    aligned = api.align(trained.folder, data, tmp_path / "cuts.jsonl", min_confidence=0.6)
    assert capsys.readouterr().out == ""

    assert checked == json.loads(command("check", data, valid_set, "--model", trained.folder, "--json").out)
    assert checked["problems"]
    printed = command("audit", trained.folder, data, "--max-score", 0.5, "--method", "ctc_beam").succeeded().out
    assert [entry._asdict() for entry in audited.ranked] == list(map(json.loads, printed.splitlines()))
    assert [row["id"] for row in read_rows(tmp_path / "clean.jsonl")] == [row["id"] for row in rows[1:]]
    outcome = command("align", trained.folder, data, tmp_path / "same.jsonl", "--min-confidence", 0.6, "--json")
    assert (outcome.status, aligned.is_complete) == (1, False)
    assert [each._asdict() for each in aligned.left_out] == list(map(json.loads, outcome.out.splitlines()))
    assert aligned.cuts == read_rows(tmp_path / "cuts.jsonl") == read_rows(tmp_path / "same.jsonl")


def test_a_list_of_clips_gives_the_text_of_each_in_order(trained, valid_set):
    model = api.load(trained.folder)
    paths = [valid_set.parent / row["audio"] for row in read_rows(valid_set)]
    clips = [*paths, np.resize(speak("cab da "), 130 * 16000), soundfile.read(paths[0])[0]]
    texts = model.transcribe(clips)
    assert texts == [model.transcribe(clip) for clip in clips]
    assert len(set(texts)) > 5
    assert model.transcribe(clips[-1].tolist()) == texts[0]  # a list of numbers is one clip
    assert model.transcribe([]) == []
    assert model.transcribe(iter(paths)) == texts[: len(paths)]
    with pytest.raises(api.UserError, match=r"nowhere\.wav"):
        model.transcribe([paths[0], "nowhere.wav"])


def test_python_values_become_settings(tmp_path):
    odd = "a,b=c 'd' ${e} 数"
    values = {"+exp": "tiny", "optim": "muon", "output_dir": tmp_path / odd, "optim.lr_scales": {"encoder.layers": 0.5}}
    values |= {"train": {"max_steps": None, "report": False}, "data.train": [odd, {"path": "007", "weight": 2}]}
    config = compose_config(as_overrides(values))
    assert (config.output_dir, config.optim.name, config.optim.lr) == (str(tmp_path / odd), "muon", 3e-3)
    assert (config.optim.lr_scales, config.train.report) == ({"encoder.layers": 0.5}, False)
    assert [(each.path, each.weight) for each in config.data.corpora("train").values()] == [(odd, None), ("007", 2)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: api.train({"optim.lrr": 1}), "Did you mean 'optim.lr'"),
        (lambda: api.train(["seed=1"]), "or a mapping"),
        (lambda: api.train(), "data.train is not set"),
        (lambda: api.train("data.train=README.md", processes=0), "1 or more"),
        (lambda: api.load("model", device="gpu"), "no device 'gpu'"),
        (lambda: api.evaluate(None, "README.md"), "has not finished"),
        (lambda: api.evaluate("model", "nowhere.jsonl"), "nowhere.jsonl"),
        (lambda: api.evaluate("model", "README.md", normaliser="basc"), "Did you mean 'basic'"),
        (lambda: api.evaluate("model", "README.md", batch_seconds=0), "must be above 0"),
        (lambda: api.check("README.md", chanel=0), "Did you mean 'channel'"),
        (lambda: api.check("README.md", channel=-1), "counted from 0"),
        (lambda: api.evaluate("model", "README.md", columns="text=raw"), "must be a mapping"),
        (lambda: api.align("model", ["README.md"], "out"), "not one set of data"),
        (lambda: api.audit("model", ["README.md"]), "not one set of data"),
        (lambda: api.check([]), "no data to check"),
        (lambda: api.align("model", "README.md", "out", min_confidence=50), "from 0 to 1"),
        (lambda: api.audit("model", "README.md", max_score=2), "from 0 to 1"),
        (lambda: api.export("model", "out", format="onxx"), "Did you mean 'onnx'"),
        (lambda: api.export("model", "out", format="nemo", int8=True), "--int8 goes with --format onnx or"),
        (lambda: api.export("model", "out", format="sherpa", chunk_ms=0), "from 1 to 60000"),
    ],
)
def test_mistakes_raise_a_user_error(call, message):
    with pytest.raises(api.UserError, match=message):
        call()
