"""Opens the data that a command names."""

from argparse import Namespace

from asr_train.data.corpus import Corpus, whole_corpus
from asr_train.data.formats.source import Durations, ReadOptions, Use
from asr_train.data.index.cache import open_index
from asr_train.storage.files import cache_folder


def open_corpus(
    path: str,
    options: Namespace,
    rebuild: bool = False,
    transcripts_beside: bool = True,
    use: Use | None = None,
    durations: Durations = "measured",
) -> Corpus:
    reading = ReadOptions(
        options.format,
        options.audio_root,
        options.channel,
        options.allow_commands,
        transcripts_beside=transcripts_beside,
        columns=options.columns,
        subset=options.subset,
        split=options.split,
        use=use,
        allow_remote=options.allow_remote,
        durations=durations,
    )
    return whole_corpus(path, open_index(path, reading, cache_folder(), rebuild))
