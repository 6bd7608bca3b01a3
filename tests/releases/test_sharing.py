"""A release's model folders hold local paths. What is written from them today holds none."""

import json

import pytest

from tests.releases import archive
from tests.releases.test_stored import RECORDS, asr_train, rows_of, transcribe


@pytest.mark.parametrize("case", ["whisper_lora", "speech_llm", "speech_llm_wav2vec2", "pretrained_tdt_grown"])
def test_an_average_of_a_released_checkpoint_has_no_path_and_the_same_transcripts(tmp_path, case):
    project = archive.unpack("76b645f", tmp_path / "project")
    step = RECORDS["76b645f", case]["checkpoint_step"]

    def with_paths(folder):
        return [file for file in folder.rglob("*") if file.is_file() and bytes(project) in file.read_bytes()]

    assert with_paths(project / f"exp/{case}/final")
    asr_train(project, ["average", f"exp/{case}", "shared", "--steps", step])
    assert with_paths(project / "shared") == []
    assert "hub/" not in json.dumps([file.read_text() for file in project.glob("shared/**/model.json")])
    checkpoint = f"exp/{case}/checkpoints/step-{step:09d}"
    rows = rows_of(asr_train(project, transcribe("shared"), transcribe(checkpoint)))
    assert rows[: len(rows) // 2] == rows[len(rows) // 2 :]
