"""Decodes real speech with and without a list of its rare words.

python benchmarks/hotwords.py MODEL CORPUS SPLIT [--weights 0.5 1 2]

CORPUS holds train.jsonl, dev.jsonl and test.jsonl. A word is rare if it has five letters or more, and train.jsonl lacks
it. The list has those of dev and test together, so about half of it is not said in SPLIT. Whisper's prompt holds far
fewer, so it gets those of each four utterances in a row. Each clip is encoded once.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch

from asr_train.audio.reading import load
from asr_train.core.batch import Batch, Row
from asr_train.core.utterance import Utterance
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions
from asr_train.inference.config import DecodingConfig
from asr_train.inference.methods import biased_method
from asr_train.inference.transcriber import Transcriber
from asr_train.models.store.loading import open_model
from asr_train.scoring import results
from asr_train.scoring.error_rates import Pair
from asr_train.scoring.hotwords import score_hotwords
from asr_train.text.normalise import NAMED

BASIC = NAMED["basic"]


def words_in(utterances: Iterable[Utterance]) -> set[str]:
    return {word for each in utterances for word in BASIC(each.text or "").split()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("split", choices=["dev", "test"])
    parser.add_argument("--weights", type=float, nargs="+", default=[DecodingConfig.hotword_weight])
    options = parser.parse_args()
    names, model = ("train", "dev", "test"), open_model(options.model, False)[0].eval()
    splits = {name: list(read_utterances(str(options.corpus / f"{name}.jsonl"), ReadOptions())) for name in names}
    utterances, known = splits[options.split], words_in(splits["train"])

    def rare_in(some: Iterable[Utterance]) -> list[str]:
        return sorted(word for word in words_in(some) - known if len(word) >= 5)

    listed, method = rare_in(splits["dev"] + splits["test"]), biased_method(next(iter(model.named_heads())))
    weights = [0, *options.weights] if method else [0, 1]
    searches = [
        Transcriber(model, DecodingConfig(method, hotwords=listed, hotword_weight=each)).search
        for each in weights
        if method
    ]
    pairs: list[list[Pair]] = [[] for _ in weights]
    for place, each in enumerate(utterances):
        if not method:
            lists = [], rare_in(utterances[place - place % 4 :][:4])
            searches = [Transcriber(model, DecodingConfig(hotwords=own)).search for own in lists]
        samples = torch.from_numpy(load(each.audio))
        batch = Batch.of([samples], [Row(each._replace(language="en"), len(samples))])
        encoded = model.encode_batch(batch, for_search=True)
        for search, own in zip(searches, pairs, strict=True):
            text = model.tokenizer.decode(search(encoded, batch)[0][0].tokens)
            own.append(Pair(each.id, BASIC(each.text or ""), BASIC(text)))
    for weight, own in zip(weights, pairs, strict=True):
        result = results.score(own, "basic") | {"hotwords": score_hotwords(own, listed, BASIC)}
        print(f"{len(listed)} hotwords, weight {weight}\n{results.describe(result)}\n")


if __name__ == "__main__":
    main()
