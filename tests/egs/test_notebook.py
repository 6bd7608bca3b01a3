"""The notebook, in a real kernel, with small random models."""

import json
import sys

import pytest

from tests.support.harness import CHECKOUT


@pytest.mark.slow
def test_the_notebook_goes_from_a_dataframe_to_an_export(tmp_path, hub, train_set):
    import nbformat
    from jupyter_client import AsyncKernelManager
    from nbclient import NotebookClient

    notebook = nbformat.read(CHECKOUT / "egs/notebook/fine_tune.ipynb", 4)
    (parameters,) = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    settings = ["train.max_steps=2", "data.step_seconds=4", "model.language=en", "device=cpu", "data.valid_share=0.2"]
    parameters.source = f"""
TABLE = {str(train_set)!r}
CANDIDATES = [{str(hub / "whisper")!r}, {str(hub / "wav2vec2")!r}]
OUT = {str(tmp_path)!r}
FORMAT = "hf"
SETTINGS = {settings}
"""
    manager = AsyncKernelManager(transport="ipc", ip=str(tmp_path / "kernel"))
    manager.kernel_spec.argv[0] = sys.executable
    NotebookClient(notebook, manager, timeout=300).execute(cwd=str(tmp_path), cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    _, candidates, trained, tested, heard, exported = [each.data["text/html"] for each in outputs if "data" in each]
    assert "sample:" in candidates
    assert "Validation on" in trained
    assert all(words in tested for words in ("duration under 2 s", "plain_wer&lt;1x", "run/final"))
    assert "Language: en" in heard
    assert f"{tmp_path}/hf" in exported
    assert ">tie<" in exported
    assert json.loads((tmp_path / "run/result.json").read_text())["step"] == 2
    assert (tmp_path / "comparison.html").exists()
