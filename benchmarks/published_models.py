"""Compares our transcripts with stock transformers', for a pretrained model as it is published.

python benchmarks/published_models.py MODEL MANIFEST

It takes the 20 shortest clips of the manifest. Each side decodes them one at a time, and in one batch.
"""

import argparse
import warnings
from typing import Any

import numpy as np
import torch
import transformers

from asr_train import api
from asr_train.audio.reading import load
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions

CLIPS = 20
AUTO_CLASSES = {"CTC": "AutoModelForCTC", "TDT": "AutoModelForTDT", "NNT": "AutoModelForRNNT"}


def by_stock(network: Any, processor: Any, clips: list[np.ndarray]) -> list[str]:
    ask = getattr(processor, "apply_transcription_request", None)
    inputs = ask(clips) if ask else processor(clips, sampling_rate=16_000, return_tensors="pt")
    tokens = network.generate(**inputs, **{"max_new_tokens": 200} if ask else {})
    texts = processor.batch_decode(getattr(tokens, "sequences", tokens), skip_special_tokens=True)
    return [" ".join(text.split()) for text in texts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("manifest")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    clips = sorted((load(each.audio) for each in read_utterances(options.manifest, ReadOptions())), key=len)[:CLIPS]
    ours = api.load(options.model)
    found = {"ours, alone": [ours.transcribe(clip) for clip in clips], "ours, batched": ours.transcribe(clips)}
    architecture = transformers.AutoConfig.from_pretrained(options.model).architectures[0]
    auto_class = getattr(transformers, AUTO_CLASSES.get(architecture[-3:], "AutoModelForSpeechSeq2Seq"))
    stock = (
        auto_class.from_pretrained(options.model, dtype=torch.float32),
        transformers.AutoProcessor.from_pretrained(options.model),
    )
    alone, found["stock, batched"] = [by_stock(*stock, [clip])[0] for clip in clips], by_stock(*stock, clips)
    print(f"{options.model}, {sum(map(len, clips)) / 16_000:.0f} s, such as: {alone[-1]}")
    for name, texts in found.items():
        print(f"{name}: {sum(map(str.__eq__, alone, texts))} of {len(clips)} are those of stock transformers, alone")


if __name__ == "__main__":
    main()
