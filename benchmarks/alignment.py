"""Measures `asr-train align` on recordings whose words have known times, with clean and with damaged transcripts.

python benchmarks/alignment.py MODEL FOLDER

FOLDER comes from long_recordings.py. The model hears each recording once, and each transcript is then cut as `align`
cuts it. A damaged transcript lacks a tenth of the sentences, and has as many from another book at random places.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path
from typing import Any

from long_recordings import truth_of

from asr_train.core.batch import Row
from asr_train.data.corpus import whole_corpus
from asr_train.data.index.cache import index_of_files
from asr_train.inference import transcribing
from asr_train.inference.aligning import align_recording
from asr_train.inference.cutting import Cuts, Limits
from asr_train.inference.transcript import Transcript
from asr_train.text.scripts import join, words_of

DRAWS = 5  # of the damage
Sentences = list[dict[str, Any]]


def clean_counts(cuts: Cuts, sentences: Sentences) -> Counter[str]:
    """Cuts and what is left out together hold the whole transcript, in order, which tells each cut's words."""
    owners = iter([sentence for sentence in sentences for _ in sentence["words"]])
    counts = Counter(words=sum(len(each["words"]) for each in sentences)) + exact_counts(cuts, sentences)
    for piece in sorted([*cuts.kept, *cuts.left_out], key=lambda each: each.start + each.end):
        for _, sentence in zip(words_of(piece.text), owners, strict=False):
            overlaps = piece.start < sentence["end"] and sentence["start"] < piece.end
            counts["placed"] += overlaps and piece in cuts.kept
    for _, start, end in (word for each in sentences for word in each["words"]):
        counts["speech"] += round(1000 * (end - start))
        counts["kept"] += round(1000 * sum(max(min(end, cut.end) - max(start, cut.start), 0) for cut in cuts.kept))
    return counts


def exact_counts(cuts: Cuts, sentences: Sentences) -> Counter[str]:
    """A cut is exactly right if its words are just those whose middles lie within it."""
    words, counts = [word for each in sentences for word in each["words"]], Counter(cuts=len(cuts.kept))
    for cut in cuts.kept:
        said = [word for word, start, end in words if cut.start <= (start + end) / 2 < cut.end]
        counts["right"] += (is_right := said == words_of(cut.text))
        counts["right_words"] += is_right * len(said)
    return counts


def damaged(sentences: Sentences, foreign: list[str], seed: int) -> tuple[str, int]:
    """The transcript, and how many of its words are really said."""
    chance, count = random.Random(seed), round(len(sentences) / 10)
    removed = chance.sample(range(len(sentences)), count)
    texts = [each["text"] for number, each in enumerate(sentences) if number not in removed]
    said = len(words_of(join(texts)))
    for text in chance.sample(foreign, count):
        texts.insert(chance.randint(0, len(texts)), text)
    return join(texts), said


def measure(rows: list[Row], heard: list[Transcript], limits: Limits) -> dict[str, float]:
    truths = [truth_of(Path(row.utterance.audio.path)) for row in rows]
    clean: Counter[str] = Counter()
    broken: Counter[str] = Counter()
    for row, transcript, sentences in zip(rows, heard, truths, strict=True):
        foreign = [each["text"] for other in truths if other is not sentences for each in other]
        versions = [(join(each["text"] for each in sentences), 0)]
        versions += [damaged(sentences, foreign, seed) for seed in range(DRAWS if foreign else 0)]
        for text, said in versions:
            cuts = align_recording(Row(row.utterance._replace(text=text), row.samples), transcript, limits)
            broken += exact_counts(cuts, sentences) + Counter(words=said) if said else Counter()
            clean += Counter() if said else clean_counts(cuts, sentences)
    shares = {
        "words_in_a_cut_of_their_sentence": (clean["placed"], clean["words"]),
        "speech_kept": (clean["kept"], clean["speech"]),
        "cuts_exactly_right": (clean["right"], clean["cuts"]),
        "damaged_cuts_exactly_right": (broken["right"], broken["cuts"]),
        "damaged_words_in_right_cuts": (broken["right_words"], broken["words"]),
    }
    return {"cuts": clean["cuts"]} | {key: round(100 * a / b, 1) for key, (a, b) in shares.items() if b}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    model = transcribing.open_for_decoding(transcribing.ModelChoice(options.model))
    transcriber = model.transcriber({}, detailed=True)
    batching = model.batching(transcribing.DecodingOptions())
    with index_of_files(sorted(map(str, options.folder.glob("*.flac")))) as index:
        heard = model.transcribe_corpus(whole_corpus("recordings", index), transcriber, batching)
        rows = [Row(utterance, int(samples)) for utterance, samples in zip(index, index.samples, strict=True)]
    print(json.dumps(measure(rows, [heard[place] for place in range(len(rows))], Limits())))


if __name__ == "__main__":
    main()
