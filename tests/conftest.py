import os
from functools import partial
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if os.uname().sysname == "Darwin" else "lo")
# On AMX, torch's bf16 convolutions are wrong for 8 input channels and a kernel of 8, which our tiny wav2vec2 has.
os.environ.update(ONEDNN_MAX_CPU_ISA="AVX512_CORE_BF16")

import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support.corpora import tone_corpus  # noqa: E402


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
def train_set(tmp_path_factory):
    """24 clips, about 7 steps an epoch."""
    return tone_corpus(tmp_path_factory.mktemp("train"), 24, seed=0)


@pytest.fixture(scope="session")
def valid_set(tmp_path_factory):
    return tone_corpus(tmp_path_factory.mktemp("valid"), 7, seed=1, name="valid")


@pytest.fixture(scope="session")
def two_clips(tmp_path_factory):
    """A random model writes until its limit, which would take most of a test's time with more clips."""
    return tone_corpus(tmp_path_factory.mktemp("two_clips"), 2, seed=1, name="valid")


@pytest.fixture(scope="session")
def trained(tmp_path_factory, train_set, valid_set):
    """A run that has learnt the tones well enough for its transcripts to mean something."""
    from tests.support.harness import Run

    run = Run(tmp_path_factory.mktemp("trained"), train_set, f"data.valid={valid_set}", "model.family=conformer")
    return run.train(
        "train.max_steps=240", "train.validate_interval=80", "optim.lr=0.01", "checkpoint.avg_nbest_model=1"
    )


@pytest.fixture(scope="session")
def knows_pauses(tmp_path_factory, trained):
    """That model has never heard a pause, and writes letters in one. This one has."""
    from tests.support.corpora import corpus_with_pauses
    from tests.support.harness import Run

    folder = tmp_path_factory.mktemp("knows_pauses")
    run = Run(folder / "run", corpus_with_pauses(folder, 16), "model.family=conformer", "data.step_seconds=12")
    return run.train(f"init_from.path={trained.folder}", "train.max_steps=80", "optim.lr=0.005")


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """A folder of small random models in Hugging Face's layout."""
    from tests.support.tiny_models import write_all

    return write_all(tmp_path_factory.mktemp("hub"))


@pytest.fixture(scope="session")
def recogniser(tmp_path_factory):
    """Gives the folder of a small random model for `model=pretrained`, by its name."""
    from tests.support.tiny_recognisers import written

    return partial(written, tmp_path_factory.mktemp("recognisers"))


@pytest.fixture(scope="session")
def general_run(recogniser, train_set):
    from tests.support.harness import Run

    def general_run(folder, name, *settings, data=train_set):
        run = Run(folder, data, "optim.lr=1e-4", "model=pretrained", f"model.pretrained={recogniser(name)}")
        common = [each for each in run.settings if not each.startswith("model.") or "pretrained" in each]
        run.settings = [*common, f"model.language={'fas' if name == 'mms' else 'en'}", "model.dropout=0", *settings]
        return run

    return general_run


@pytest.fixture(scope="session")
def new_run(hub, train_set):
    from tests.support.harness import CHECKOUT, Run
    from tests.support.tiny_models import FAMILIES

    def new_run(folder, family, *settings, data=train_set):
        run = Run(folder, data, "optim.lr=1e-3")
        common = [each for each in run.settings if not each.startswith("model.")]
        run.settings = [*common, *FAMILIES[family].format(hub=hub, checkout=CHECKOUT).split(), *settings]
        return run

    return new_run


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory, train_set, valid_set):
    """Like `trained`, with an attention decoder."""
    from tests.support.harness import Run

    settings = (f"data.valid={valid_set}", "model.family=conformer", "model.decoder_layers=1", "model.ctc_weight=0.5")
    run = Run(tmp_path_factory.mktemp("hybrid"), train_set, *settings, "train.validate_interval=300")
    return run.train("train.max_steps=300", "optim.lr=0.01")


@pytest.fixture(scope="session")
def streaming(tmp_path_factory, valid_set):
    """Like `trained`, as a streaming transducer with CTC beside it. It has heard pauses."""
    from tests.support.corpora import corpus_with_pauses
    from tests.support.harness import STREAMING, Run

    folder = tmp_path_factory.mktemp("streaming")
    data = f"[{tone_corpus(folder / 'short', 300)},{corpus_with_pauses(folder, 30)}]"
    run = Run(
        folder / "run",
        data,
        f"data.valid={valid_set}",
        "model.family=conformer",
        *STREAMING,
        "model.deep_subsampling=true",
    )
    gentle = ("model.specaugment.time_width=0", "model.dropout=0", "data.step_seconds=8", "optim=muon")
    return run.train("train.max_steps=300", "train.validate_interval=300", "optim.lr=0.01", "schedule=linear", *gentle)
