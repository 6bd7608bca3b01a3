"""The peak memory of LoRA steps on clips of 30 s, for whisper-large-v3-turbo's architecture with random weights."""

import argparse
import json
import tempfile
from pathlib import Path

from generated import write_clips, write_whisper
from turns import BARE_STEPS, ours, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["bf16", "int8", "nf4"], help="values of frozen_dtype")
    parser.add_argument("--precision", default="fp32", help="bf16 needs less, where the CPU has it")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    print("| `frozen_dtype` | Peak memory of the process (GB) | Audio s/s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = write_whisper(folder / "turbo", 32, 1280, 51866, decoder_layers=4)
        clips = write_clips(folder / "clips.jsonl", 2, 1, 2)
        rows = [json.loads(line) | {"duration": 30} for line in clips.read_text().splitlines()]
        clips.write_text("".join(json.dumps(row | {"text": row["text"] * 3}) + "\n" for row in rows))
        settings = ["model=whisper", f"model.pretrained={model}", "model.language=en", "model.lora.rank=16"]
        settings += ["model.window=full", "objective.anchor_weight=0", "activation_checkpointing=true", "device=cpu"]
        settings += [f"data.train={clips}", "data.step_seconds=31", "train.max_steps=2", *BARE_STEPS]
        settings += [f"precision={options.precision}", "train.step_timeout_seconds=1800"]
        for dtype in options.dtypes:
            timing = run(ours(*settings, f"frozen_dtype={dtype}"), folder / dtype, options.threads, warm_up=1)
            print(f"| `{dtype}` | {timing.memory:.1f} | {timing.speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()
