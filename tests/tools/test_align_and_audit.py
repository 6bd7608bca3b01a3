"""`align` and `audit`."""

import json
import random
import string

import numpy as np
import pytest
import soundfile

from asr_train.inference.cutting import Limits, cut_recording
from asr_train.search.hypothesis import Word
from asr_train.tools.audit import mismatch, usual_limit
from tests.support.corpora import pause, read_rows, speak, tone_corpus, write_rows
from tests.support.harness import command


def spoken(sentences, misheard=lambda word: word):
    """The words at 0.3 s each, the pauses of a second between sentences, and the length."""
    words, pauses, now = [], [(0, 1)], 1.0
    for sentence in sentences:
        for word in sentence:
            words.append(Word(misheard(word), now, now := now + 0.3, 1.0))
        pauses.append((now, now := now + 1))
    return words, np.array(pauses), now


@pytest.mark.parametrize("seed", range(6))
def test_cuts_hold_what_is_said_in_them_though_text_and_speech_are_missing(seed):
    draw = random.Random(seed)

    def sentence():
        return ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 7))) for _ in range(draw.randint(8, 20))]

    def misheard(word):
        return "".join(draw.choice("aeiou") if draw.random() < 0.15 else letter for letter in word)

    said = [sentence() for _ in range(100)]  # enough letters for several pieces
    written = [each for each in said if draw.random() > 0.1]
    shared = list(written)
    for _ in range(10):
        written.insert(draw.randint(0, len(written)), sentence())
    texts = {tuple(each): f"“{' '.join(each).capitalize()}!”" for each in written}
    cuts = cut_recording(" ".join(texts.values()), *spoken(said, misheard), Limits())
    true_words = spoken(said)[0]
    for cut in cuts.kept:
        assert [each.word for each in true_words if cut.start < each.start + 0.15 < cut.end] == [
            word.strip("“!”").lower() for word in cut.text.split()
        ]
    assert len({cut.text for cut in cuts.kept} & {texts[tuple(each)] for each in shared}) >= 0.95 * len(shared)
    pieces = sorted([*cuts.kept, *cuts.left_out], key=lambda each: each.start + each.end)
    assert " ".join(each.text for each in pieces).split() == " ".join(texts.values()).split()


def test_a_recording_that_repeats_itself_for_minutes_is_cut_whole():
    draw = random.Random(0)
    said = [["".join(draw.choices(string.ascii_lowercase, k=5)) for _ in range(15)] for _ in range(40)] * 3
    texts = [" ".join(each) for each in said]
    assert [cut.text for cut in cut_recording("\n".join(texts), *spoken(said), Limits()).kept] == texts


def test_chinese_is_cut_between_characters_whichever_script_was_heard():
    written = ["今天的天气很好，我们去学校。", "老师说：“这个问题很难。”"]
    heard = spoken(["今天的天氣很好我們去學校", "老師說這個問題很難"])
    assert [(cut.text, cut.confidence) for cut in cut_recording("".join(written), *heard, Limits()).kept] == [
        (text, 1.0) for text in written
    ]


@pytest.mark.parametrize(("text", "heard"), [("", []), ("…", [["word"]]), ("some words", []), ("", [["word"]])])
def test_nothing_on_one_side_gives_no_cut(text, heard):
    assert cut_recording(text, *spoken(heard), Limits()).kept == []


def test_align_makes_a_manifest_that_trains(tmp_path, knows_pauses):
    draw = random.Random(0)
    said = [" ".join("".join(draw.sample("abcd", 3)) for _ in range(5)) for _ in range(12)]
    audio = [np.concatenate([speak(f"{text} "), pause(0.75)]) for text in said]
    (data := tmp_path / "data").mkdir()
    soundfile.write(data / "talk.flac", np.concatenate(audio), 16000)
    lines = [f"{text.capitalize()}." for text in said]
    (data / "talk.txt").write_text(
        "\n".join([*lines[:6], "These words were never spoken by anyone, of course.", *lines[6:]])
    )
    outcome = command("align", knows_pauses.folder, data, tmp_path / "cuts.jsonl", "--max-seconds", 5).succeeded()
    rows = read_rows(tmp_path / "cuts.jsonl")
    assert [row["text"] for row in rows] == lines
    assert "text without speech\n  text: These words were never" in outcome.out
    starts = np.cumsum([0, *map(len, audio[:-1])]) / 16000
    assert [row["start"] for row in rows] == pytest.approx(starts, abs=0.3)
    assert min(row["confidence"] for row in rows) > 0.5
    assert "12 usable" in command("check", tmp_path / "cuts.jsonl").succeeded().out
    (data / "talk.txt").write_text("Nothing of this is in the recording, not in the least.")
    command("align", knows_pauses.folder, data, tmp_path / "other.jsonl").refused("Nothing could be aligned")


def test_audit_ranks_wrong_labels_first_and_leaves_them_out(tmp_path, trained):
    data = tone_corpus(tmp_path, 20, seed=3)
    rows = read_rows(data)
    longest = max(rows, key=lambda row: len(row["text"]))
    others = [row for row in rows if row is not longest]
    longest["text"], others[0]["text"], others[1]["text"] = longest["text"][0], "<script>guten Tag</script>", "你好世界"
    wrong = {row["id"] for row in (longest, *others[:2])}
    options = ("--page", tmp_path / "page.html", "--clean", tmp_path / "clean.jsonl")
    outcome = command("audit", trained.folder, write_rows(data, rows), *options).succeeded()
    ranked = [json.loads(line) for line in outcome.out.splitlines()]
    assert (len(ranked), set(ranked[0])) == (20, {"id", "score", "text", "heard"})
    assert {each["id"] for each in ranked[:3]} == wrong
    assert {row["id"] for row in rows} - {row["id"] for row in read_rows(tmp_path / "clean.jsonl")} == wrong
    page = (tmp_path / "page.html").read_text()
    assert ("<script>" in page, page.count("data:audio/mpeg")) == (False, 20)


def test_form_is_no_mismatch():
    assert mismatch("It's well-known, Zoë!", "its well known zoe") == mismatch("我們", "我们。") == 0
    assert mismatch("IN NINETEEN NINETY FIVE", "In 1995.") == 0 < mismatch("eight", "2")


def test_the_limit_lies_between_right_and_wrong_even_if_a_third_are_wrong():
    assert 0.05 < usual_limit([0.05] * 67 + [0.7] * 33) < 0.7
