"""Transcribes audio files with the model in this folder: python transcribe.py FILE...

It needs only: pip install torch transformers soundfile soxr
If the folder holds an adapter, add peft.
"""

import json
import sys
from pathlib import Path
from typing import Any

import soundfile
import soxr
import torch
import transformers


def load_model(folder: Path, kind: Any) -> Any:
    if not (folder / "adapter_config.json").exists():
        return kind.from_pretrained(folder)
    from peft import PeftModel

    adapter = json.loads((folder / "adapter_config.json").read_bytes())
    base = kind.from_pretrained(adapter["base_model_name_or_path"], revision=adapter["revision"])
    if (folder / "generation_config.json").exists():
        base.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return PeftModel.from_pretrained(base, folder).merge_and_unload()


@torch.no_grad()
def main(paths: list[str]) -> None:
    folder = Path(__file__).parent
    processor = transformers.AutoProcessor.from_pretrained(folder)
    is_whisper = isinstance(processor, transformers.WhisperProcessor)
    model = load_model(folder, transformers.AutoModelForSpeechSeq2Seq if is_whisper else transformers.AutoModelForCTC)
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        mono = soxr.resample(samples.mean(axis=1), rate, 16000)
        is_long = is_whisper and len(mono) > processor.feature_extractor.n_samples
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True} if is_long else {}
        inputs = processor(mono, sampling_rate=16000, return_tensors="pt", **whole)
        tokens = (
            model.generate(**inputs, return_timestamps=is_long) if is_whisper else model(**inputs).logits.argmax(-1)
        )
        text = processor.batch_decode(tokens, skip_special_tokens=is_whisper)[0]
        print(f"{Path(path).stem}\t{' '.join(text.split())}")


if __name__ == "__main__":
    main(sys.argv[1:])
