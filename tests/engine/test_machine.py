"""Machines that do not suit the defaults."""

import os
import socket
import sys

import pytest
import torch

from asr_train.cli.main import main
from tests.support.devices import PRETEND, call_on, needs_cuda_build, train_on
from tests.support.harness import Job, Run, finish, program


def with_an_old_driver(arguments):
    """It lists its GPUs, and CUDA does not start."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    torch.cuda.is_available, torch.cuda.device_count = lambda: False, lambda: 8
    main([str(each) for each in arguments])


def test_a_gpu_that_torch_cannot_use_stops_training_and_is_named_in_decoding(tmp_path, train_set, trained):
    settings = ["train", *Run(tmp_path, train_set, "train.max_steps=1").settings]
    Job(with_an_old_driver, [*settings, "device=auto"]).wait().refused("Update the driver", "device=cpu")
    assert "on 1 x CPU" in Job(with_an_old_driver, settings).wait().succeeded().err
    decoded = Job(with_an_old_driver, ["transcribe", trained.folder, train_set]).wait().succeeded()
    assert decoded.err.count("Update the driver") == 1


@needs_cuda_build
def test_fp32_on_a_gpu_with_bf16_is_kept_and_pointed_out(tmp_path, train_set):
    run = Run(tmp_path, train_set, "train.max_steps=1", "data.num_workers=0")
    said = train_on(PRETEND, run).succeeded().err
    assert "With the precision bf16" in said
    assert "Precision: fp32" in said
    assert "With the precision bf16" not in train_on(PRETEND, run, "precision=bf16").succeeded().err


@pytest.mark.parametrize(("accumulation", "warns"), [(1, False), (8, True)])
def test_micro_batches_without_a_clip_are_pointed_out(tmp_path, train_set, accumulation, warns):
    run = Run(tmp_path, train_set, "train.max_steps=1", f"train.accum_grad={accumulation}").train()
    assert ("of those are empty. data.step_seconds=" in run.last.err) == warns


def on_a_node_named_localhost(arguments):
    socket.gethostname = lambda: "localhost"
    del os.environ["GLOO_SOCKET_IFNAME"]
    main(["train", *arguments])


def test_a_node_that_the_others_could_not_reach_names_the_remedy(tmp_path, train_set):
    """It is refused before it connects to anything."""
    node = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1, "RANK": 1, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.2"}
    outcome = Job(on_a_node_named_localhost, Run(tmp_path, train_set).settings, env=node).wait(30)
    outcome.refused("GLOO_SOCKET_IFNAME")


@pytest.mark.slow
def test_the_users_default_launcher_file_does_not_choose_our_gpus(tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(
        'compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\ngpu_ids: "0,1"\nmixed_precision: bf16\n'
    )
    script = "import os; os.write(1, (os.environ['CUDA_VISIBLE_DEVICES'] + os.environ['RANK'] + ' ').encode())"
    (tmp_path / "show.py").write_text(script)
    launcher = "from asr_train.run.launcher import run_processes; raise SystemExit(run_processes(['show'], 3, []))"
    environment = {"HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": "4,5,6"}
    outcome = finish(program(sys.executable, "-c", launcher, cwd=tmp_path, env=environment))
    assert sorted(outcome.succeeded().out.split()) == ["4,5,60", "4,5,61", "4,5,62"]


@pytest.mark.parametrize(("own_choice", "policy"), [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "ACTIVE")])
def test_threads_that_outnumber_the_idle_cores_do_not_spin(train_set, own_choice, policy):
    """The policy is shown at the moment that torch is imported, when OpenMP reads it."""
    script = (
        "import os, sys; from asr_train.cli.main import main\n"
        "def show(event, details):\n"
        "    if event == 'import' and details[0] == 'torch':\n"
        "        print(os.environ.get('OMP_WAIT_POLICY'), flush=True); os._exit(0)\n"
        f"sys.addaudithook(show); main(['train', 'data.train={train_set}'])"
    )
    environment = {"OMP_NUM_THREADS": str(os.cpu_count() + 1)} | own_choice
    assert finish(program(sys.executable, "-c", script, env=environment)).out == f"{policy}\n"


def train_where_nothing_can_be_pinned(arguments):
    def refuse(_status):
        raise torch.cuda.CudaError.__new__(torch.cuda.CudaError, "out of memory")

    torch.cuda.check_error = refuse
    main(["train", *arguments, "device=cuda", "--processes", "1"])


@needs_cuda_build
def test_a_host_that_pins_no_memory_still_saves(tmp_path, train_set):
    run = Run(tmp_path, train_set, "train.max_steps=1", "data.num_workers=0")
    assert "cannot be pinned" in call_on(PRETEND, train_where_nothing_can_be_pinned, run.settings).succeeded().err
    assert run.steps() == [1]
