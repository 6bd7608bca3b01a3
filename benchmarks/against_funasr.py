"""Speed, time to the first step and memory beside FunASR; or with --epochs, the test WER after equally many."""

import subprocess
import tempfile
from pathlib import Path

from turns import (
    ASR_TRAIN,
    CTC,
    KEEP_FREED_MEMORY,
    PLAIN,
    in_turns,
    ours,
    parser_for,
    peer,
    peer_python,
    print_ratios,
    run,
    sample,
)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--peers", type=Path, default=Path("exp/peers"), help="the peers' environment")
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args()
    seconds, test = 20 if options.epochs else 40, options.data / "test.jsonl"
    with tempfile.TemporaryDirectory() as scratch:
        train = sample(options.data / "train.jsonl", 1 if options.epochs else 3, scratch)
        theirs = [peer_python(options.peers), "funasr_conformer.py", "--train", train, "--device", options.device]
        theirs += ["--seconds", seconds, "--lr", 1e-3, "--epochs", options.epochs or 1]
        own = [f"data.train={train}", f"device={options.device}", f"data.step_seconds={seconds}"]
        own += [f"train.max_epoch={options.epochs or 1}", "train.report=false"]
        if options.epochs:
            folders = Path(scratch, "funasr"), Path(scratch, "ours")
            run(peer(*theirs, "--test", test)._replace(environment=KEEP_FREED_MEMORY), folders[0], options.threads)
            run(ours(*own, *PLAIN, "schedule=inverse_sqrt"), folders[1], options.threads)
            with (folders[1] / "test.hyp").open("w") as file:
                subprocess.run([*ASR_TRAIN, "transcribe", folders[1], test], stdout=file, check=True)
            subprocess.run([*ASR_TRAIN, "score", test, *(folder / "test.hyp" for folder in folders)], check=True)
            return
        contenders = {
            "FunASR": peer(*theirs),
            "same size": ours(*own, *PLAIN, "model.subsampling_channels=144"),
            "FunASR, our allocator settings": peer(*theirs)._replace(environment=KEEP_FREED_MEMORY),
            "our small CTC model": ours(*own, CTC),
        }
        timings = in_turns(contenders, options.rounds, options.threads)
    print_ratios(timings, [(one, other) for one in list(contenders)[1::2] for other in list(contenders)[::2]])


if __name__ == "__main__":
    main()
