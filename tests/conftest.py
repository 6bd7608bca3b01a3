import gc
import os
from functools import partial
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")
# On AMX, torch's bf16 convolutions are wrong for 8 input channels and a kernel of 8, which our tiny wav2vec2 has.
os.environ.update(ONEDNN_MAX_CPU_ISA="AVX512_CORE_BF16")
os.environ.update(ORT_DISABLE_TELEMETRY="1")  # for the runtimes that tests import before asr_train

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support.corpora import corpus_with_pauses, tone_corpus  # noqa: E402
from tests.support.harness import CHECKOUT, STREAMING, PlainRun  # noqa: E402
from tests.support.sharing import made_once  # noqa: E402


def pytest_collection_finish():
    gc.freeze()  # or every full collection would scan the million objects of the imported libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["ASR_TRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["ASR_TRAIN_AUDIO_CACHE"] = str(tmp_path_factory.mktemp("audio-cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("ASR_TRAIN_DATA"):
        pytest.skip("ASR_TRAIN_DATA does not name the folder of real speech")
    return Path(os.environ["ASR_TRAIN_DATA"]).absolute()


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """`once(name, make)` gives `make(folder)`, which is called once for all workers. No test may change the result."""
    return partial(made_once, tmp_path_factory)


@pytest.fixture(scope="session")
def train_set(once):
    """24 clips, about 7 steps an epoch."""
    return once("train", lambda folder: tone_corpus(folder, 24, seed=0))


@pytest.fixture(scope="session")
def valid_set(once):
    return once("valid", lambda folder: tone_corpus(folder, 7, seed=1, name="valid"))


@pytest.fixture(scope="session")
def two_clips(once):
    """A random model writes until its limit, which would take most of a test's time with more clips."""
    return once("two_clips", lambda folder: tone_corpus(folder, 2, seed=1, name="valid"))


@pytest.fixture(scope="session")
def trained(once, train_set, valid_set):
    """A plain CTC run that has learnt the tones well enough for its transcripts to mean something."""

    def train(folder):
        run = PlainRun(folder, train_set, f"data.valid={valid_set}", "model.family=conformer")
        return run.train(
            "train.max_steps=240", "train.validate_interval=80", "optim.lr=0.01", "checkpoint.avg_nbest_model=1"
        )

    return once("trained", train)


@pytest.fixture(scope="session")
def knows_pauses(once, trained):
    """That model has never heard a pause, and writes letters in one. This one has."""

    def train(folder):
        run = PlainRun(folder / "run", corpus_with_pauses(folder, 16), "model.family=conformer", "data.step_seconds=12")
        return run.train(f"init_from.path={trained.folder}", "train.max_steps=80", "optim.lr=0.005")

    return once("knows_pauses", train)


@pytest.fixture(scope="session")
def hybrid(once, train_set, valid_set):
    """Like `trained`, with an attention decoder."""

    def train(folder):
        heads = ("model.family=conformer", "model.decoder_layers=1", "model.ctc_weight=0.5")
        run = PlainRun(folder, train_set, f"data.valid={valid_set}", *heads, "train.validate_interval=300")
        return run.train("train.max_steps=300", "optim.lr=0.01")

    return once("hybrid", train)


@pytest.fixture(scope="session")
def streaming(once, valid_set):
    """Like `trained`, as a streaming transducer with deep subsampling, Muon and CTC beside it. It has heard pauses."""

    def train(folder):
        data = f"[{tone_corpus(folder / 'short', 300)},{corpus_with_pauses(folder, 30)}]"
        model = ("model.family=conformer", *STREAMING, "model.deep_subsampling=true")
        run = PlainRun(folder / "run", data, f"data.valid={valid_set}", *model)
        gentle = ("model.specaugment.time_width=0", "model.dropout=0", "data.step_seconds=8")
        updates = ("optim=muon", "optim.lr=0.01", "optim.weight_decay=0.1", "schedule=linear")
        return run.train("train.max_steps=300", "train.validate_interval=300", *gentle, *updates)

    return once("streaming", train)


@pytest.fixture(scope="session")
def hub(once):
    """A folder of small random models in Hugging Face's layout."""
    from tests.support.tiny_models import write_all

    return once("hub", write_all)


@pytest.fixture(scope="session")
def recogniser(once):
    """Gives the folder of a small random model for `model=pretrained`, by its name."""
    from tests.support.tiny_recognisers import written

    return lambda name: once(f"recogniser-{name}", partial(written, name=name))


@pytest.fixture(scope="session")
def general_run(recogniser, train_set):
    def general_run(folder, name, *settings, data=train_set):
        language = "fas" if name == "mms" else "en"
        model = ("model=pretrained", f"model.pretrained={recogniser(name)}", f"model.language={language}")
        return PlainRun(folder, data, "optim.lr=1e-4").with_model(*model, "model.dropout=0", *settings)

    return general_run


@pytest.fixture(scope="session")
def new_run(hub, train_set):
    from tests.support.tiny_models import FAMILIES

    def new_run(folder, family, *settings, data=train_set):
        model = FAMILIES[family].format(hub=hub, checkout=CHECKOUT).split()
        return PlainRun(folder, data, "optim.lr=1e-3").with_model(*model, *settings)

    return new_run
