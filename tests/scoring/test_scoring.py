"""Error rates against jiwer, and their statistics."""

import json
import math
import random
import sys
import unicodedata

import jiwer
import numpy as np
import pytest

from asr_train.scoring.error_rates import EDITS, Pair, align, totals
from asr_train.scoring.results import alignment_lines, main_rate, score
from asr_train.scoring.uncertainty import Difference, rate_interval
from asr_train.text.normalise import NAMED, plain_text
from tests.support.corpora import write_rows
from tests.support.harness import command, finish, program


def test_error_counts_equal_jiwers():
    draw = random.Random(0)
    for _ in range(200):
        said, heard = (
            [" ".join(draw.choices(["a", "bb", "cab"], k=draw.randint(low, 8))) for _ in range(5)] for low in (1, 0)
        )
        pairs = [Pair("", *texts) for texts in zip(said, heard, strict=True)]
        ours, theirs = totals(pairs), jiwer.process_words(said, heard)
        assert [ours[edit] for edit in EDITS] == [getattr(theirs, edit) for edit in EDITS]
        assert ours["wer"] == ours["mer"] == pytest.approx(100 * theirs.wer)
        unspaced = ([text.replace(" ", "") for text in side] for side in (said, heard))
        assert ours["cer"] == pytest.approx(100 * jiwer.cer(*unspaced))
        assert sum(one != other for pair in pairs for one, other in align(pair)) == ours["errors"]
        assert [" ".join(one for one, _ in align(pair) if one) for pair in pairs] == said


def test_the_mixed_rate_counts_chinese_characters_and_english_words():
    pair = Pair("u", "我用iPhone打 call", "我用 phone 打call 了")
    assert totals([pair])["mer"] == 100 * 2 / 5
    assert (
        "".join(alignment_lines([pair]))
        == "u\nref: 我 用 iPhone 打 call *\nhyp: 我 用 phone  打 call 了\n           S              I\n"
    )


@pytest.mark.parametrize("name", ["none", "lower", "basic"])
@pytest.mark.parametrize(
    ("said", "heard"), [("दिन", "दीन"), ("ไม้", "ไม่"), ("schön", "schon"), ("می\u200cرود", "میرود")]
)
def test_no_normaliser_hides_a_vowel_sign_or_an_accent(name, said, heard):
    assert totals([Pair("", NAMED[name](said), NAMED[name](heard))])["errors"] == 1


TEXTS = [
    "Don't close the gate, Zoë!",
    "Tiếng Việt có dấu",
    "שלום עולם",
    "ភាសាខ្មែរ ស្រួល",
    "我们 走吧。",
    "한국어 좋아요",
    "کتاب\u200cها را می\u200cخوانم",
    "ශ්\u200dරී ලංකා",
]
INVISIBLE = "\u00ad\u034f\u061c\u200b\u200e\u200f\u202a\u202b\u202c\u2060\u2066\u2069\ufe0f\ufeff\U000e0101\x7f"


def sprinkled(text, characters, draw):
    return "".join(each + "".join(draw.choices(characters, k=draw.randint(0, 2))) for each in " " + text)


@pytest.mark.parametrize("text", TEXTS)
def test_what_cannot_be_seen_changes_no_text(text):
    draw = random.Random(0)
    for _ in range(20):
        other = sprinkled(unicodedata.normalize("NFD", text), INVISIBLE, draw)
        for normalise in NAMED.values():
            assert normalise(other) == normalise(text)
        assert plain_text(sprinkled(other, "\u200c\u200d", draw)) == plain_text(text)


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("کتاب\u200c\u200cها", "کتاب\u200cها"),
        ("کار\u200cها \u200cمی\u200c روم", "کارها می روم"),  # none of these letters would have joined
        ("ශ්\u200dරී", "ශ්\u200dරී"),
        ("क्\u200cष र\u200d्य", "क्\u200cष र\u200d्य"),
        ("അവന്\u200d", "അവൻ"),
        ("Auf\u200clage", "Auflage"),
    ],
)
def test_joiners_stay_only_where_they_are_spelling(text, kept):
    assert NAMED["none"](text) == NAMED["basic"](text).replace("auf", "Auf") == kept


@pytest.mark.parametrize(
    ("references", "metric", "rate"),
    [
        (["Close the gate."] * 20 + ["He wrote 北京."], "auto", "plain_wer"),
        (["한국어 좋아요"], "loss", "plain_wer"),
        (["我们走吧。", "ฉันชอบ มากที่สุด"], "auto", "plain_cer"),
        (["我用 iPhone 打 call"], "auto", "plain_mer"),
        (["我们走吧。"], "wer", "wer"),
        ([""], "auto", "plain_wer"),
    ],
)
def test_the_main_rate_follows_the_references_alone(references, metric, rate):
    for hypothesis in (None, "", "我们走吧", "a b"):
        pairs = [Pair("", reference, hypothesis) for reference in references]
        assert main_rate(pairs, metric) == score(pairs, "none", metric=metric)["main_rate"] == rate


def test_the_interval_covers_95_percent_when_errors_come_in_clusters():
    draw, covered = np.random.default_rng(0), 0
    for _ in range(400):
        lengths = draw.integers(3, 20, 200)
        low, high = rate_interval(draw.binomial(lengths, draw.beta(1, 7, 200)), lengths)
        covered += low <= 12.5 <= high
    assert 0.92 <= covered / 400 <= 0.975


def test_the_paired_test_is_the_sign_test_for_differences_of_one():
    exact = 2 * sum(math.comb(20, wins) for wins in range(15, 21)) / 2**20
    assert Difference.of(np.array([1] * 15 + [-1] * 5 + [0] * 99), np.ones(119)).p_value == pytest.approx(
        exact, abs=0.005
    )
    assert Difference.of(np.zeros(9, int), np.ones(9)).p_value == 1


@pytest.fixture
def reference(tmp_path):
    rows = [
        {"key": f"u{n}", "wav": "https://host/a.wav", "txt": "One two, three", "spk": f"s{n % 2}"} for n in range(12)
    ]
    return write_rows(tmp_path / "data.list", rows)


def test_score_reports_missing_and_extra_hypotheses(tmp_path, reference):
    (tmp_path / "hyp").write_bytes(
        b"\xef\xbb\xbfu0\r\n\r\nother id\tx\r\n" + b"".join(b"u%d  one two three\r\n" % n for n in range(2, 12))
    )
    outcome = command("score", reference, tmp_path / "hyp", "--json", "--normaliser", "basic")
    assert outcome.status == 1
    result = json.loads(outcome.out)
    assert (result["deletions"], result["errors"], result["words"], result["normaliser"]) == (3, 3, 33, "basic")
    assert (result["missing_ids"], result["extra_ids"]) == (["u1"], ["other id"])
    assert result["wer_interval"][0] < result["wer"] < result["wer_interval"][1]
    assert [result["by_speaker"][name]["wer"] for name in ("s0", "s1")] == [100 / 6, 0]
    assert "1 missing" in outcome.err
    assert "23 errors" in command("score", reference, tmp_path / "hyp").out


def test_score_compares_two_systems(tmp_path, reference):
    worse = write_rows(tmp_path / "worse", [{"id": f"u{n}", "text": "One two,"} for n in range(12)])
    assert "the second is better" in command("score", reference, worse, reference).succeeded().out
    result = json.loads(command("score", reference, worse, worse, "--json").out)
    test = result["comparison"]["wer"]
    assert (test["difference"], test["p_value"]) == (0, 1)
    assert test["interval"][0] < 0 < test["interval"][1]


def test_score_refuses_what_it_cannot_match(tmp_path, reference):
    for text, message in (("u1 a\nu1 b\n", "'u1' twice"), ("x a\n", "No ID of"), ("u1\ta\tb", "two columns")):
        (tmp_path / "hyp").write_text(text)
        command("score", reference, tmp_path / "hyp").refused(message)


def test_help_and_score_import_nothing_heavy(reference):
    for arguments in (["--help"], ["score", reference, reference]):
        imports = finish(program(sys.executable, "-X", "importtime", "-m", "asr_train.cli", *arguments)).succeeded().err
        assert "asr_train.cli.arguments" in imports
        assert not {"torch", "hydra", "matplotlib"} & set(imports.split())


def test_score_reads_a_spreadsheet(tmp_path, reference):
    (tmp_path / "hyp.csv").write_text(
        "Results\nText;ID;Note\n" + "".join(f'"One two, three";u{n};ok\n' for n in range(12))
    )
    assert "0 errors in 36 words" in command("score", reference, tmp_path / "hyp.csv").succeeded().out


@pytest.mark.parametrize(
    ("said", "heard", "units"),
    [
        ("ฉันชอบ iPhone มากที่สุด", "ฉันชอบ iPhone มากที่สุก", 16),
        ("ພາສາລາວ", "ພາສາລາດ", 7),
        ("ភាសាខ្មែរ", "ភាសាខ្មែន", 9),
        ("မြန်မာ", "မြန်နာ", 6),
        ("བོད་སྐད", "བོད་སྐན", 7),
        ("한국어 좋아요", "한국어 좋아용", 2),
    ],
)
def test_the_mixed_rate_counts_characters_in_every_script_without_spaces(said, heard, units):
    assert totals([Pair("", said, heard)])["mer"] == pytest.approx(100 / units)


def scored(tmp_path, said, heard, *options):
    (tmp_path / "ref").write_text(said), (tmp_path / "hyp").write_text(heard)
    return command("score", tmp_path / "ref", tmp_path / "hyp", *options)


def rates(*arguments):
    return json.loads(scored(*arguments, "--json").succeeded().out)


def test_case_is_folded_by_language(tmp_path):
    said, heard = "İzmir ılık Işık", "u1 izmir ılık ışık"
    row = json.dumps({"id": "u1", "text": said, "language": "tr"})
    assert rates(tmp_path, row, heard, "--normaliser=basic")["wer"] == rates(tmp_path, row, heard)["plain_wer"] == 0
    assert rates(tmp_path, f"u1 {said}", heard, "--normaliser=lower", "--language=az-AZ")["wer"] == 0
    assert rates(tmp_path, "u1 It Is", "u1 it is", "--normaliser=lower", "--language=en")["wer"] == 0


def test_the_english_normaliser_is_whispers(tmp_path):
    said, heard = (
        "u1 Mr. Gray won't pay twenty five dollars, um, for the colour.",
        "u1 mister gray will not pay $25 for the color",
    )
    assert rates(tmp_path, said, heard, "--normaliser=english")["wer"] == 0
    assert rates(tmp_path, said, heard, "--normaliser=basic")["wer"] > 50


def test_speech_that_the_normaliser_empties_is_not_scored_but_silence_is(tmp_path):
    result = rates(
        tmp_path, "u1 go home\nu2 [inaudible]\nu3", "u1 go home\nu2 the gate\nu3 you", "--normaliser=english"
    )
    assert (result["utterances"], result["insertions"], result["complete"]) == (2, 1, True)
    assert "no error rate" in scored(tmp_path, "u1 [inaudible]", "u1 go", "--normaliser=english").succeeded().out


def test_a_reference_without_a_transcript_makes_a_score_incomplete(tmp_path):
    rows = [{"id": "u1", "audio": "1.wav", "text": "go home"}, {"id": "u2", "audio": "2.wav"}]
    outcome = scored(tmp_path, "\n".join(map(json.dumps, rows)), "u1 go home\nu2 the gate", "--json")
    result = json.loads(outcome.out)
    assert (outcome.status, result["errors"], result["missing_ids"]) == (1, 0, ["u2"])


def test_plain_rates_are_shown_only_where_they_differ(tmp_path):
    assert "Without case and punctuation: WER 0.00%" in scored(tmp_path, "u1 Angst, ja", "u1 angst ja").out
    assert "Without" not in scored(tmp_path, "u1 angst ja", "u1 angst").out


@pytest.mark.parametrize(
    ("said", "heard"),
    [
        ("turn left now\nstop the car\nstop it\n", "burn left now\nstop the car\n\n"),
        ("a1 turn left now\na2 stop the car\na3 stop it", "a3\na2 stop the car\na1 burn left now"),
        ("1 turn left now\n2 stop the car\n3 stop it", "2 stop the car\n1 burn left now\n3"),
        ("a-1|turn left now\na-2|stop the car\na-3|stop it", 'a-1,burn left now\na-2,"stop the car"\na-3,'),
        ("x\tturn left now\ny\tstop the car\nz\tstop it", "y stop the car\nx burn left now\nz"),
        ("turn left now (s-1)\nstop the car (s-2)\nstop it (s-3)", "stop the car (s-2)\n(s-3)\nburn left now (s-1)"),
    ],
)
def test_score_takes_text_with_or_without_ids(tmp_path, said, heard):
    result = rates(tmp_path, said, heard)
    assert (result["errors"], result["words"]) == (3, 8)


def test_score_asks_where_a_first_word_may_be_an_id(tmp_path):
    texts = ("turn left\nstop now", "turn right\nstop now")
    scored(tmp_path, *texts).refused("--ids", "--no-ids")
    assert [rates(tmp_path, *texts, choice)["words"] for choice in ("--ids", "--no-ids")] == [2, 4]
    scored(tmp_path, "go\ngo on\ngo", "go\ngo on").refused("line by line")


@pytest.mark.parametrize(
    ("said", "heard", "expected"),
    [
        ("101 a b\n102 c d\n103 e f", "103 e f\n101 a b\n104 g\n102", (2, 6)),
        ("我买了A4纸\n他有3个mp3", "我买了A4纸\n他有3个mp4", (1, 2)),
        ("turn left\nturn right", "\n\n", (4, 4)),
        ("B12 is a vitamin\nmp3 players are old", "B12 is a vitamin\nmp3 players", None),
        ("10 people came\n1984 was cold", "10 people came\n1984 is cold", None),
        ("1 2 3\n1 5 6", "1 2 3\n1 5", None),
        ("ann a b\nbob c d", "bob c d\neve a b", None),
    ],
)
def test_a_digit_alone_makes_no_id(tmp_path, said, heard, expected):
    if expected:
        result = rates(tmp_path, said, heard)
        assert (result["errors"], result["words"]) == expected
    else:
        scored(tmp_path, said, heard).refused("may be words or IDs")


@pytest.mark.parametrize(("text", "taken"), [("COVID-19 is here", "COVID-19"), ("turn left\tnow", "turn left")])
def test_a_doubtful_id_is_named(tmp_path, text, taken):
    assert f"taken for IDs: {taken}." in scored(tmp_path, text, text).succeeded().err
    assert rates(tmp_path, text, text + "\ta\tb", "--no-ids")["words"] == 3
