"""Recordings with their subtitles or transcripts beside them."""

import json
import math
import random
import time
import tracemalloc

import numpy as np
import pympi
import pysubs2
import pytest
import soundfile
from praatio import textgrid

from asr_train.core.errors import UserError
from asr_train.data.formats import read_utterances
from asr_train.data.formats.source import ReadOptions
from asr_train.data.formats.timed.cues import Cue, without_overlaps
from tests.support.harness import command

SAID = [(1.0, 2.5, "It is 10:30."), (3.0, 4.25, "Tom & Jerry say 2 < 3"), (5.0, 6.0, "the answer is 42")]
FILES = {
    "talk.srt": "1\n00:00:01,000 --> 00:00:02,500 X1:4 X2:9\n{\\an8}<i>It is</i>\n<font color=red>10:30.</font>\n\n"
    "2\n0:0:3.0 --> 0:0:4.25\n- Tom & Jerry\n- say 2 < 3\n3\n00:00:05,000 --> 00:00:06,000\n>> the answer is\n42\n",
    "talk.en-GB.VTT": "WEBVTT - a title\nKind: captions\n\nSTYLE\n::cue { color: red }\n\nintro\n"
    "00:01.000 --> 00:02.500 align:start\n<c.loud>It is</c> 10:30.\n\nNOTE checked\nby ear\n\n"
    "00:00:03.000 --> 00:00:04.250\nTom &amp; Jerry say 2 &lt; 3\n\nlast\n00:05.000 --> 00:06.000\nthe answer is\n42",
    "talk.vtt": "WEBVTT\n\n00:00:01.000 --> 00:00:02.500\n \nIt<00:00:01.200><c> is</c><00:00:01.500><c> 10:30.</c>\n\n"
    "00:00:02.500 --> 00:00:02.510\nIt is 10:30.\n \n\n00:00:03.000 --> 00:00:04.250\nIt is 10:30.\n"
    "Tom &amp; Jerry say 2 &lt; 3\n\n00:00:05.000 --> 00:00:06.000\nTom &amp; Jerry say 2 &lt; 3\nthe answer is 42\n",
    "all.stm": ";; a comment\ntalk 1 gap 0 1 <o,,unknown> IGNORE_TIME_SEGMENT_IN_SCORING\n"
    + "".join(f"talk A ann {start} {end} <o,f0,male> {text}\n" for start, end, text in SAID),
    "talk.json": json.dumps({"text": "", "segments": [{"start": a, "end": b, "text": f" {c}"} for a, b, c in SAID]}),
    "talk.wav.json": json.dumps(
        {
            "model": {"audio": {"ctx": 1500}},
            "transcription": [{"offsets": {"from": 1000 * a, "to": 1000 * b}, "text": c} for a, b, c in SAID],
        },
        indent=2,
    ),
    "talk.en.json": json.dumps({"chunks": [{"timestamp": [a, b], "text": c} for a, b, c in SAID]}),
    "talk.wav.words.json": json.dumps({"segments": [{"start": a, "end": b, "text": c} for a, b, c in SAID]}),
    "talk.tsv": "start\tend\ttext\n" + "".join(f"{1000 * a:.0f}\t{1000 * b:.0f}\t{c}\n" for a, b, c in SAID),
    "talk.wav.csv": "start,end,text\n" + "".join(f'{1000 * a:.0f},{1000 * b:.0f}," {c}"\n' for a, b, c in SAID),
    "talk.csv": "Start (s);End (s);Transcript\n" + "".join(f"{a};{b};{c}\n" for a, b, c in SAID),
    "talk.txt": "".join(f"{a:.6f}\t{b:.6f}\t{c}\n\\\t100.0\t900.0\n" for a, b, c in SAID),
    "talk.wav.txt": "\n" + "".join(f"[00:00:{a:06.3f} --> 00:00:{b:06.3f}]   {c}\n" for a, b, c in SAID),
    "talk.en.txt": "Detected language: English\n" + "".join(f"[{a:.2f}s -> {b:.2f}s]  {c}\n" for a, b, c in SAID),
}


@pytest.fixture
def folder(tmp_path):
    soundfile.write(tmp_path / "talk.wav", np.random.default_rng(0).normal(0, 0.1, 40 * 8000), 8000)
    return tmp_path


def read(path, **options):
    return list(read_utterances(str(path), ReadOptions(**options)))


def cues_of(path, **options):
    return [(each.audio.start, each.audio.start + each.audio.duration, each.text) for each in read(path, **options)]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_each_format_as_people_save_it(folder, name, saved):
    (folder / name).write_bytes(saved(FILES[name]).encode())
    (folder / "README.txt").write_text("This is no transcript.")
    assert cues_of(folder / name) == cues_of(folder) == SAID
    assert {each.audio.path for each in read(folder)} == {str(folder / "talk.wav")}


@pytest.mark.parametrize("seed", range(10))
def test_what_pysubs2_writes_is_read_back(folder, seed):
    draw, kind = random.Random(seed), ("srt", "vtt")[seed % 2]
    times = sorted(draw.sample(range(4_000_000), 2 * draw.randint(1, 20)))
    texts = [draw.choices(["a", "7", "é", "好", "b c", "NOTED", "1:2"], k=draw.randint(1, 3)) for _ in times[::2]]
    file = pysubs2.SSAFile()
    file.events = [
        pysubs2.SSAEvent(a, b, text="\\N".join(c)) for a, b, c in zip(times[::2], times[1::2], texts, strict=True)
    ]
    file.save(folder / f"talk.{kind}")
    found = [(round(1000 * a), round(1000 * b), c.replace(" ", "")) for a, b, c in cues_of(folder)]
    assert found == [(each.start, each.end, "".join(each.plaintext.split())) for each in file]


def test_speaker_tags_leave_the_text_and_other_colons_stay(folder):
    lines = ["<v Ann Lee>Hi", "[SPEAKER_01]: Hi", "MAN: Hi", "Bob: Hi", "Bob: Hi", "Note: Hi", "he said: Hi", "[music]"]
    cues = (f"00:{2 * n:02d}.000 --> 00:{2 * n + 1:02d}.000\n{line}\n\n" for n, line in enumerate(lines))
    (folder / "talk.vtt").write_text("WEBVTT\n\n" + "".join(cues))
    speakers = [f"talk/{name}" for name in ("Ann Lee", "SPEAKER_01", "MAN", "Bob", "Bob")]
    assert [(each.speaker, each.text) for each in read(folder)] == [
        *((name, "Hi") for name in speakers),
        *((None, line) for line in lines[5:]),
    ]


def write_srt(folder, texts, seconds=1):
    file = pysubs2.SSAFile()
    file.events = [pysubs2.SSAEvent(2000 * n, 2000 * n + 1000 * seconds, text=text) for n, text in enumerate(texts)]
    file.save(folder / "talk.srt")
    return folder


@pytest.mark.parametrize(
    "texts",
    [
        ["他说：“我们明天走。”", "他说：“好。”", "好"],
        ["one", "Remember: eat", *"abcdefg", "Remember: sleep"],
        ["and that is\\NSQL: a language.", "we are open\\N9:00 to 17:00"],
        ["Step 1: open the lid.", "OK: let us begin.", "他说：我们走吧。"],
        ["Step 1: open the lid.", "Step 2: lift it.", "Step 3: close it."],
        ["他说：我们走吧。", "她说：好。", "他说：走。"],
        ["OK: let us begin.", "OK: go on.", "That is all."],
        ["if a<b and b>c then", "a --> b", "say <unk> now"],
        ["No.", "No.\\NI will not.", "No.", "No."],
    ],
)
def test_speech_is_not_taken_for_a_name_a_time_or_a_scrolled_line(folder, texts):
    assert [each.text for each in read(write_srt(folder, texts))] == [each.replace("\\N", " ") for each in texts]


@pytest.mark.parametrize(
    "names",
    [["Jan van Dijk: ", "Smith, Jo (she/her): ", "Al: "], ["张三：", "李四：", "张三："], ["P1: ", "P2: ", "P1: "]],
)
def test_the_names_of_a_meeting_leave_subtitles_and_plain_text(folder, names):
    assert [each.text for each in read(write_srt(folder, [f"{name}Hi" for name in names]))] == ["Hi"] * 3
    (folder / "talk.txt").write_text("".join(f"[00:01:0{n}] {name}Hi\n" for n, name in enumerate(names)))
    assert [each.text for each in read(folder, format="txt")] == ["Hi\nHi\nHi"]


def test_automatic_captions_that_scroll_or_linger_are_read_once(folder):
    assert [text for *_, text in cues_of(write_srt(folder, ["a", "a", "a\\Nb", "b", "b\\Nc"]))] == ["a", "b", "c"]
    assert cues_of(write_srt(folder, "abcd", 4)) == [(0, 2, "a"), (2, 4, "b"), (4, 6, "c"), (6, 10, "d")]


def test_an_empty_file_and_a_cue_beyond_the_audio_are_reported(folder):
    assert "no transcript (1)" in command("check", write_srt(folder, []), "--quick").out
    assert "stated 50 s, measured 40.000 s" in command("check", write_srt(folder, ["a"], 50), "--quick").out


@pytest.mark.parametrize("seed", range(20))
def test_overlaps_lose_no_word_and_no_moment(seed):
    draw = random.Random(seed)
    cues = [Cue(start := draw.uniform(0, 30), start + draw.uniform(0.2, 4), f"w{n}") for n in range(15)]
    found = without_overlaps(cues)
    assert " ".join(each.text for each in found).split() == [each.text for each in sorted(cues)]
    edges = [moment for each in found for moment in each[:2]]
    assert edges == sorted(edges)
    for moment in np.arange(0, 35, 0.05):
        assert any(a <= moment < b for a, b, *_ in cues) == any(a <= moment < b for a, b, *_ in found)


def write_grid(path, layout, **tiers):
    grid = textgrid.Textgrid()
    for name, entries in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, entries, 0, 40))
    grid.save(str(path), layout, includeBlankSpaces=True)


@pytest.mark.parametrize("layout", ["long_textgrid", "short_textgrid"])
def test_textgrids_of_speakers_and_of_words(folder, layout):
    path = folder / "talk.TextGrid"
    write_grid(path, layout, ann=SAID[::2], bob=SAID[1:2])
    path.write_text(path.read_text(), "utf-16")  # as Praat saves it
    assert cues_of(path) == SAID
    assert [each.speaker for each in read(folder)] == ["talk/ann", "talk/bob", "talk/ann"]
    write_grid(path, layout, words=[(1, 2, "it"), (2, 3, "is"), (3, 4, "sil"), (4, 5, "so")], phones=[(1, 2, "IH")])
    assert cues_of(path) == [(1, 3, "it is"), (4, 5, "so")]
    write_grid(path, layout, speech=SAID, translation=SAID)
    with pytest.raises(UserError, match="'speech' and 'translation' cover the same speech"):
        read(path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("talk.srt", FILES["talk.srt"].replace("00:00:06,000", "six"), "line 11: expected two times"),
        ("talk.srt", FILES["talk.srt"].replace("00:00:06", "00:00:04"), "line 11: the cue ends before"),
        ("talk.srt", FILES["talk.srt"].replace("00:00:05,000 --> 00:00:06,000", "-0:0:05,0 --> x"), "two times"),
        ("talk.srt", "just some words", "holds no subtitles"),
        ("talk.stm", "talk 1 ann one 2 hello", "line 1: 'start' must be a number"),
        ("talk.TextGrid", 'File type = "ooTextFile"', "not a whole TextGrid"),
        ("talk.json", '{"segments": [{"end": 1, "text": "a"}]}', "segment 1: expected a start"),
    ],
)
def test_flaws_are_named(folder, name, text, message):
    (folder / name).write_text(text)
    command("list", folder).refused(message, name)


def test_a_folder_says_what_is_missing_or_ambiguous(folder):
    (folder / "talk.txt").write_text("one line\n\nand another\n")
    soundfile.write(folder / "bare.flac", np.ones(8000), 8000)
    (folder / "lost.srt").write_text(FILES["talk.srt"])
    checked = command("check", folder, "--quick")
    for words in ("missing audio (3)", "no transcript (1)", "1 usable utterance"):
        assert words in checked.out
    assert [each.text for each in read(folder, transcripts_beside=False)] == [None, None]
    (folder / "talk.srt").write_text(FILES["talk.srt"])
    command("list", folder).refused("two transcripts, talk.srt and talk.txt", "data.format=")
    assert [each.text for each in read(folder, format="txt")] == ["one line\nand another", None]


def test_line_ends_of_two_returns_and_marks_of_direction(folder):
    for name in ("talk.srt", "talk.en-GB.VTT"):
        (folder / name).write_bytes(FILES[name].replace("\n", "\r\r\n").encode())
        assert cues_of(folder / name) == SAID
    (folder / "talk.vtt").write_text("WEBVTT\n\n00:01.000 --> 00:02.000\n&rlm;\u202bשלום\u202c\n")
    assert cues_of(folder / "talk.vtt") == [(1, 2, "שלום")]


@pytest.mark.parametrize("mark", ["<u>{}</u>", '<font color="#00ff00">{}</font>'])
def test_words_that_are_highlighted_in_turn_give_one_utterance_for_each_sentence(folder, mark):
    words = ["Close", "the", "gate."]
    shown = [" ".join(mark.format(word) if word == now else word for word in words) for now in words]
    shown = [shown[0], "Close the gate.", *shown[1:], *shown]
    cues = (f"{n}\n00:00:{n:02d},000 --> 00:00:{n + 1:02d},000\n{text}\n\n" for n, text in enumerate(shown))
    (folder / "talk.srt").write_text("".join(cues))
    assert cues_of(folder) == [(0, 4, "Close the gate."), (4, 7, "Close the gate.")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("talk.txt", "0:00\nClose the gate.\n0:04\nGo home."),
        ("talk.lrc", "[by:whisper.cpp]\n[00:01.00] Close the gate.\n[00:04.00] Go home."),
        ("talk.lab", "Close the gate.\nGo home.\n"),
    ],
)
def test_text_without_ends_is_one_utterance_without_its_marks(folder, name, text):
    (folder / name).write_text(text)
    assert [(each.id, each.audio.duration, each.text) for each in read(folder)] == [
        ("talk", None, "Close the gate.\nGo home.")
    ]


def test_captions_that_grow_and_single_words_become_sentences(folder):
    shown = ["Close", "Close the", "Close the gate.", "Go", "Go home."]
    assert cues_of(write_srt(folder, shown, 2)) == [(0, 6, "Close the gate."), (6, 10, "Go home.")]
    words = [{"timestamp": [n + n // 3, n + n // 3 + 1], "text": f" {word}"} for n, word in enumerate("abcde")]
    (folder / "talk.json").write_text(json.dumps({"chunks": words}))
    assert cues_of(folder / "talk.json") == [(0, 3, "a b c"), (4, 6, "d e")]


def test_one_transcript_in_several_formats_is_read_once_and_its_name_gives_its_language(folder):
    for name in ("talk.json", "talk.tsv", "talk.srt", "talk.vtt"):
        (folder / name).write_text(FILES[name])
    (folder / "talk.txt").write_text("\n".join(text for *_, text in SAID))
    assert cues_of(folder) == SAID
    (folder / "talk.srt").rename(folder / "talk.de.srt")
    assert {each.language for each in read(folder / "talk.de.srt")} == {"de"}


def write_eaf(path, top="{}"):
    file = pympi.Eaf()
    file.add_linguistic_type("note", "Symbolic_Association", timealignable=False)
    for speaker, said in (("ann", SAID[::2]), ("bob", SAID[1:2])):
        file.add_tier(top.format(speaker), part=speaker)
        children = {f"ft@{speaker}": "übersetzt"} | ({f"tx@{speaker}": None} if top != "{}" else {})
        for child in children:
            file.add_tier(child, "note", top.format(speaker), part=speaker)
        for start, end, text in said:
            file.add_annotation(top.format(speaker), int(1000 * start), int(1000 * end), text if top == "{}" else "07")
            for child, own in children.items():
                file.add_ref_annotation(child, top.format(speaker), int(1000 * start) + 1, own or text)
    file.to_file(str(path))


@pytest.mark.parametrize("top", ["{}", "ref@{}"])
def test_elan_gives_its_transcripts_and_not_their_translations(folder, top):
    write_eaf(folder / "talk.eaf", top)
    assert cues_of(folder) == SAID
    assert [each.speaker for each in read(folder)] == ["talk/ann", "talk/bob", "talk/ann"]
    assert "and not" in command("list", folder).err
    assert {each.text for each in read(folder, columns={"text": "ft@"})} == {"übersetzt"}


JUNK = [
    "",
    '"',
    "\n",
    "\t",
    "<",
    ">",
    "-->",
    "-1",
    "9" * 30,
    "1e999",
    "nan",
    ":",
    "[",
    "{",
    "\\",
    "&",
    "null",
    "(" * 5000,
]


@pytest.mark.parametrize("name", [*FILES, "talk.eaf", "talk.TextGrid"])
def test_a_damaged_transcript_ends_quickly_in_cues_or_a_clear_error(folder, name):
    path, draw = folder / name, random.Random(name)
    if name in FILES:
        path.write_text(FILES[name])
    elif name == "talk.eaf":
        write_eaf(path, "ref@{}")
    else:
        write_grid(path, "long_textgrid", ann=SAID)
    clean = path.read_text()
    tracemalloc.start()
    started = time.process_time()
    for _ in range(150):
        place = draw.randrange(len(clean))
        junk = draw.choice(JUNK) * draw.choice([1, 1, 1, 20])
        path.write_text(clean[:place] + junk + clean[place + draw.randint(0, 12) :])
        try:
            for each in read(path):
                assert 0 <= each.audio.start < math.inf
                assert 0 <= (each.audio.duration or 0) < math.inf
        except UserError as error:
            assert name in str(error)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert time.process_time() - started < 20
    assert peak < 100e6
