"""Transcribes long recordings with one runtime, and prints the error rate, the segments' timing and the speed.

python benchmarks/long_form.py RUNTIME MODEL FOLDER... --language en

Each FOLDER comes from long_recordings.py. MODEL is what that runtime opens. Each runtime has its own defaults.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import soundfile
import torch
from long_recordings import Timed, truth_of
from rapidfuzz.distance import Levenshtein

from asr_train.text.normalise import NAMED
from asr_train.text.scripts import join, words_of

Runtime = Callable[[list[Path]], list[list[Timed]]]  # gives each recording's segments
NEAR_SECONDS = 1.0


def ours(name: str, language: str, by_word: bool = False) -> Runtime:
    from asr_train.data.corpus import whole_corpus
    from asr_train.data.index.cache import index_of_files
    from asr_train.inference import transcribing

    model = transcribing.open_for_decoding(transcribing.ModelChoice(name))

    def transcribe(paths: list[Path]) -> list[list[Timed]]:
        with index_of_files([str(path) for path in paths]) as index:
            batching = model.batching(transcribing.DecodingOptions())
            found = model.transcribe_corpus(
                whole_corpus("recordings", index), model.transcriber({"language": language}, by_word), batching
            )
        if by_word:
            return [[(each.word, each.start, each.end) for each in found[row].words or ()] for row in range(len(paths))]
        return [[(each.text, each.start, each.end) for each in found[row].segments or ()] for row in range(len(paths))]

    return transcribe


def stock(name: str, language: str) -> Runtime:
    import transformers

    transformers.logging.set_verbosity_error()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(name)

    def transcribe(paths: list[Path]) -> list[list[Timed]]:
        audio = [soundfile.read(path, dtype="float32")[0] for path in paths]
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        inputs = processor(audio, sampling_rate=16_000, return_tensors="pt", **whole)
        found = model.generate(**inputs, language=language, return_timestamps=True, return_segments=True)["segments"]
        return [
            [
                (processor.decode(each["tokens"], skip_special_tokens=True), float(each["start"]), float(each["end"]))
                for each in segments
            ]
            for segments in found
        ]

    return transcribe


def faster(name: str, language: str) -> Runtime:
    import ctranslate2
    from faster_whisper import WhisperModel

    ctranslate2.set_random_seed(0)  # it samples when a window fails
    model = WhisperModel(name, "cpu", cpu_threads=torch.get_num_threads())
    return lambda paths: [
        [(each.text, each.start, each.end) for each in model.transcribe(str(path), language)[0]] for path in paths
    ]


def score(paths: list[Path], found: list[list[Timed]], language: str) -> dict[str, float]:
    """Errors are counted in words for English, and in characters for Mandarin."""
    normalise = NAMED["english" if language == "en" else "basic"]
    errors, units, in_time, ends_found = 0, 0, [], []
    for path, segments in zip(paths, found, strict=True):
        sentences = truth_of(path)
        said, heard = (
            words_of(normalise(join(texts)))
            for texts in ([each["text"] for each in sentences], [text.strip() for text, _, _ in segments])
        )
        errors, units = errors + Levenshtein.distance(said, heard), units + len(said)
        true, ours = timed_units([word for each in sentences for word in each["words"]]), timed_units(segments)
        in_time += [word[1] < segment[2] and segment[1] < word[2] for word, segment in matched(true, ours)]
        edges = np.array([0.0, *(moment for _, start, end in segments for moment in (start, end))])
        ends_found += [np.abs(edges - each["end"]).min() <= NEAR_SECONDS for each in sentences[:-1]]
    return {
        "error_rate": round(100 * errors / units, 2),
        "segments": sum(map(len, found)),
        "words_in_their_segment": round(100 * float(np.mean(in_time)), 1),
        "sentence_ends_found": round(100 * float(np.mean(ends_found)), 1),
    }


def score_words(paths: list[Path], found: list[list[Timed]], language: str) -> dict[str, float]:
    """The error rate, and the percentage of the right words whose middle is more than 0.2 s from the true one."""
    misses = []
    for path, words in zip(paths, found, strict=True):
        true = timed_units([word for each in truth_of(path) for word in each["words"]])
        for word, heard in matched(true, timed_units(words)):
            misses.append(abs(word[1] + word[2] - heard[1] - heard[2]) / 2 > 0.2)
    return {"error_rate": score(paths, found, language)["error_rate"], "mistimed": 100 * float(np.mean(misses))}


def matched(true: list[Timed], heard: list[Timed]) -> Iterator[tuple[Timed, Timed]]:
    for block in Levenshtein.opcodes([each[0] for each in true], [each[0] for each in heard]).as_matching_blocks():
        yield from zip(true[block.a : block.a + block.size], heard[block.b :], strict=False)


def timed_units(spans: list[Timed]) -> list[Timed]:
    return [(unit, start, end) for text, start, end in spans for unit in words_of(NAMED["basic"](text))]


RUNTIMES = {"ours": ours, "transformers": stock, "faster-whisper": faster}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", choices=list(RUNTIMES))
    parser.add_argument("model")
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--language", default="en")
    parser.add_argument("--segments", type=Path, help="write them here")
    options = parser.parse_args()
    paths = [path for folder in options.folders for path in sorted(folder.glob("*.flac"))]
    transcribe, started = RUNTIMES[options.runtime](options.model, options.language), time.perf_counter()
    found = transcribe(paths)
    seconds = round(time.perf_counter() - started, 1)
    if options.segments:
        options.segments.write_text("".join(f"{json.dumps(each, ensure_ascii=False)}\n" for r in found for each in r))
    print(options.runtime, options.model, json.dumps(score(paths, found, options.language) | {"seconds": seconds}))


if __name__ == "__main__":
    main()
