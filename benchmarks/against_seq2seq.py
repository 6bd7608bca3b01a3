"""whisper-tiny on AN4 beside Seq2SeqTrainer: speed; or with --wer, the test WER under stock transformers."""

import json
import subprocess
import tempfile
from pathlib import Path

import soundfile
from turns import ASR_TRAIN, Contender, in_turns, ours, parser_for, peer, peer_python, print_ratios, run, sample

CLIPS = 4


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--peers", type=Path, default=Path("exp/peers"), help="the peers' environment")
    parser.add_argument("--wer", action="store_true", help="train on every fifth clip, then decode the test set")
    options = parser.parse_args()
    python, device = peer_python(options.peers), options.device
    with tempfile.TemporaryDirectory() as scratch:
        train = sample(options.data / "train.jsonl", 5 if options.wer else 43 if device == "cpu" else 1, scratch)
        lengths = [soundfile.info(json.loads(line)["audio"]).duration for line in train.read_text().splitlines()]
        theirs = [python, "seq2seq_whisper.py", "--train", train, "--model", "openai/whisper-tiny", "--device", device]
        theirs += ["--clips", CLIPS]

        def own(*settings: str) -> Contender:
            # A step stops short of its budget by half a clip on average.
            step = f"data.step_seconds={(CLIPS + 0.5) * sum(lengths) / len(lengths):.1f}"
            common = ["+exp=an4_whisper", f"data.train={train}", f"device={device}", step, "train.report=false"]
            return ours(*common, *settings)

        if options.wer:
            folders = {"Seq2SeqTrainer": Path(scratch, "theirs"), "asr_train": Path(scratch, "ours")}
            run(peer(*theirs, "--save"), folders["Seq2SeqTrainer"], options.threads)
            run(own(), folder := folders["asr_train"], options.threads)
            subprocess.run([*ASR_TRAIN, "export", folder, folder / "hf", "--format", "hf"], check=True)
            for name, folder in folders.items():
                print(f"{name}, {len((folder / 'metrics.jsonl').read_text().splitlines())} steps:", end=" ", flush=True)
                stock = Path(__file__).with_name("stock_transformers.py")
                subprocess.run([python, stock, folder / "hf", options.data / "test.jsonl"], check=True)
            return
        single = [f"model.{kind}_share=0" for kind in ("join", "timestamp", "prompt", "no_speech")]
        single += ["objective.anchor_weight=0"]
        contenders = {
            "Seq2SeqTrainer": peer(*theirs),
            "defaults": own(),
            "real window": own("model.window=real"),
            "single clips": own(*single, "model.window=real"),
        }
        contenders["full padding"] = own(*single, "model.window=full", "model.freeze_embeddings=false")
        timings = in_turns(contenders, options.rounds, options.threads, warm_up=1)
    print_ratios(timings, [(name, "Seq2SeqTrainer") for name in list(contenders)[1:]])


if __name__ == "__main__":
    main()
