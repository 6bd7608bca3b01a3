"""Speed beside NeMo's Conformer at the same model shape and with the same optimizer, and with our small CTC model."""

import tempfile
from pathlib import Path

from turns import (
    CTC,
    KEEP_FREED_MEMORY,
    PLAIN,
    in_turns,
    nemo_python,
    ours,
    parser_for,
    peer,
    plain_manifest,
    print_ratios,
    sample,
)

CLIPS, SECONDS = 4, 54  # as much audio in a step on both sides, with LibriSpeech's lengths


def main() -> None:
    parser = parser_for(__doc__, "the folder of LibriSpeech's train.jsonl")
    parser.add_argument("--nemo", type=Path, default=Path("exp/nemo"), help="NeMo's environment")
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("NeMo's side runs on a CPU only.")
    with tempfile.TemporaryDirectory() as scratch:
        train = sample(plain_manifest(options.data / "train.jsonl", Path(scratch)), 4, scratch)
        shape = "--recipe", "conformer", "--width", 144, "--kernel", 15, "--clips", CLIPS
        theirs = peer(nemo_python(options.nemo), "nemo_ctc.py", "--train", train, "--lr", 1e-3, *shape)
        own = [
            f"data.train={train}",
            "device=cpu",
            f"data.step_seconds={SECONDS}",
            "train.max_epoch=1",
            "train.report=false",
        ]
        contenders = {
            "NeMo": theirs,
            "same shape": ours(*own, *PLAIN, "data.augment.speeds=[1.0]"),
            "NeMo, our allocator settings": theirs._replace(environment=KEEP_FREED_MEMORY),
            "our small CTC model": ours(*own, CTC),
        }
        timings = in_turns(contenders, options.rounds, options.threads, warm_up=5)
    print_ratios(timings, [(one, other) for one in list(contenders)[1::2] for other in list(contenders)[::2]])


if __name__ == "__main__":
    main()
