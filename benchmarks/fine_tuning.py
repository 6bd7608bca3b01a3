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
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from threading import Lock
from typing import Any, NamedTuple

import long_form
import torch
from matplotlib.figure import Figure
from turns import ASR_TRAIN, PEERS, peer_python, plain_manifest

from asr_train.text.normalise import NAMED

TINY = "openai/whisper-tiny"
PARAKEET = "nvidia/parakeet-tdt-0.6b-v3"
PEER_RATES = (1e-5, 3.75e-5, 1e-4)  # the guide's, a fortieth of pretraining's, and a bolder one
GERMAN = "german"  # a corpus that is made in OUT, of the two halves of commonvoice/de
LOCKS: dict[Path, Lock] = defaultdict(Lock)  # several cases share the transcripts of an untrained model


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
    "known-german": Case(TINY, f"{GERMAN}/train.jsonl", Score(f"{GERMAN}/test.jsonl", "basic")),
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


Result = tuple[Trained, dict[str, float]]  # a model with its error rates


def cpu_minutes(command: Sequence[object], log: Path) -> float:
    """Runs a command on one thread, and returns the time of it and its children."""
    arguments = [str(each) for each in command]
    with log.open("a") as output:
        process = subprocess.Popen(arguments, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=output, stderr=output)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(arguments)} failed. Its output is in {log}.")
    return (usage.ru_utime + usage.ru_stime) / 60


def printed_by(*arguments: object) -> str:
    return subprocess.check_output([*ASR_TRAIN, *map(str, arguments)], text=True)


def rows_in(text: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in text.splitlines()]


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_german(options: argparse.Namespace) -> None:
    rows = rows_in(printed_by("list", options.data.absolute() / "commonvoice/de/validated.tsv"))
    learnt = sorted({row["speaker"] for row in rows})[::2]
    write_rows(options.out / GERMAN / "train.jsonl", [row for row in rows if row["speaker"] in learnt])
    write_rows(options.out / GERMAN / "test.jsonl", [row for row in rows if row["speaker"] not in learnt])


def located(manifest: str, options: argparse.Namespace) -> Path:
    if manifest.startswith(GERMAN):
        return options.out / manifest
    return options.data / manifest


def timed_once(command: Sequence[object], folder: Path) -> float:
    record = folder.with_name(f"{folder.name}.minutes")
    if not record.exists():
        if folder.exists():
            raise SystemExit(f"{folder} was interrupted, so its time is not known. Remove it.")
        record.write_text(str(cpu_minutes(command, folder.with_name(f"{folder.name}.log"))))
    return float(record.read_text())


def training_data(case: Case, options: argparse.Namespace, out: Path) -> Path:
    manifest = plain_manifest(located(case.train, options), out)
    if not case.swapped_share:
        return manifest
    rows = rows_in(manifest.read_text())
    swapped = random.Random(0).sample(rows, round(case.swapped_share * len(rows)))
    texts = [row["text"] for row in swapped]
    for row, text in zip(swapped, texts[1:] + texts[:1], strict=True):
        row["text"] = text
    return write_rows(out / "swapped.jsonl", rows)


def require_the_given_words(run: Path) -> None:
    for path in run.glob("model_labelled/*.restyled.jsonl"):
        for row in rows_in(path.read_text()):
            if NAMED["basic"](row["text"]) != NAMED["basic"](row["given"]):
                raise SystemExit(f"Restyling has changed the words of {row['id']} in {path}.")


def train_ours(case: Case, train: Path, folder: Path, seed: int, settings: Sequence[str]) -> Trained:
    # A cache of its own, so that the time has all that a first run does.
    command = [*ASR_TRAIN, "train", "model=pretrained", f"model.pretrained={case.model}", f"data.train={train}"]
    command += [f"output_dir={folder}", f"seed={seed}", f"data.cache_dir={folder}-cache", *settings]
    minutes = timed_once(command, folder)
    require_the_given_words(folder)
    result = json.loads((folder / "result.json").read_text())
    return Trained(folder / "final", minutes, result.get("verdict", "none"))


def train_peer(case: Case, train: Path, folder: Path, seed: int, rate: float, python: Path) -> Trained:
    language = json.loads(train.read_text().partition("\n")[0])["language"]
    command = [python, PEERS / "seq2seq_whisper.py", "--out", folder, "--train", train, "--model", case.model]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    command += ["--device", device, "--clips", 16, "--epochs", 3, "--lr", rate, "--language", language]
    return Trained(folder / "hf", timed_once([*command, "--seed", seed, "--save"], folder))


def error_rate(model: object, score: Score, options: argparse.Namespace, folder: Path) -> float:
    """Decodes each set once, whichever normalisers it is scored under."""
    manifest = located(score.manifest.format(options.split), options)
    name = "-".join([manifest.parent.name, manifest.stem, *score.options[1:]])
    hypotheses = folder / f"{name}.txt"
    with LOCKS[hypotheses]:
        if not hypotheses.exists():
            folder.mkdir(exist_ok=True)
            command = [*ASR_TRAIN, "evaluate", model, manifest, *score.options, "--hypotheses", hypotheses]
            cpu_minutes([*command, "--precision", options.precision], folder / "log.txt")
    scored = printed_by("score", manifest, hypotheses, "--normaliser", score.normaliser, "--json")
    return float(json.loads(scored)[score.rate])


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


def trained_and_scored(train: Callable[[], Trained], case: Case, options: argparse.Namespace) -> Result:
    run = train()
    return run, scores_of(run.model, case, options, Path(f"{run.model.parent}-scores"))


def untrained(case: Case, options: argparse.Namespace) -> Result:
    folder = options.out / f"start-{case.model.rpartition('/')[2]}"
    return Trained(Path(case.model), 0.0), scores_of(case.model, case, options, folder)


def submit(name: str, options: argparse.Namespace, pool: Executor) -> dict[str, list[Future[Result]]]:
    """Starts a case's runs. Each row of its table has one for each seed."""
    case = CASES[name]
    out = options.out.absolute() / name
    train = training_data(case, options, out)
    variant = "-".join(["ours", *options.set]).replace("/", "_")
    own = [partial(train_ours, case, train, out / f"{variant}-{seed}", seed, options.set) for seed in options.seeds]
    trainings = {" ".join(["asr_train", *options.set]): own}
    if options.peer and "whisper" in case.model:
        python = peer_python(options.peers)
        for rate in options.peer_rates:
            trainings[f"Seq2SeqTrainer, {rate:g}"] = [
                partial(train_peer, case, train, out / f"peer-{rate:g}-{seed}", seed, rate, python)
                for seed in options.peer_seeds
            ]
    rows = {"untrained": [pool.submit(untrained, case, options)]}
    for label, runs in trainings.items():
        rows[label] = [pool.submit(trained_and_scored, each, case, options) for each in runs]
    return rows


def summary(futures: Sequence[Future[Result]]) -> dict[str, Any]:
    """The mean over the seeds."""
    runs, found = zip(*(each.result() for each in futures), strict=True)
    return {
        "rates": {name: fmean(each[name] for each in found) for name in found[0]},
        "by_seed": [round(each["domain"], 1) for each in found],
        "cpu_minutes": fmean(run.cpu_minutes for run in runs),
        "verdicts": [run.verdict for run in runs if run.verdict],
    }


def print_table(name: str, rows: dict[str, dict[str, Any]]) -> None:
    start = rows["untrained"]["rates"]
    header = [name, *start, "domain, by seed", "CPU minutes", "verdicts"]
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for label, row in rows.items():
        if label == "untrained":
            cells = [*(f"{rate:.1f}" for rate in start.values()), "", "", ""]
        else:
            cells = [f"{rate:.1f} ({rate / start[key] - 1:+.0%})" for key, rate in row["rates"].items()]
            cells += [", ".join(map(str, row["by_seed"])), f"{row['cpu_minutes']:.1f}", ", ".join(row["verdicts"])]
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
    parser.add_argument("--jobs", type=int, default=1, help="how many models to train or score at a time")
    parser.add_argument("--forgetting", action="store_true", help="score every case on other speech too")
    parser.add_argument("--long", type=Path, help="long recordings, on which forgetting is scored too")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    parser.add_argument("--peer", action="store_true", help="run Seq2SeqTrainer too")
    parser.add_argument("--peer-rates", type=float, nargs="+", default=PEER_RATES)
    parser.add_argument("--peer-seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--peers", type=Path, default=Path("exp/peers"), help="the peers' environment")
    options = parser.parse_args()
    if "known-german" in options.cases:
        write_german(options)
    with ThreadPoolExecutor(options.jobs) as pool:
        submitted = {name: submit(name, options, pool) for name in options.cases}
        for name, futures in submitted.items():
            rows = {label: summary(each) for label, each in futures.items()}
            print_table(name, rows)
            if options.plot and name == options.cases[0]:
                plot(rows, options.plot)


if __name__ == "__main__":
    main()
