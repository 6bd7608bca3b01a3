"""Validation, `transcribe` and `evaluate` with each decoding method."""

import json
import sys

import numpy as np
import pytest
import soundfile
import torch

from asr_train import api
from asr_train.cli.main import main
from asr_train.core.utterance import AudioRef
from asr_train.data.formats.source import ReadOptions
from asr_train.engine.memory import peak_bytes
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.inference.transcribing import open_for_decoding
from asr_train.tools.corpora import open_corpus
from tests.support.corpora import read_rows, speak, tone_corpus, write_rows
from tests.support.harness import Job, command, counts, finish, program

METHODS = ["greedy", "ctc_beam", "attention_beam", "rescoring"]


def transcribe_and_report_memory(model, path):
    main(["transcribe", str(model), str(path), "--json"])
    print(peak_bytes(torch.device("cpu")), file=sys.stderr)


@pytest.mark.slow
def test_an_hour_takes_no_more_memory_than_five_minutes(tmp_path, trained):
    minute, peaks_of_memory = np.resize(speak("cab da ", rate=22050), 60 * 22050), []
    for minutes in (5, 60):
        with soundfile.SoundFile(tmp_path / "long.wav", "w", 22050, 1) as file:
            for _ in range(minutes):
                file.write(minute)
        outcome = Job(transcribe_and_report_memory, trained.folder, tmp_path / "long.wav").wait().succeeded()
        starts = [word["start"] for word in json.loads(outcome.out)["words"]]
        assert starts == sorted(starts)
        assert len(starts) > 50 * minutes
        assert 60 * minutes - 2 < starts[-1] < 60 * minutes
        peaks_of_memory.append(int(outcome.err.split()[-1]))
    assert peaks_of_memory[1] - peaks_of_memory[0] < 100e6  # the hour's samples alone are 318 MB


def test_transcribe_gives_nbest_lists_and_word_times(tmp_path, trained):
    soundfile.write(tmp_path / "clip.wav", speak("cab da"), 16000)
    options = ("--json", "--method", "ctc_beam", "--nbest", 3)
    found = json.loads(command("transcribe", trained.folder, tmp_path / "clip.wav", *options).succeeded().out)
    scores = [each["score"] for each in found["nbest"]]
    assert (found["text"], len({each["text"] for each in found["nbest"]})) == ("cab da", 3)
    assert scores == sorted(scores, reverse=True)
    times = [moment for word in found["words"] for moment in (word["start"], word["end"])]
    assert times == pytest.approx([0.05, 0.47, 0.61, 0.89], abs=0.16)


def test_one_opened_model_serves_calls_with_different_options_and_is_not_changed(hybrid, valid_set):
    choice = ModelChoice(str(hybrid.folder), trust_code=True)
    shared = open_for_decoding(choice)
    corpus = open_corpus(str(valid_set), ReadOptions())
    calls = [
        ({"method": "rescoring", "beam": 3}, True),
        ({"hotwords": ["dab"], "hotword_weight": 9}, False),
        ({}, False),
    ]

    def attributes():
        return [
            (name, dict(vars(module)), dict(module._forward_hooks)) for name, module in shared.model.named_modules()
        ]

    def transcribed(opened, transcriber):
        return opened.transcribe_corpus(corpus, transcriber, opened.batching(DecodingOptions()))

    before = attributes()
    transcribers = [shared.transcriber(settings, detailed) for settings, detailed in calls]
    found = [transcribed(shared, transcriber) for transcriber in transcribers]
    assert attributes() == before
    assert found[0] != found[1] != found[2]
    for (settings, detailed), transcripts in zip(calls, found, strict=True):
        fresh = open_for_decoding(choice)
        assert transcripts == transcribed(fresh, fresh.transcriber(settings, detailed))
    paths = [utterance.audio.path for utterance in corpus.index]
    from_files = shared.transcribe_clips([AudioRef(each) for each in paths], transcribers[1])
    assert [each.text for each, _ in from_files] == [found[1][row].text for row in range(len(paths))]


@pytest.mark.parametrize("method", METHODS)
def test_validation_and_evaluate_count_alike_at_any_batch_size(tmp_path, hybrid, method):
    valid_set = tone_corpus(tmp_path / "data", 7, seed=1)
    write_rows(
        valid_set, [row | {"text": f"{row['text']} a"} for row in read_rows(valid_set)]
    )  # some errors are certain
    run = hybrid.again(
        tmp_path / "run",
        f"data.valid={valid_set}",
        f"init_from.path={hybrid.folder}",
        "optim.lr=1e-12",
        f"decoding.method={method}",
    )
    (row,) = run.train("train.max_steps=1", processes=2).rows("valid")
    assert 0 < row["cer"] < 100
    for seconds in (0.1, 100):
        result = json.loads(command("evaluate", run.folder, valid_set, "--json", "--batch-seconds", seconds).out)
        assert result["decoding"]["method"] == method
        assert counts(result) == counts(row)


@pytest.mark.slow
def test_evaluate_on_two_processes_counts_each_utterance_once(hybrid, train_set, valid_set):
    arguments = ("evaluate", hybrid.folder, valid_set, train_set, "--json", "--batch-seconds", 3)
    one, two = command(*arguments), finish(program("asr-train", *arguments, "--processes", 2))
    one, two = (json.loads(each.succeeded().out) | {"audio_seconds_per_second": 0} for each in (one, two))
    assert one == two
    assert [each["utterances"] for each in two["by_corpus"].values()] in ([7, 24], [24, 7])


def test_a_model_folder_keeps_its_decoding_settings_and_language_model(tmp_path, hybrid, train_set, valid_set):
    command("average", hybrid.folder, tmp_path / "model", "--last", 1).succeeded()
    command("ngram", train_set, valid_set, tmp_path / "words.arpa").succeeded()
    options = ("--method", "rescoring", "--lm", tmp_path / "words.arpa", "--beam", 20)
    chosen = command("evaluate", tmp_path / "model", valid_set, *options, "--save-decoding").succeeded().out
    (tmp_path / "words.arpa").unlink()
    model = (tmp_path / "model").rename(tmp_path / "moved")
    assert command("evaluate", model, valid_set).succeeded().out == chosen
    heard = dict(line.split("\t") for line in command("transcribe", model, valid_set).out.splitlines())
    known = {word for data in (train_set, valid_set) for row in read_rows(data) for word in row["text"].split()}
    assert set(" ".join(heard.values()).split()) <= known
    loaded, row = api.load(model), read_rows(valid_set)[0]
    path = valid_set.parent / row["audio"]
    assert loaded.transcribe(path) == loaded.transcribe(*soundfile.read(path)) == heard[row["id"]]
    command("evaluate", model, valid_set, "--method", "greedy").succeeded()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method attention_beam", "Choose from: greedy, ctc_greedy, ctc_beam"),
        ("--beam 4", "beam has no effect"),
        ("--lm README.md", "ctc_beam, transducer_beam, rescoring"),
        ("--lm README.md --method ctc_beam", "not a language model"),
        ("--lm nowhere --method ctc_beam", "nowhere"),
        ("--nbest 3 --json", "needs a beam"),
    ],
)
def test_decoding_mistakes(trained, valid_set, options, message):
    command("transcribe", trained.folder, valid_set, *options.split()).refused(message)
