"""Subtitles, as pysubs2 reads them."""

import html
import json
import random
from itertools import accumulate, pairwise

import numpy as np
import pysubs2
import pytest
import soundfile

from asr_train.inference.subtitles import subtitles
from asr_train.scoring.results import display_width
from asr_train.search.hypothesis import Word
from tests.support.corpora import pause, speak
from tests.support.harness import command


def cues_of(words, kind):
    text = "".join(subtitles(words, (), kind, words[-1].end))
    return pysubs2.SSAFile.from_string(text, kind)


@pytest.mark.parametrize("seed", range(12))
def test_cues_hold_every_word_in_short_lines_at_its_time(seed):
    draw, words, now, is_chinese = random.Random(seed), [], 3590.0, seed % 3 == 0
    for _ in range(draw.randint(1, 600)):
        text = (
            draw.choice("我们好天")
            if is_chinese
            else "word"[: draw.randint(1, 4)] * draw.randint(1, 3) + draw.choice(["", "", "", ",", "."])
        )
        words.append(Word(text, now := now + draw.choice([0] * 8 + [0.3, 2]), now := now + draw.uniform(0.1, 0.5), 1))
        words += [Word("，", now, now, 1)] * (is_chinese and draw.random() < 0.2)
    cues, waiting = cues_of(words, ("srt", "vtt")[seed % 2]), iter(words)
    assert all(one.end <= other.start for one, other in pairwise(cues))
    for cue in cues:
        lines = cue.plaintext.split("\n")
        assert len(lines) <= 2
        assert all(len(line) <= (21 if is_chinese else 42) and line[0] != "，" for line in lines)
        assert 0 < cue.duration <= 7301
        for text, word in zip("".join(lines) if is_chinese else cue.plaintext.split(), waiting, strict=False):
            assert (text, cue.start - 1 <= 1000 * word.start <= 1000 * word.end <= cue.end + 1) == (word.word, True)
    assert next(waiting, None) is None


def test_text_stays_text():
    words = [Word(text, n, n + 1, 1) for n, text in enumerate(["<b>a</b>", "-->", "R&D", "{\\an8}"])]
    assert html.unescape(cues_of(words, "vtt")[0].text).startswith("<b>a</b> --> R&D")
    assert cues_of(words, "srt")[0].text == "‹b›a‹/b› --› R&D { \\an8}"


def test_the_command_writes_them_for_a_ctc_model_and_over_nothing_else(tmp_path, knows_pauses):
    for name in ("a", "b"):
        soundfile.write(tmp_path / f"{name}.wav", np.concatenate([speak("cab da "), pause(1.5), speak("bad")]), 16000)
    printed = command("transcribe", knows_pauses.folder, tmp_path / "a.wav", "--output-format", "srt").succeeded().out
    cues = pysubs2.SSAFile.from_string(printed, "srt")
    heard = json.loads(command("transcribe", knows_pauses.folder, tmp_path / "a.wav", "--json").out)
    assert [cue.text for cue in cues] == [each["text"] for each in heard["segments"]]
    assert [cue.start for cue in cues] == pytest.approx([50, 2630], abs=200)
    whole_folder = ("transcribe", knows_pauses.folder, tmp_path, "--output-format", "srt")
    command(*whole_folder).refused("--output-dir")
    for _ in range(2):  # the subtitles do not turn the folder into a corpus of cues
        command(*whole_folder, "--output-dir", tmp_path).succeeded()
    assert (tmp_path / "a.srt").read_text() == (tmp_path / "b.srt").read_text() == printed
    (tmp_path / "b.srt").write_text(mine := printed.replace("cab", "corrected"))
    command(*whole_folder, "--output-dir", tmp_path).refused("b.srt")
    assert (tmp_path / "b.srt").read_text() == mine


def test_subtitles_mirror_the_folders_of_their_recordings(tmp_path, knows_pauses):
    for course in ("one", "two"):
        (tmp_path / "in" / course).mkdir(parents=True)
        soundfile.write(tmp_path / "in" / course / "1.5.wav", speak("cab"), 16000)
    out = tmp_path / "out"
    command(
        "transcribe", knows_pauses.folder, tmp_path / "in", "--output-format", "vtt", "--output-dir", out
    ).succeeded()
    assert sorted(out.rglob("*.vtt")) == [out / "one/1.5.vtt", out / "two/1.5.vtt"]


SENTENCES = {
    "thai": "วัน นี้ อากาศ ดี มาก พวก เรา จึง ไป เที่ยว ทะเล กับ เพื่อน",
    "lao": "ຂ້ອຍ ມັກ ກິນ ເຂົ້າ ກັບ ປາ ແລະ ດື່ມ ນ້ຳ",
    "khmer": "ខ្ញុំ ស្រឡាញ់ ប្រទេស កម្ពុជា និង ភាសា ខ្មែរ",
    "burmese": "ကျွန်တော် ကျောင်း ကို သွား မယ် မြန်မာ",
    "chinese": "我们 今天 下午 需要 讨论 经济 问题",
    "japanese": "今日 は コンピューター を か\u3099 で 勉強 葛\U000e0100",
    "tai tham, which has no dictionary": "ᨠᩥ ᨡᩣ ᨣᩦ ᨾᩩ",
}


@pytest.mark.parametrize("language", SENTENCES)
def test_a_script_without_spaces_is_cut_between_words(language):
    words = SENTENCES[language].split() * 9
    text = "".join(words)
    cues = cues_of([Word(text, 0, 30, 1)], "srt")
    lines = [line for cue in cues for line in cue.plaintext.split("\n")]
    assert "".join(lines) == text
    assert max(map(display_width, lines)) <= 42
    assert max(cue.duration for cue in cues) <= 7301
    cuts = set(accumulate(map(len, lines)))
    assert cuts <= set(accumulate(map(len, words)))
