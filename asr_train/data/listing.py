"""A corpus as a manifest of ours."""

import json
from collections.abc import Iterator

from asr_train.core.utterance import SAMPLE_RATE
from asr_train.data.corpus import Corpus
from asr_train.data.formats.native import as_row
from asr_train.storage.outputs import Kind

MANIFEST = Kind("a manifest", rb'\{"id": "[^\n]*", "audio": "[^\n]*", "start": ')


def manifest_lines(corpus: Corpus) -> Iterator[str]:
    for row in corpus.rows.tolist():
        utterance = corpus.index[row]
        samples = int(corpus.index.samples[row])
        length = samples / SAMPLE_RATE if samples else utterance.audio.duration
        yield json.dumps(as_row(utterance, length), ensure_ascii=False) + "\n"
