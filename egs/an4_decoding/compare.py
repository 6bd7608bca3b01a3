"""Prints a table of decoding methods, each with the settings that are best on the validation set: compare.py RUN"""

import contextlib
import io
import json
import sys
from pathlib import Path
from typing import Any

from asr_train.cli.main import main


def evaluate(run: Path, split: str, options: list[str], *more: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["evaluate", str(run), str(run / "data" / f"{split}.jsonl"), "--json", *options, *more])
    return json.loads(printed.getvalue())


def report(run: Path, name: str, choices: list[str], with_lm: bool = False) -> str:
    """Returns the best of the choices."""
    lm = ["--lm", str(run / "lm.arpa")] if with_lm else []
    rates = {choice: evaluate(run, "valid", choice.split(), *lm)["wer"] for choice in choices}
    best = min(rates, key=rates.__getitem__)
    test = evaluate(run, "test", best.split(), *lm, "--hypotheses", str(run / f"{name}.hyp"))
    wer = "{:.2f} ({:.1f} to {:.1f})".format(test["wer"], *test["wer_interval"])
    print(f"| {name} | `{best}` | {rates[best]:.2f} | {wer} | {test['audio_seconds_per_second']:.0f} |", flush=True)
    return best


def compare(run: Path) -> None:
    print("| Method | Chosen settings | Validation WER | Test WER (95%) | Audio s/s |\n|---|---|---|---|---|")
    report(run, "greedy", ["--method greedy"])
    report(run, "ctc_beam", [f"--method ctc_beam --beam {beam}" for beam in (4, 16)])
    weights = [f"--lm-weight {weight} --word-bonus {bonus}" for weight in (0.3, 0.5, 0.8) for bonus in (0, 1, 2)]
    best = report(run, "ctc_beam_lm", [f"--method ctc_beam --beam 32 {each}" for each in weights], with_lm=True)
    if json.loads((run / "final/model.json").read_text())["model"]["decoder_layers"]:
        report(run, "attention_beam", [f"--method attention_beam --beam 4 --length-penalty {n}" for n in (0, 1)])
        mixes = [f"--ctc-weight {weight}" for weight in (0.3, 0.5, 0.7)]
        report(run, "rescoring", [f"--method rescoring --beam 8 {mix}" for mix in mixes])
        report(run, "rescoring_lm", [f"{best.replace('ctc_beam', 'rescoring')} {mix}" for mix in mixes], with_lm=True)


if __name__ == "__main__":
    compare(Path(sys.argv[1]))
