"""Search, against exhaustive search and against running the decoder without a cache."""

import itertools
import json
import math
import random
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from corpora import read_rows, speak, tone_corpus, write_rows
from engine_contract import TOKENIZER, batch_of
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary
from harness import Job, command, counts, finish, program
from test_model import HYBRID
from test_pretrained import batch_for, create

from asr_train import api
from asr_train.audio.pieces import cut_at_pauses
from asr_train.cli.main import main
from asr_train.decoding import ctc, generation
from asr_train.decoding.config import DecodingConfig
from asr_train.decoding.language_model import LexiconSearch
from asr_train.decoding.word_times import timed_words
from asr_train.engine.memory import peak_bytes
from asr_train.models.conformer.model import Conformer
from asr_train.text.ngram import arpa_lines
from asr_train.text.tokenizers import TokenizerConfig, train_tokenizer

METHODS = ["greedy", "ctc_beam", "attention_beam", "rescoring"]


def peaks(path, classes, sure=0.9):
    return (torch.eye(classes)[path] * (sure - (1 - sure) / (classes - 1)) + (1 - sure) / (classes - 1)).log()


def test_greedy_search_merges_repeats_and_removes_blanks():
    assert ctc.greedy(peaks([0, 0, 2, 0, 1, 1], 3), blank=2).tokens == [0, 0, 1]


@pytest.mark.parametrize("seed", range(12))
def test_prefix_beam_search_equals_exhaustive_search(seed):
    frames, blank = 1 + seed % 6, seed % 3
    scores = (2 * torch.randn(frames, 3, generator=torch.Generator().manual_seed(seed))).log_softmax(-1)
    exact = defaultdict(float)
    for path in itertools.product(range(3), repeat=frames):
        tokens = tuple(token for token, _ in itertools.groupby(path) if token != blank)
        exact[tokens] += scores[range(frames), path].sum().exp().item()
    found = ctc.prefix_beam(scores, blank, beam=200)
    assert {tuple(each.tokens): math.exp(each.score) for each in found} == pytest.approx(exact, rel=1e-4)
    assert [tuple(each.tokens) for each in found] == sorted(exact, key=exact.get, reverse=True)


def generative(name, hub):
    torch.manual_seed(0)
    if name == "conformer":
        return Conformer(replace(HYBRID, label_smoothing=0.0), TOKENIZER).eval()
    if name == "whisper":
        return create("whisper", hub / "whisper", language="en", window="full")
    return create("speech_llm", hub / "llama", encoder=str(hub / "whisper"))


@torch.no_grad()
def test_a_wide_attention_beam_equals_exhaustive_search_without_a_cache():
    model, batch = generative("conformer", None), batch_of(["ab", "dab c"])
    found = generation.beam_search(model.start_generation(batch)._replace(limits=[3, 3]), beam=300)
    for place, hypotheses in enumerate(found):
        memory, ended = model._encode(batch.select([place]))[:2], {}
        for tokens in (each for size in range(4) for each in itertools.product(range(5), repeat=size)):
            targets = [*tokens, 5][:3]
            scores = model.decoder(torch.tensor([[5, *tokens]]), *memory)[0].log_softmax(-1)
            ended[tokens] = scores[range(len(targets)), targets].sum().item()
        assert {tuple(each.tokens): each.score for each in hypotheses} == pytest.approx(ended, abs=1e-4)


@pytest.mark.parametrize("name", ["conformer", "whisper", "speech_llm"])
@torch.no_grad()
def test_a_beam_in_a_batch_equals_one_alone_and_its_scores_are_the_models(hub, name):
    model = generative(name, hub)
    batch = batch_for(model, ["ab", "dab c dd", "c"])
    together = generation.beam_search(model.start_generation(batch)._replace(limits=[2, 6, 4]), 3)
    for place, limit in enumerate((2, 6, 4)):
        (alone,) = generation.beam_search(model.start_generation(batch.select([place]))._replace(limits=[limit]), 3)
        assert [each.tokens for each in alone] == [each.tokens for each in together[place]]
    if name != "whisper":  # whose loss also covers its prefix
        candidates = [[row.tokens, []] for row in batch.rows]
        ours = [row[0] for row in generation.sequence_scores(model.start_generation(batch), candidates)]
        assert ours == pytest.approx((-[*model.losses(batch).values()][-1].sums).tolist(), rel=1e-4)


@pytest.mark.parametrize("order", [2, 3, 4])
def test_ngram_models_sum_to_one_as_kenlm_reads_them(tmp_path, order):
    draw, words = random.Random(order), ["<unk>", "a", "b", "c", "d"]
    sentences = [draw.choices("aabbcd", k=draw.randint(0, 5)) for _ in range(30)]
    (tmp_path / "lm").write_text("".join(arpa_lines(sentences, order)))
    lm = KenLM(str(tmp_path / "lm"), Dictionary(words))
    for _ in range(20):
        state = lm.start(False)
        for word in draw.choices(range(5), k=draw.randint(0, 5)):
            state, _ = lm.score(state, word)
        total = 10 ** lm.finish(state)[1] + sum(10 ** lm.score(state, word)[1] for word in range(5))
        assert total == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("config", [TokenizerConfig(), TokenizerConfig("bpe", 8)])
def test_a_language_model_decides_between_words_that_sound_alike(tmp_path, config):
    tokenizer = train_tokenizer(config, ["ab cd", "ab ca"], 2)
    (tmp_path / "lm").write_text("".join(arpa_lines([["ab", "cd"]] * 20 + [["ca"]], 2)))
    blank = len(tokenizer)
    said, other = ([each for token in tokenizer.encode(text) for each in (token, blank)] for text in ("ab cd", "ab ca"))
    scores = torch.logaddexp(peaks(said, blank + 1) + math.log(0.4), peaks(other, blank + 1) + math.log(0.6))
    for weight, expected in ((0.0, "ab ca"), (1.0, "ab cd")):
        search = LexiconSearch(
            DecodingConfig("ctc_beam", 20, lm=str(tmp_path / "lm"), lm_weight=weight), tokenizer, blank
        )
        assert tokenizer.decode(search(scores)[0].tokens) == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_search_with_a_language_model_equals_exhaustive_search(tmp_path, seed):
    """Each word is one token here, and may last several frames."""
    words, tokenizer = ["<unk>", "a", "b"], train_tokenizer(TokenizerConfig("bpe", 6), ["a b a b b"], 1)
    (tmp_path / "lm").write_text("".join(arpa_lines([["a", "b"], ["b", "b", "a"], ["a"]], 2)))
    lm, blank = KenLM(str(tmp_path / "lm"), Dictionary(words)), len(tokenizer)
    scores = torch.randn(5, blank + 1, generator=torch.Generator().manual_seed(seed)).mul(2).log_softmax(-1)
    expected = {}
    for sentence in (each for size in range(6) for each in itertools.product((1, 2), repeat=size)):
        state, total, text = lm.start(False), 0, " ".join(words[word] for word in sentence)
        for word in sentence:
            state, score = lm.score(state, word)
            total += score
        tokens = torch.tensor([tokenizer.encode(text)], dtype=torch.long)
        heard = -torch.nn.functional.ctc_loss(scores[:, None], tokens, [5], [len(sentence)], blank, "sum").item()
        if heard > -math.inf:
            expected[text] = heard + 0.7 * math.log(10) * (total + lm.finish(state)[1]) + 0.4 * len(sentence)
    search = LexiconSearch(
        DecodingConfig("ctc_beam", 500, lm=str(tmp_path / "lm"), lm_weight=0.7, word_bonus=0.4), tokenizer, blank
    )
    found = {tokenizer.decode(each.tokens): each.score for each in search(scores)}
    best = sorted(expected, key=lambda text: -expected[text])[:5]
    assert list(found)[:5] == best
    assert [found[text] for text in best] == pytest.approx([expected[text] for text in best], abs=1e-2)


def test_word_times_and_confidences():
    pieces, path = ["a", " ", " b", "好", "c"], [5, 0, 0, 4, 1, 5, 4, 2, 0, 3, 5, 3]
    words = timed_words(peaks(path, 6, 0.8), ctc.greedy(peaks(path, 6), 5).tokens, 5, pieces, 1.2)
    expected = [("ac", 0.1, 0.4), ("c", 0.6, 0.7), ("ba", 0.7, 0.9), ("好", 0.9, 1.0), ("好", 1.1, 1.2)]
    assert words == [(*word, 0.8) for word in expected]


def test_long_audio_is_cut_at_pauses_and_none_is_lost():
    waveform = np.concatenate([np.r_[speak("ab" * 2), np.zeros(4000, np.float32)]] * 9)
    for longest in (40_000, 50_000, len(waveform) - 1):
        pieces = list(cut_at_pauses(lambda start, count: waveform[start : start + count], len(waveform), longest))
        np.testing.assert_array_equal(np.concatenate(pieces), waveform)
        assert all(longest // 6 <= len(piece) <= longest for piece in pieces)
        assert all(np.abs(piece[-800:]).max() < 0.02 for piece in pieces)


def transcribe_and_report_memory(model, path):
    main(["transcribe", str(model), str(path), "--json"])
    print(peak_bytes(torch.device("cpu")), file=sys.stderr)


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
        ("--method attention_beam", "Choose from: greedy, ctc_beam"),
        ("--beam 4", "beam has no effect"),
        ("--lm README.md", "ctc_beam and rescoring"),
        ("--lm README.md --method ctc_beam", "not a language model"),
        ("--lm nowhere --method ctc_beam", "nowhere"),
        ("--nbest 3 --json", "needs a beam"),
    ],
)
def test_decoding_mistakes(trained, valid_set, options, message):
    command("transcribe", trained.folder, valid_set, *options.split()).refused(message)
