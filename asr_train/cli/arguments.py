"""The commands' arguments. Each command names its function as module:function, to be imported when it runs."""

import argparse
from collections.abc import Callable
from typing import Any

from asr_train.data.loading.workers import MOST_PROCESSES
from asr_train.export.formats import FORMATS
from asr_train.inference.methods import METHODS
from asr_train.inference.options import EACH_CHANNEL
from asr_train.serving.limits import Limits
from asr_train.text.normalise import NAMED

_DATA = "a manifest, folder or shard list in any known format"
_MODEL = "a model folder, a checkpoint, a run folder, a Hugging Face name, or a .nemo file"
_TEXTS = "lines of text, with or without IDs, or a manifest"


def positive(kind: type, most: int = 10**15) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if not 0 < value <= most:
            raise argparse.ArgumentTypeError(f"{text} is not above 0 and at most {most:,}")
        return value

    return number


def share(text: str) -> float:
    value = float(text)
    if not 0 <= value <= 1:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to 1")
    return value


def workers(text: str) -> int:
    value = int(text)
    if not 0 <= value <= MOST_PROCESSES:
        raise argparse.ArgumentTypeError(f"{text} is not from 0 to {MOST_PROCESSES}")
    return value


def _chunk(text: str) -> int | str:
    if text == "none":
        return text
    if not (text.isdecimal() and 0 < int(text) <= 60_000):
        raise argparse.ArgumentTypeError(f"{text} is neither a whole number from 1 to 60000 nor `none`")
    return int(text)


def _port(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 0 to 65535")
    return int(text)


def _channel(text: str) -> int | str:
    if text == EACH_CHANNEL:
        return text
    if not (text.isdecimal() and int(text) < 64):
        raise argparse.ArgumentTypeError(f"invalid choice: {text} is neither a whole number from 0 to 63 nor `each`")
    return int(text)


def train_parser(may_launch: bool) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="asr-train train" if may_launch else None,
        description="Train a recogniser. Running the same command again resumes.",
        epilog="example: +exp=tiny data.train=train.jsonl data.valid=valid.jsonl output_dir=exp/first",
    )
    parser.set_defaults(run="train_command:train")
    parser.add_argument("--from-config", metavar="FILE", help="start from the settings in a run's config.yaml")
    parser.add_argument("--multirun", "-m", action="store_true", help="a run for each choice, as in optim.lr=1e-3,3e-3")
    _training(parser, may_launch)
    return parser


def resume_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="asr-train resume",
        description="Go on with a run, with its own settings, from any working directory.",
        epilog="example: exp/first train.max_epoch=80",
    )
    parser.set_defaults(run="train_command:resume")
    parser.add_argument("run_folder", metavar="RUN", help="the run's output_dir")
    _training(parser, may_launch=True)
    return parser


def _training(parser: argparse.ArgumentParser, may_launch: bool) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="KEY=VALUE", help="settings, and +exp=NAME for an experiment"
    )
    parser.add_argument("--config-dir", "-cd", help="a folder with your own exp/NAME.yaml files")
    parser.add_argument("--cfg", choices=["job"], help="print the resolved config and exit")
    parser.add_argument("--dry-run", action="store_true", help="print the run's steps, time, memory and disk, and exit")
    parser.add_argument("--trust-code", action="store_true", help="run the user's own code that a stored config names")
    if may_launch:
        parser.add_argument(
            "--processes",
            type=positive(int, MOST_PROCESSES),
            help="how many processes to start (default: one for each GPU)",
        )


def command_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="asr-train", description="Train and use speech recognisers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="train, on every local GPU")
    commands.add_parser("resume", help="go on with a run, from its folder alone")

    def command(name: str, run: str, summary: str, *shared: Callable[[Any], None]) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        sub.set_defaults(run=run)
        for add in shared:
            add(sub)
        return sub

    sub = command("check", "data_commands:check", "find the flaws in data before training", _reading, _json, _opening)
    sub.add_argument("data", nargs="+", metavar="DATA", help=_DATA)
    sub.add_argument("--model", help=f"also check the transcripts against {_MODEL}")
    sub.add_argument("--quick", action="store_true", help="do not decode the audio to find silence and clipping")

    sub = command("list", "data_commands:list_utterances", "print the utterances as read, as a manifest", _reading)
    sub.add_argument("data", metavar="DATA", help=_DATA)

    sub = command("pack", "data_commands:pack", "write indexed tar shards", _reading)
    sub.add_argument("data", metavar="DATA", help=_DATA)
    sub.add_argument("out", metavar="OUT", help="a new folder")
    sub.add_argument("--shard-size", type=positive(int), default=1000, help="utterances in a shard (default: 1000)")
    sub.add_argument("--skip-unusable", action="store_true", help="leave out unusable utterances instead of stopping")

    summary = "print ID<TAB>text for each utterance"
    sub = command("transcribe", "model_commands:transcribe", summary, _model, _decoding, _json)
    _reading(sub, takes_each_channel=True)
    sub.add_argument("data", nargs="+", metavar="INPUT", help=f"an audio file, {_DATA}, or - for a raw stream")
    sub.add_argument(
        "--sample-rate", type=positive(int, 384_000), metavar="HZ", help="the rate of a raw stream (default: 16000)"
    )
    sub.add_argument("--nbest", type=positive(int), help="with --json, list up to this many hypotheses")
    sub.add_argument("--output-format", choices=["srt", "vtt"], help="write subtitles instead")
    sub.add_argument(
        "--output-dir", metavar="FOLDER", help="where the subtitles go (default for one input: print them)"
    )

    sub = command("evaluate", "model_commands:evaluate", "transcribe and score", _running_a_model, _json, _scoring)
    sub.add_argument("data", nargs="+", metavar="DATA", help=_DATA)
    sub.add_argument(
        "--normaliser", choices=list(NAMED), help="how both texts are normalised (default: the model's own)"
    )
    _grouping(sub)
    sub.add_argument("--hypotheses", metavar="FILE", help="also write the transcripts here")
    sub.add_argument(
        "--processes", type=positive(int, MOST_PROCESSES), help="how many processes share the work (default: 1)"
    )
    sub.add_argument("--save-decoding", action="store_true", help="make these decoding settings the model's defaults")

    summary = "adapt a model to a domain's text and terms, without audio"
    sub = command("adapt", "model_commands:adapt", summary, _model, _reading, _json)
    sub.add_argument("out", metavar="OUT", help="a new folder")
    sub.add_argument(
        "--text",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="documents or manifests, or folders of them",
    )
    sub.add_argument("--glossary", metavar="FILE", help="terms, one a line, each perhaps followed by `= how it sounds`")
    group = sub.add_argument_group("validation")
    group.add_argument(
        "--valid",
        nargs="+",
        action="extend",
        default=[],
        metavar="DATA",
        help="transcribed speech, on which the weights are tuned and the gain is measured",
    )
    group.add_argument("--language", help="of that speech (default: as in `evaluate`)")
    group.add_argument(
        "--normaliser", choices=list(NAMED), help="how both texts are normalised (default: the model's own)"
    )
    _placing(group)

    summary = "serve a model through OpenAI's transcription protocol"
    sub = command("serve", "serve_command:serve", summary, _model)
    _decoding(sub, in_batches=False)
    sub.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    sub.add_argument("--port", type=_port, default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    group = sub.add_argument_group("limits")
    for name, kind, meaning in (
        ("max_megabytes", float, "the size of a request"),
        ("max_minutes", float, "the length of a file's audio"),
        ("max_requests", int, "the requests that may run or wait at once"),
        ("max_streams", int, "the WebSockets that may be open at once"),
    ):
        usual = getattr(Limits, name)
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=positive(kind), default=usual, metavar="N", help=f"{meaning} (default: {usual})")

    summary = "score several models on several sets, against the first model"
    sub = command("compare", "compare_command:compare", summary, _opening, _decoding, _reading, _json, _grouping)
    sub.add_argument("models", nargs="+", metavar="MODEL", help=f"{_MODEL}; an export; or a file of transcripts")
    sub.add_argument("--on", nargs="+", action="extend", required=True, metavar="DATA", help=_DATA)
    sub.add_argument(
        "--normaliser", choices=list(NAMED), default="none", help="how all texts are normalised (default: none)"
    )
    sub.add_argument("--glossary", metavar="FILE", help="also give the recall of these phrases, one a line")
    sub.add_argument(
        "--require",
        action="append",
        default=[],
        metavar="EXPRESSION",
        help="a condition for the last model, such as 'test:wer<=0.9x' or 'test:wer<12'; may be repeated",
    )
    sub.add_argument("--page", metavar="FILE", help="also write an HTML page, with the clips")
    sub.add_argument("--no-audio", action="store_true", help="leave the recordings out of the page")
    sub.add_argument("--fresh", action="store_true", help="decode and time again what is in the cache")

    summary = "cut long recordings by their transcripts, and print what is left out"
    sub = command("align", "model_commands:align", summary, _running_a_model, _json)
    sub.add_argument("data", metavar="DATA", help=f"recordings with a text file beside each, or {_DATA}")
    sub.add_argument("out", metavar="OUT", help="the manifest to write")
    sub.add_argument(
        "--max-seconds", type=positive(float), default=15, metavar="X", help="the longest cut (default: 15)"
    )
    sub.add_argument(
        "--min-confidence",
        type=share,
        default=0.5,
        metavar="X",
        help="the least share of a cut's letters that the model must hear (default: 0.5)",
    )

    summary = "rank transcripts by how likely they are to be wrong"
    sub = command("audit", "model_commands:audit", summary, _running_a_model)
    sub.add_argument("data", metavar="DATA", help=_DATA)
    sub.add_argument("--page", metavar="FILE", help="write an HTML page to listen to the worst")
    sub.add_argument("--clean", metavar="FILE", help="write the manifest without those above --max-score")
    sub.add_argument(
        "--max-score",
        type=share,
        metavar="X",
        help="doubt transcripts that score more (default: well above the corpus's usual score)",
    )

    summary = "score transcripts; with two, test whether they differ"
    sub = command("score", "text_commands:score", summary, _json, _scoring, _texts)
    _choosing(sub.add_argument_group("reading the reference"))
    sub.add_argument("--hotwords", metavar="FILE", help="also give the recall of these phrases, one a line")
    sub.add_argument("reference", metavar="REF", help=_TEXTS)
    sub.add_argument("hypotheses", metavar="HYP", help=_TEXTS)
    sub.add_argument("other", metavar="HYP2", nargs="?", help="a second system's transcripts")

    sub = command("ngram", "text_commands:ngram", "make an ARPA language model from transcripts", _texts, _choosing)
    sub.add_argument("data", nargs="+", metavar="DATA", help=_TEXTS)
    sub.add_argument("out", metavar="OUT", help="the file to write")
    sub.add_argument(
        "--order", type=int, choices=range(2, 7), default=3, help="the most words in an n-gram (default: 3)"
    )

    sub = command("average", "model_commands:average", "average checkpoints into a model folder")
    sub.add_argument("run_folder", metavar="RUN", help="the run's output_dir")
    sub.add_argument("out", metavar="OUT", help="a new folder")
    which = sub.add_mutually_exclusive_group()
    which.add_argument("--best", type=positive(int), metavar="N", help="the N best (default: up to 5)")
    which.add_argument("--last", type=positive(int), metavar="N", help="the N newest")
    which.add_argument("--steps", type=int, nargs="+", metavar="STEP", help="those of these steps")

    sub = command("export", "model_commands:export", "write a model for use without this package", _model)
    sub.add_argument("out", metavar="OUT", help="a new folder")
    runtimes = ", ".join(f"{name} for {entry.runtime}" for name, entry in FORMATS.items())
    sub.add_argument("--format", choices=list(FORMATS), required=True, help=runtimes)
    sub.add_argument("--adapter", action="store_true", help="write the LoRA adapter alone instead of merging it")
    group = sub.add_argument_group("decoding", "By default as the model folder says.")
    group.add_argument("--method", choices=list(METHODS), help="another search, and with it perhaps another head")
    group.add_argument("--lm", choices=["none"], help="leave out the model's n-gram")
    group.add_argument("--hotwords", choices=["none"], help="leave out the model's hotwords")
    group.add_argument(
        "--chunk-ms",
        type=_chunk,
        metavar="N",
        help="sherpa-onnx's chunk size; `none` for an offline Conformer",
    )
    group.add_argument("--language", help="forbid Parakeet every script but this language's")
    sub.add_argument("--int8", action="store_true", help="store the matrices in 8 bits")
    sub.add_argument("--check-on", metavar="DATA", help="speech to check it on (default: the run's own, or ours)")

    sub = command("report", "text_commands:report", "write one HTML page about one or several runs")
    sub.add_argument("runs", nargs="+", metavar="RUN", help="a run's output_dir")
    sub.add_argument(
        "--out",
        metavar="FILE",
        help="a page that holds the transcripts and recordings too (default: report.html, which shows them from "
        "report-private/ beside it; in the run folder if there is one run)",
    )
    sub.add_argument("--png", metavar="FILE", help="also save the curves as a picture")
    sub.add_argument("--no-audio", action="store_true", help="leave the recordings out of the page")
    return parser


def _named_columns(text: str) -> dict[str, str]:
    columns = {}
    for part in text.split(","):
        role, equals, name = part.partition("=")
        if not equals:
            raise argparse.ArgumentTypeError("write each as ROLE=NAME, such as text=raw_text")
        columns[role.strip()] = name
    return columns


def _running_a_model(parser: argparse.ArgumentParser) -> None:
    _model(parser)
    _decoding(parser)
    _reading(parser)


def _reading(parser: argparse.ArgumentParser, takes_each_channel: bool = False) -> None:
    group = parser.add_argument_group("reading data")
    group.add_argument("--format", help="the manifest's format (default: recognised by content)")
    group.add_argument("--audio-root", metavar="FOLDER", help="where the audio is now, if it was moved")
    if takes_each_channel:
        meaning = "the channel to use, from 0, or `each` to take each for a speaker (default: mix all)"
        group.add_argument("--channel", type=_channel, metavar="N", help=meaning)
    else:
        meaning = "the channel to use, from 0 (default: mix all)"
        group.add_argument("--channel", type=int, choices=range(64), metavar="N", help=meaning)
    _choosing(group)
    group.add_argument("--allow-commands", action="store_true", help="run shell commands that give audio")
    group.add_argument("--allow-remote", action="store_true", help="fetch the URLs that a manifest's rows name")


def _choosing(group: argparse._ActionsContainer) -> None:
    group.add_argument("--subset", metavar="NAME", help="which configuration of a Hugging Face data set")
    group.add_argument("--split", metavar="NAME", help="which split of a folder that has several")
    group.add_argument(
        "--columns",
        type=_named_columns,
        metavar="ROLE=NAME,...",
        help="which column holds what, as in text=raw_text,speaker=who",
    )


def _decoding(parser: argparse.ArgumentParser, in_batches: bool = True) -> None:
    group = parser.add_argument_group("decoding", "By default as the model folder says.")
    group.add_argument("--method", choices=list(METHODS), help="the search; greedy uses the model's first head")
    group.add_argument("--beam", type=int, metavar="N", help="the hypotheses that a beam search keeps")
    group.add_argument("--ctc-weight", type=float, metavar="X", help="CTC's share of the score in rescoring")
    group.add_argument(
        "--length-penalty", type=float, metavar="X", help="attention_beam divides by length to this power"
    )
    group.add_argument("--lm", metavar="FILE", help="the language model of an adapted model, an ARPA file, or `none`")
    group.add_argument("--lm-weight", type=float, metavar="X", help="the weight of the language model's score")
    group.add_argument("--word-bonus", type=float, metavar="X", help="added for each word, with an ARPA file")
    group.add_argument("--hotwords", metavar="FILE", help="phrases to favour, one a line, or `none`")
    group.add_argument("--hotword-weight", type=float, metavar="X", help="a hotword's bonus for each letter")
    group.add_argument("--chunk-ms", type=_chunk, metavar="N", help="decode as a stream in such chunks, or `none`")
    group.add_argument("--endpoint-ms", type=int, metavar="N", help="the pause that ends a stream's segment")
    group.add_argument(
        "--speech-detector",
        action=argparse.BooleanOptionalAction,
        help="write text only where there is speech (default: yes, unless the model was trained on other sounds)",
    )
    group.add_argument(
        "--language",
        help="of the speech, or `auto` to detect it (default: that of the row, else that of the model, else detected)",
    )
    _placing(group)
    if not in_batches:
        parser.set_defaults(batch_seconds=None, workers=None, channel=None)
        return
    group.add_argument(
        "--batch-seconds",
        type=positive(float),
        metavar="X",
        help="the audio in a batch, with its padding (default: 120, or for Whisper more if memory allows)",
    )
    group.add_argument(
        "--workers",
        type=workers,
        metavar="N",
        help="processes that read the audio (default: up to 8 beside a GPU, else 0)",
    )


def _placing(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="where the model runs (default: auto, a GPU if there is one)",
    )
    group.add_argument(
        "--precision",
        choices=["fp32", "bf16", "fp16", "auto"],
        default="fp32",
        help="of the model's arithmetic (default: fp32)",
    )


def _scoring(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--by-speaker", action="store_true", help="also print each speaker's rates")
    parser.add_argument("--alignments", metavar="FILE", help="write each utterance's alignment here")


def _grouping(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="also give the rates for each value of a column of the data, or by `duration`; may be repeated",
    )


def _texts(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--normaliser", choices=list(NAMED), default="none", help="how each text is normalised (default: none)"
    )
    parser.add_argument("--language", help="whose rules fold the case, where the data name none, such as tr")
    parser.add_argument(
        "--ids",
        action=argparse.BooleanOptionalAction,
        help="whether each line of text begins with an ID (default: only if the files show it)",
    )


def _model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    _opening(parser)


def _opening(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trust-code", action="store_true", help="import the user's own class that a model names")
    parser.add_argument(
        "--weights-from",
        action="append",
        default=[],
        metavar="PATH",
        help="where the frozen weights that a model leaves out are now, if their source has moved",
    )


def _json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
