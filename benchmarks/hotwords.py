"""Decodes real speech with and without a glossary of its rare words.

python benchmarks/hotwords.py MODEL CORPUS SPLIT [--weights 0.5 1 2]

CORPUS holds train.jsonl, dev.jsonl and test.jsonl. A word is rare if it has five letters or more, and train.jsonl lacks
it. The glossary has those of SPLIT, among 1,000 words that train.jsonl has once and SPLIT lacks. It is used as by
`asr-train adapt`, which also turns on a beam. Each clip is encoded once.
"""

import argparse
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

from asr_train.data.corpus import Corpus
from asr_train.data.formats.source import ReadOptions
from asr_train.inference.config import DecodingConfig, with_a_beam
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import open_for_decoding
from asr_train.models.frozen_outputs import FrozenOutputs
from asr_train.scoring import results
from asr_train.scoring.hotwords import score_hotwords
from asr_train.text.normalise import NAMED
from asr_train.tools.corpora import open_corpus

BASIC = NAMED["basic"]
OTHERS = 1000


def long_words(corpus: Corpus) -> Counter[str]:
    return Counter(word for each in corpus.index for word in BASIC(each.text or "").split() if len(word) >= 5)


def glossary(train: Corpus, tested: Corpus) -> list[str]:
    known = long_words(train)
    said = long_words(tested)
    rare = [word for word in said if word not in known]
    unsaid = [word for word, count in known.items() if count == 1 and word not in said]
    return sorted(rare + random.Random(0).sample(unsaid, OTHERS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("corpus", type=Path)
    parser.add_argument("split", choices=["dev", "test"])
    parser.add_argument("--weights", type=float, nargs="+", default=[0, DecodingConfig.hotword_weight])
    options = parser.parse_args()
    train = open_corpus(str(options.corpus / "train.jsonl"), ReadOptions())
    tested = open_corpus(str(options.corpus / f"{options.split}.jsonl"), ReadOptions(use="test"))
    terms = glossary(train, tested)

    opened = open_for_decoding(ModelChoice(options.model))
    opened.model.keep_frozen_outputs(FrozenOutputs(2e9))
    beam = with_a_beam(DecodingConfig(), opened.model.named_heads())
    configs = {"greedy search": DecodingConfig()}
    for weight in options.weights:
        configs[f"a beam, and {len(terms)} terms of weight {weight}"] = replace(
            beam, hotwords=terms, hotword_weight=weight
        )
    for name, config in configs.items():
        transcriber = Transcriber(opened.model, config, language="en")
        found = opened.transcribe_corpus(tested, transcriber, opened.batching(DecodingOptions()))
        pairs = tested.pairs({row: transcript.text for row, transcript in found.items()}, BASIC)
        result = results.score(pairs, "basic") | {"hotwords": score_hotwords(pairs, terms, BASIC)}
        print(f"With {name}\n{results.describe(result)}\n", flush=True)


if __name__ == "__main__":
    main()
