"""Transcribes with stock transformers alone, one clip at a time, and scores or compares the result.

python benchmarks/stock_transformers.py MODEL MANIFEST [--ours HYPOTHESES]

MODEL is a Hugging Face name or an export. MANIFEST is what `asr-train list` prints, of English audio at 16 kHz.
"""

import argparse
import json
from pathlib import Path

import jiwer
import soundfile
import torch
import transformers


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--ours", type=Path, help="what `asr-train transcribe` printed")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    is_whisper = transformers.AutoConfig.from_pretrained(options.model).model_type == "whisper"
    kind = transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForCTC
    model, processor = kind.from_pretrained(options.model), transformers.AutoProcessor.from_pretrained(options.model)
    rows, heard = [json.loads(line) for line in options.manifest.read_text().splitlines()], {}
    for row in rows:
        inputs = processor(soundfile.read(row["audio"], dtype="float32")[0], sampling_rate=16000, return_tensors="pt")
        tokens = model.generate(**inputs, language="en") if is_whisper else model(**inputs).logits.argmax(-1)
        heard[row["id"]] = " ".join(processor.batch_decode(tokens, skip_special_tokens=is_whisper)[0].split())
    plain = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation()])
    print(f"stock WER {100 * jiwer.wer(plain([row['text'] for row in rows]), plain(list(heard.values()))):.2f}%")
    if options.ours:
        ours = dict(line.split("\t") for line in options.ours.read_text().splitlines())
        different = [key for key in heard if ours[key] != heard[key]]
        print(f"{len(heard) - len(different)} of {len(heard)} transcripts equal ours; different: {different}")


if __name__ == "__main__":
    main()
