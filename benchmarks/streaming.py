"""Prints a streaming model's real-time factor, how late its words come, and its memory over an hour.

pip install pocketsphinx
python benchmarks/streaming.py MODEL MANIFEST

The audio is given 10 ms at a time. A word's delay is from its end, by pocketsphinx's alignment of the reference, to how
much audio had been given when it appeared. That leaves out the computing time. Only correct words count.
"""

import argparse
import re
import time
from itertools import cycle

import numpy as np
import psutil
import torch
from pocketsphinx import Decoder
from rapidfuzz.distance import Levenshtein

from asr_train import api
from asr_train.audio.reading import load
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions

RATE, PIECE = 16_000, 160


def word_ends(aligner: Decoder, samples: np.ndarray, text: str) -> list[float] | None:
    """None if it does not know a word, or finds no alignment."""
    if not all(map(aligner.lookup_word, words := text.lower().split())):
        return None
    aligner.set_align_text(text.lower())
    aligner.start_utt()
    aligner.process_raw((samples * 32767).astype(np.int16).tobytes(), full_utt=True)
    aligner.end_utt()
    ends = [(each.end_frame + 1) / 100 for each in aligner.seg() or () if re.match(r"\w", each.word)]
    return ends if len(ends) == len(words) else None


def appearances(stream: api.Stream, samples: np.ndarray) -> tuple[list[str], list[float]]:
    """The words, and when each was first there whole. Those that only `finish` brings count at the clip's end."""
    seen = []
    for start in range(0, len(samples), PIECE):
        stream.accept(samples[start : start + PIECE])
        seen.append(((start + PIECE) / RATE, stream.text.split()))
    words = stream.finish().split()
    seen.append((len(samples) / RATE, words))
    return words, [next(when for when, some in seen if some[: n + 1] == words[: n + 1]) for n in range(len(words))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("manifest")
    options = parser.parse_args()
    torch.set_num_threads(1)
    model, aligner = api.load(options.model), Decoder(loglevel="FATAL", bestpath=False)
    clips = [(load(each.audio), each.text or "") for each in read_utterances(options.manifest, ReadOptions())]
    references = [word_ends(aligner, *clip) for clip in clips]
    for chunk_ms in (320, 640):
        delays, started = [], time.perf_counter()
        for samples, _ in clips:
            (stream := model.stream(chunk_ms)).accept(samples)
            stream.finish()
        factor = (time.perf_counter() - started) * RATE / sum(len(samples) for samples, _ in clips)
        for (samples, text), ends in zip(clips, references, strict=True):
            words, times = appearances(model.stream(chunk_ms), samples)
            for said, heard, size in Levenshtein.opcodes(text.split(), words).as_matching_blocks() if ends else ():
                delays += [1000 * (times[heard + n] - ends[said + n]) for n in range(size)]
        median, late = np.percentile(delays, [50, 90])
        print(
            f"{chunk_ms} ms: real-time factor {factor:.4f}; delay of {len(delays)} words: "
            f"median {median:.0f} ms, 90% within {late:.0f} ms"
        )
    stream, given, sizes = model.stream(640), 0, {}
    for samples, _ in cycle(clips):
        stream.accept(samples)
        given += len(samples)
        sizes.setdefault(given // (600 * RATE), psutil.Process().memory_info().rss / 1e6)
        if given > 3600 * RATE:
            break
    print("MB every ten minutes of one stream:", *(f"{each:.1f}" for each in sizes.values()))


if __name__ == "__main__":
    main()
