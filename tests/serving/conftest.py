import contextlib
import signal
import sys
from types import SimpleNamespace

import pytest

from tests.support.harness import finish, program

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")

KEY = "sk-of/the(tests)="


@contextlib.contextmanager
def serving(model, scratch, *options, key=""):
    """A real server on a free port of loopback, with its temporary files in `scratch`."""
    env = {"ASR_TRAIN_API_KEY": key, "TMPDIR": str(scratch), "OMP_NUM_THREADS": "1"}
    process = program(sys.executable, "-m", "asr_train.cli", "serve", model, "--port=0", *options, env=env)
    try:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), finish(process).err
        client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0)
        yield SimpleNamespace(url=url, client=client, process=process, scratch=scratch)
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="session")
def whisper_server(tmp_path_factory):
    with serving("openai/whisper-tiny", tmp_path_factory.mktemp("uploads"), "--max-minutes=20", key=KEY) as server:
        yield server
