"""The commands that make a model from another: `average` and `export`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from asr_train.checkpoint import averaging, layout
from asr_train.core.errors import UserError
from asr_train.data.formats.source import ReadOptions
from asr_train.export.ct2 import export_ct2
from asr_train.export.ggml import export_ggml
from asr_train.export.hugging_face import export_hugging_face
from asr_train.export.onnx import export_onnx
from asr_train.export.sherpa.writing import SherpaSettings, can_stream, export_sherpa
from asr_train.inference.config import USUAL_CHUNK_MS
from asr_train.models.contract import Recogniser
from asr_train.models.store.card import write_card
from asr_train.models.store.loading import open_model
from asr_train.models.store.metadata import ModelMetadata, read_metadata
from asr_train.storage.outputs import Outputs
from asr_train.storage.run_files import saved_steps
from asr_train.storage.writing import new_folder
from asr_train.tools.sample_speech import clips_of_its_run, first_clips

logger = logging.getLogger(__name__)

DEFAULT_BEST = 5
# Each with the library that its card names.
_EXPORTS: dict[str, tuple[str, Callable[..., float]]] = {
    "hf": ("transformers", partial(export_hugging_face, adapter_only=False)),
    "adapter": ("peft", partial(export_hugging_face, adapter_only=True)),
    "onnx": ("onnx", export_onnx),
    "ct2": ("ctranslate2", export_ct2),
    "ggml": ("whisper.cpp", export_ggml),
    "sherpa": ("sherpa-onnx", export_sherpa),
}


def average(options: Namespace) -> None:
    run = Path(options.run_folder)
    out = Outputs(other_inputs=[options.run_folder]).folder(options.out)
    saved = saved_steps(run)
    if not saved:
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
        fault = layout.damage(checkpoint, layout.MODEL)
        if fault:
            raise UserError(f"{checkpoint} is damaged: {fault}. Leave it out with --steps.")
    # The newest checkpoint knows where the run's sources are now.
    newest = saved[-1] if layout.damage(layout.checkpoint_path(run, saved[-1]), layout.MODEL) is None else steps[-1]
    averaging.average(run, steps, read_metadata(layout.checkpoint_path(run, newest) / layout.MODEL), out)
    print(f"Averaged {len(steps)} checkpoint(s), of steps {steps}: {options.out}")


def export(options: Namespace) -> None:
    if options.adapter and options.format != "hf":
        raise UserError("--adapter goes with --format hf.")
    if options.format != "sherpa" and (options.chunk_ms or options.int8 or options.check_on):
        raise UserError("--chunk-ms, --int8 and --check-on go with --format sherpa.")
    out = Outputs(other_inputs=[options.model, options.check_on]).folder(options.out)
    name = layout.find_model_and_say_which(options.model)
    model, metadata = open_model(name, options.trust_code, moved=options.weights_from)
    library, write = _EXPORTS["adapter" if options.adapter else options.format]
    if metadata.decoding.get("lm"):
        logger.warning("The model's stored language model is not exported, so the export's transcripts will differ.")
    without_transducer = options.format in ("onnx", "sherpa") and _decodes_past_its_transducer(model, metadata)
    if without_transducer:
        _drop_the_transducer(options, model, metadata)
    is_rounded_or_chunked = False
    if options.format == "sherpa":
        settings = _for_sherpa(options, Path(name), model, metadata)
        write = partial(write, settings=settings)
        is_rounded_or_chunked = bool(settings.int8 or settings.chunk_ms)
    lacks_its_head = options.format == "onnx" and {"ctc", "transducer"} <= set(model.named_heads())
    if lacks_its_head:
        logger.warning("--format onnx writes only the CTC head. For the transducer, use --format sherpa.")
    if is_rounded_or_chunked or lacks_its_head or without_transducer:  # the scores on record may not be this export's
        metadata = replace(metadata, training={key: each for key, each in metadata.training.items() if key != "scores"})
    with new_folder(out) as folder, redirect_stdout(sys.stderr):  # libraries print there
        gap = write(model, folder)
        write_card(folder, replace(metadata, sources=model.sources), library)
    what = "outputs" if options.format == "sherpa" else "log-probabilities"
    when = ", before they were rounded to 8 bits" if options.int8 else ""
    print(f"Exported to {options.out}. On test signals its {what} are within {gap:.1e} of the original's{when}.")


def _decodes_past_its_transducer(model: Recogniser, metadata: ModelMetadata) -> bool:
    """As after DPO or GRPO, which leave the transducer behind."""
    return "transducer" in model.named_heads() and metadata.decoding.get("method") in ("ctc_greedy", "ctc_beam")


def _drop_the_transducer(options: Namespace, model: Recogniser, metadata: ModelMetadata) -> None:
    cause = f"The model decodes with {metadata.decoding['method']}"
    remedy = "For its transducer, first run `evaluate` with --method transducer_beam --save-decoding."
    if options.chunk_ms not in (None, "none"):
        raise UserError(f"{cause}, and --chunk-ms needs a transducer. {remedy}")
    if options.format == "sherpa":
        logger.warning("%s, so its CTC head is exported, which cannot stream there. %s", cause, remedy)
    model.register_module("transducer", None)


def _for_sherpa(options: Namespace, folder: Path, model: Recogniser, metadata: ModelMetadata) -> SherpaSettings:
    chunk_ms = None if options.chunk_ms == "none" else options.chunk_ms
    if options.chunk_ms is None and can_stream(model):
        chunk_ms = metadata.decoding.get("chunk_ms") or USUAL_CHUNK_MS
        logger.info("The export streams in chunks of %d ms. --chunk-ms sets another size, or `none`.", chunk_ms)
    if metadata.decoding.get("hotwords"):
        logger.warning("The model's stored hotwords are not exported. Give them to sherpa-onnx in a file.")
    speech = first_clips(options.check_on, ReadOptions(use="test")) if options.check_on else clips_of_its_run(folder)
    beam = metadata.decoding["beam"] if metadata.decoding.get("method") == "transducer_beam" else 1
    return SherpaSettings(chunk_ms, options.int8, speech, beam)
