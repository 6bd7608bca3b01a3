"""Gives English transcripts the case and punctuation that whisper-tiny hears, which are then model-labelled.

python benchmarks/punctuate.py IN.jsonl > OUT.jsonl
"""

import argparse
import json
import re
from pathlib import Path

import soundfile
import transformers
from rapidfuzz.distance import Levenshtein

MODEL, BATCH = "openai/whisper-tiny", 16


def punctuated(text: str, hypothesis: str) -> str:
    said, heard = text.split(), hypothesis.replace('"', "").split()
    for block in Levenshtein.opcodes([re.sub(r"[^a-z']", "", word.lower()) for word in heard], list(said)):
        if block.tag in ("equal", "replace"):
            for place, word in enumerate(heard[block.src_start : block.src_end], block.dest_start):
                mark = word[-1] if word[-1] in ".,?!" else ""
                said[place] = (said[place].capitalize() if word[0].isupper() else said[place]) + mark
    return " ".join(said)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    rows = list(map(json.loads, parser.parse_args().manifest.read_text().splitlines()))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    for start in range(0, len(rows), BATCH):
        audio = [soundfile.read(row["audio"], dtype="float32")[0] for row in rows[start : start + BATCH]]
        inputs = processor(audio, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)
        heard = processor.batch_decode(model.generate(**inputs, language="en"), skip_special_tokens=True)
        for row, hypothesis in zip(rows[start:], heard, strict=False):
            print(json.dumps(row | {"text": punctuated(row["text"], hypothesis)}))


if __name__ == "__main__":
    main()
