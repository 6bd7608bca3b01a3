"""A little speech on which to check an export."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from asr_train.audio.reading import AudioError, load
from asr_train.config.stored import read_config, read_record
from asr_train.core.errors import UserError
from asr_train.core.schema import build
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.config import DataConfig
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.storage.run_files import CONFIG, FINAL
from asr_train.storage.stores import is_url

_CLIPS = 20
_LONGEST = 20 * SAMPLE_RATE


def first_clips(path: str, options: ReadOptions) -> list[np.ndarray]:
    try:
        clips = [load(each.audio)[:_LONGEST] for each in islice(read_utterances(path, options), _CLIPS)]
    except AudioError as error:
        raise UserError(f"Cannot read the speech in {path}: {error}") from error
    return [clip for clip in clips if len(clip) >= SHORTEST_SAMPLES]


def clips_of_its_run(model: Path) -> list[np.ndarray]:
    """From the validation or training data of a final/ or a checkpoint's model, if they are still on this machine.

    A stored config is not trusted to run commands or to reach the network.
    """
    config = model.absolute().parent / CONFIG
    if model.name not in (FINAL, "model") or not config.is_file():
        return []
    with suppress(UserError):
        data = replace(build(DataConfig, read_config(config).get("data")), allow_commands=False, allow_remote=False)
        corpus, *_ = *data.corpora("valid").values(), *data.corpora("train").values()
        options = data.read_options(corpus, "valid")
        project = Path(read_record(config).working_directory or "")
        if not (is_url(corpus.path) or is_url(options.audio_root or "")):
            root = options.audio_root and str(project / options.audio_root)
            return first_clips(str(project / corpus.path), replace(options, audio_root=root))
    return []
