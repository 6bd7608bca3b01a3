"""Fine-tunes with default settings, and scores before and after: on the domain, and on what must be kept.

python benchmarks/fine_tuning.py DATA OUT [CASE ...] [--peer] [--split dev] [--set KEY=VALUE ...]

`--long` takes the OUT of long_recordings.py. `--plot` draws the first case. Each run and each score is kept in OUT, so
the same command goes on after an interruption.
"""

import argparse
import json
import os
import random
import subprocess
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import long_form
from matplotlib.figure import Figure
from turns import ASR_TRAIN, PEERS, peer_python, plain_manifest

TINY = "openai/whisper-tiny"
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
PEER_RATES = (1e-5, 3.75e-5, 1e-4)  # the guide's, a fortieth of pretraining's, and a bolder one


class Score(NamedTuple):
    manifest: str  # within the data, with {} for the split
    normaliser: str
    rate: str = "wer"
    options: tuple[str, ...] = ()


class Case(NamedTuple):
    model: str
    train: str
    domain: Score
    swapped_share: float = 0.0  # of the labels, which go to other clips
    shows_forgetting: bool = False  # whether it is scored on other speech too


ACCENTED = Score("speechocean/{}.jsonl", "english")
CASES = {
    "accented": Case(TINY, "speechocean/train-400.jsonl", ACCENTED, shows_forgetting=True),
    "accented-all": Case(TINY, "speechocean/train.jsonl", ACCENTED),
    "accented-base": Case("openai/whisper-base", "speechocean/train-400.jsonl", ACCENTED),
    "accented-parakeet": Case(PARAKEET, "speechocean/train-400.jsonl", ACCENTED),
    "mandarin": Case(TINY, "mandarin/train.jsonl", Score("mandarin/{}.jsonl", "basic", "cer")),
    "amharic": Case(TINY, "amharic/train.jsonl", Score("amharic/{}.jsonl", "basic", "cer")),
    "known": Case(TINY, "librispeech-3h/train.jsonl", Score("librispeech-3h/{}.jsonl", "english")),
    "swapped": Case(TINY, "speechocean/train-400.jsonl", ACCENTED, 1 / 3),
}
KEPT = {
    "English": Score("general/en-{}.jsonl", "english"),
    "with case and punctuation": Score("general/en-{}.jsonl", "none"),
    "other languages": Score("general/other-{}.jsonl", "basic"),
    "with the language detected": Score("general/other-{}.jsonl", "basic", options=("--language", "auto")),
}


class Trained(NamedTuple):
    model: Path
    cpu_minutes: float
    verdict: str = ""


def cpu_minutes(command: Sequence[object], log: Path) -> float:
    """Runs a command on one thread, and returns the time of it and its children."""
    before = os.times()
    with log.open("a") as output:
        arguments = [str(each) for each in command]
        subprocess.run(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=output, stderr=output, check=True)
    after = os.times()
    return (after.children_user + after.children_system - before.children_user - before.children_system) / 60


def timed_once(command: Sequence[object], folder: Path) -> float:
    record = folder.with_name(f"{folder.name}.minutes")
    if not record.exists():
        if folder.exists():
            raise SystemExit(f"{folder} was interrupted, so its time is not known. Remove it.")
        record.write_text(str(cpu_minutes(command, folder.with_name(f"{folder.name}.log"))))
    return float(record.read_text())


def training_data(case: Case, data: Path, out: Path) -> Path:
    manifest = plain_manifest(data / case.train, out)
    if not case.swapped_share:
        return manifest
    rows = [json.loads(line) for line in manifest.read_text().splitlines()]
    swapped = random.Random(0).sample(rows, round(case.swapped_share * len(rows)))
    texts = [row["text"] for row in swapped]
    for row, text in zip(swapped, texts[1:] + texts[:1], strict=True):
        row["text"] = text
    path = out / "swapped.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train_ours(case: Case, train: Path, folder: Path, seed: int, settings: Sequence[str]) -> Trained:
    # A cache of its own, so that the time has all that a first run does.
    command = [*ASR_TRAIN, "train", "model=pretrained", f"model.pretrained={case.model}", f"data.train={train}"]
    command += [f"output_dir={folder}", f"seed={seed}", f"data.cache_dir={folder}-cache", *settings]
    minutes = timed_once(command, folder)
    result = json.loads((folder / "result.json").read_text())
    return Trained(folder / "final", minutes, result.get("verdict", "none"))


def train_peer(case: Case, train: Path, folder: Path, seed: int, rate: float, python: Path) -> Trained:
    language = json.loads(train.read_text().partition("\n")[0])["language"]
    command = [python, PEERS / "seq2seq_whisper.py", "--out", folder, "--train", train, "--model", case.model]
    command += ["--device", "cpu", "--clips", 16, "--epochs", 3, "--lr", rate, "--language", language]
    return Trained(folder / "hf", timed_once([*command, "--seed", seed, "--save"], folder))


def error_rate(model: object, score: Score, options: argparse.Namespace, folder: Path) -> float:
    """Decodes each set once, whichever normalisers it is scored under."""
    manifest = options.data / score.manifest.format(options.split)
    name = "-".join([manifest.parent.name, manifest.stem, *score.options[1:]])
    hypotheses = folder / f"{name}.txt"
    if not hypotheses.exists():
        folder.mkdir(exist_ok=True)
        command = [*ASR_TRAIN, "evaluate", model, manifest, *score.options, "--hypotheses", hypotheses]
        cpu_minutes([*command, "--precision", options.precision], folder / "log.txt")
    command = [*ASR_TRAIN, "score", manifest, hypotheses, "--normaliser", score.normaliser, "--json"]
    printed = subprocess.run([str(each) for each in command], stdout=subprocess.PIPE, check=True).stdout
    return float(json.loads(printed)[score.rate])


def on_long_recordings(model: object, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    record = folder / f"long-{options.split}.json"
    if not record.exists():
        paths = sorted((options.long / f"en-{options.split}").glob("*.flac"))
        words = long_form.ours(str(model), "en", by_word=True)(paths)
        record.write_text(json.dumps(long_form.score_words(paths, words, "en")))
    found = json.loads(record.read_text())
    return {"long English": found["error_rate"], "its mistimed words": found["mistimed"]}


def scores_of(model: object, case: Case, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    rates = {"domain": error_rate(model, case.domain, options, folder)}
    if case.shows_forgetting or options.forgetting:
        rates |= {name: error_rate(model, each, options, folder) for name, each in KEPT.items()}
        if options.long:
            rates |= on_long_recordings(model, options, folder)
    return rates


def summary(runs: Sequence[Trained], case: Case, options: argparse.Namespace) -> dict[str, Any]:
    """The mean over the seeds."""
    found = [scores_of(run.model, case, options, Path(f"{run.model.parent}-scores")) for run in runs]
    return {
        "rates": {name: fmean(each[name] for each in found) for name in found[0]},
        "by_seed": found,
        "cpu_minutes": fmean(run.cpu_minutes for run in runs),
        "verdicts": [run.verdict for run in runs if run.verdict],
    }


def measure(name: str, options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    case = CASES[name]
    out = options.out.absolute() / name
    train = training_data(case, options.data, out)
    start = options.out / f"start-{case.model.rpartition('/')[2]}"
    rows: dict[str, dict[str, Any]] = {"untrained": {"rates": scores_of(case.model, case, options, start)}}
    variant = "-".join(["ours", *options.set])
    runs = [train_ours(case, train, out / f"{variant}-{seed}", seed, options.set) for seed in options.seeds]
    rows[" ".join(["asr_train", *options.set])] = summary(runs, case, options)
    if options.peer and "whisper" in case.model:
        python = peer_python(options.peers)
        for rate in options.peer_rates:
            folders = {seed: out / f"peer-{rate:g}-{seed}" for seed in options.peer_seeds}
            runs = [train_peer(case, train, folder, seed, rate, python) for seed, folder in folders.items()]
            rows[f"Seq2SeqTrainer, {rate:g}"] = summary(runs, case, options)
    (out / f"{variant}-{options.split}.json").write_text(json.dumps(rows, indent=2))
    return rows


def print_table(name: str, rows: dict[str, dict[str, Any]]) -> None:
    start = rows["untrained"]["rates"]
    header = [name, *start, "CPU minutes", "verdicts"]
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for label, row in rows.items():
        if label == "untrained":
            cells = [*(f"{rate:.1f}" for rate in start.values()), "", ""]
        else:
            cells = [f"{rate:.1f} ({rate / start[key] - 1:+.0%})" for key, rate in row["rates"].items()]
            cells += [f"{row['cpu_minutes']:.1f}", ", ".join(row["verdicts"])]
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


def plot(rows: dict[str, dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for label, row in rows.items():
        point = (row["rates"]["domain"], row["rates"]["with case and punctuation"])
        axes.scatter(*point, s=60)
        axes.annotate(label, point, xytext=(8, 4), textcoords="offset points")
    axes.margins(0.2)
    axes.set(xlabel="WER on the new domain (%)", ylabel="WER on other English, with punctuation (%)")
    axes.set_title("Lower is better on both axes")
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="a folder with general/ and the cases' corpora")
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="choose among settings on dev")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings beside the defaults")
    parser.add_argument("--precision", default="fp32", help="of the scoring")
    parser.add_argument("--forgetting", action="store_true", help="score every case on other speech too")
    parser.add_argument("--long", type=Path, help="long recordings, on which forgetting is scored too")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    parser.add_argument("--peer", action="store_true", help="run Seq2SeqTrainer too")
    parser.add_argument("--peer-rates", type=float, nargs="+", default=PEER_RATES)
    parser.add_argument("--peer-seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--peers", type=Path, default=Path("exp/peers"), help="the peers' environment")
    options = parser.parse_args()
    for name in options.cases:
        rows = measure(name, options)
        print_table(name, rows)
        if options.plot and name == options.cases[0]:
            plot(rows, options.plot)


if __name__ == "__main__":
    main()
