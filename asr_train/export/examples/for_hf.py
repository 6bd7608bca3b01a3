"""Transcribes audio files with the model in this folder: python transcribe.py FILE...

It needs only: pip install torch transformers soundfile soxr
If the folder holds an adapter, add peft.
"""

import json
import re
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


def transcribe(model: Any, processor: Any, recipe: dict[str, Any], samples: Any) -> str:
    is_whisper = isinstance(processor, transformers.WhisperProcessor)
    is_long = is_whisper and len(samples) > processor.feature_extractor.n_samples
    options = dict(recipe["options"])
    if is_long:
        options.update(truncation=False, padding="longest", return_attention_mask=True)
    inputs = getattr(processor, recipe["method"])(audio=samples, **options)
    if recipe["auto_class"] == "AutoModelForCTC":
        text = processor.batch_decode(model(**inputs).logits.argmax(-1))[0]
        return re.sub(r"<(unk|pad|unused\d+)>", "", text)
    if is_whisper:
        tokens = model.generate(**inputs, return_timestamps=is_long)
    elif recipe["auto_class"] in ("AutoModelForTDT", "AutoModelForRNNT"):
        tokens = model.generate(**inputs, max_new_tokens=16 + len(samples) // 100).sequences
    else:
        prompt = inputs.get("input_ids", inputs.get("decoder_input_ids", [[0]]))[0]
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=8 + len(samples) // 640)[:, len(prompt) :]
    answer = tokens[0].tolist()
    if recipe["answer_after"]:
        marker = processor.tokenizer.get_vocab()[recipe["answer_after"]]
        if marker in answer:
            answer = answer[answer.index(marker) + 1 :]
    return str(processor.batch_decode([answer], skip_special_tokens=True)[0])


@torch.no_grad()
def main(paths: list[str]) -> None:
    folder = Path(__file__).parent
    recipe = json.loads((folder / "recogniser.json").read_bytes())
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = load_model(folder, getattr(transformers, recipe["auto_class"]))
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        text = transcribe(model, processor, recipe, soxr.resample(samples.mean(axis=1), rate, 16000))
        print(f"{Path(path).stem}\t{' '.join(text.split())}")


if __name__ == "__main__":
    main(sys.argv[1:])
