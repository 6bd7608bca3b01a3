"""The speed and memory of a fine-tune's steps, beside a careful loop over transformers and peft, and Seq2SeqTrainer."""

import sys
import tempfile
from pathlib import Path

from turns import BARE_STEPS, Contender, in_turns, ours, parser_for, peer, plain_manifest, print_ratios, sample

SECONDS = 56  # four sentences


def whisper(train: Path, device: str, bf16: bool) -> tuple[dict[str, Contender], list[tuple[str, str]]]:
    own = ["model=whisper", "model.language=en", *_own(train, device, bf16, SECONDS)]
    single = [f"model.{kind}_share=0" for kind in ("join", "timestamp", "prompt", "no_speech")]
    single.append("objective.anchor_weight=0")
    theirs = ["--model=openai/whisper-tiny", *_theirs(train, device, bf16)]
    contenders = {
        "stock loop": peer(sys.executable, "stock_loop.py", *theirs, f"--seconds={SECONDS}"),
        "Seq2SeqTrainer": peer(sys.executable, "seq2seq_whisper.py", *theirs, "--clips=4"),
        "defaults": ours(*own),
        "single clips": ours(*own, *single),
        "full padding": ours(*own, *single, "model.window=full"),
    }
    return contenders, [("defaults", "stock loop"), ("single clips", "stock loop"), ("full padding", "Seq2SeqTrainer")]


def parakeet(train: Path, device: str, bf16: bool) -> tuple[dict[str, Contender], list[tuple[str, str]]]:
    name = "nvidia/parakeet-tdt-0.6b-v3"
    seconds = SECONDS / 2  # more would not fit in 16 GB in the stock loop
    theirs = [f"--model={name}", "--lora=16", f"--seconds={seconds}", *_theirs(train, device, bf16)]
    own = ["model=pretrained", f"model.pretrained={name}", "model.lora.rank=16", "text.case=lower"]
    contenders = {
        "stock loop": peer(sys.executable, "stock_loop.py", *theirs),
        "defaults": ours(*own, *_own(train, device, bf16, seconds)),
    }
    return contenders, [("defaults", "stock loop")]


def _own(train: Path, device: str, bf16: bool, seconds: float) -> list[str]:
    own = [f"data.train={train}", f"device={device}", f"use_bf16={bf16}", f"data.step_seconds={seconds}"]
    return [*own, "train.max_epoch=1", *BARE_STEPS]


def _theirs(train: Path, device: str, bf16: bool) -> list[str]:
    return [f"--train={train}", f"--device={device}", *["--bf16"] * bf16]


CASES = {"whisper": (whisper, 36), "parakeet": (parakeet, 100)}  # each trains on every so-manyth sentence


def main() -> None:
    parser = parser_for(__doc__, "the folder with train.jsonl of the three hours of LibriSpeech")
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    contenders_for, every = CASES[options.case]
    with tempfile.TemporaryDirectory() as scratch:
        train = sample(plain_manifest(options.data / "train.jsonl", Path(scratch)), every, scratch)
        contenders, pairs = contenders_for(train, options.device, options.bf16)
        print_ratios(in_turns(contenders, options.rounds, options.threads, warm_up=1), pairs)


if __name__ == "__main__":
    main()
