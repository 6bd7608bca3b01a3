"""The commands that make a model from another: `average` and `export`."""

import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from asr_train.checkpoint import averaging, layout
from asr_train.core.errors import UserError
from asr_train.core.outputs import Outputs
from asr_train.core.run_files import saved_steps
from asr_train.core.writing import new_folder
from asr_train.export.ct2 import export_ct2
from asr_train.export.ggml import export_ggml
from asr_train.export.hugging_face import export_hugging_face
from asr_train.export.onnx import export_onnx
from asr_train.models.card import write_card
from asr_train.models.contract import Recogniser
from asr_train.models.loading import open_model
from asr_train.models.metadata import read_metadata

DEFAULT_BEST = 5
# Each with the library that its card names.
_EXPORTS: dict[str, tuple[str, Callable[[Recogniser, Path], float]]] = {
    "hf": ("transformers", partial(export_hugging_face, adapter_only=False)),
    "adapter": ("peft", partial(export_hugging_face, adapter_only=True)),
    "onnx": ("onnx", export_onnx),
    "ct2": ("ctranslate2", export_ct2),
    "ggml": ("whisper.cpp", export_ggml),
}


def average(options: Namespace) -> None:
    run, out = Path(options.run_folder), Outputs(other_inputs=[options.run_folder]).folder(options.out)
    if not (saved := saved_steps(run)):
        raise UserError(f"{run} has no checkpoints. Name a run folder.")
    if options.steps or options.last:
        steps = sorted(set(options.steps or saved[-options.last :]))
    else:
        scores = layout.newest_scores(run)
        if all(scores.get(step) is None for step in saved):
            raise UserError(f"No checkpoint of {run} has a score, so none is best. Use --last or --steps.")
        steps = averaging.best_whole_steps(run, scores, options.best or DEFAULT_BEST)
    if not set(steps) <= set(saved) or len(steps) < (options.best or options.last or 0):
        raise UserError(f"{run} does not have the checkpoints asked for. Those kept are of steps {saved}.")
    for checkpoint in (layout.checkpoint_path(run, step) for step in steps):
        if fault := layout.damage(checkpoint, layout.MODEL):
            raise UserError(f"{checkpoint} is damaged: {fault}. Leave it out with --steps.")
    # The newest checkpoint knows where the run's sources are now.
    newest = saved[-1] if layout.damage(layout.checkpoint_path(run, saved[-1]), layout.MODEL) is None else steps[-1]
    averaging.average(run, steps, read_metadata(layout.checkpoint_path(run, newest) / layout.MODEL), out)
    print(f"Averaged {len(steps)} checkpoint(s), of steps {steps}: {options.out}")


def export(options: Namespace) -> None:
    if options.adapter and options.format != "hf":
        raise UserError("--adapter goes with --format hf.")
    out = Outputs(other_inputs=[options.model]).folder(options.out)
    model, metadata = open_model(
        layout.find_model_and_say_which(options.model), options.trust_code, moved=options.weights_from
    )
    with new_folder(out) as folder, redirect_stdout(sys.stderr):  # libraries print there
        library, write = _EXPORTS["adapter" if options.adapter else options.format]
        gap = write(model, folder)
        write_card(folder, replace(metadata, sources=model.sources), library)
    print(f"Exported to {options.out}. On test signals its log-probabilities are within {gap:.1e} of the original's.")
