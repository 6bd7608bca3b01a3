"""`adapt`, and the model folder that it writes."""

import json

import pyarrow.parquet
import pytest
import torch

from asr_train import api
from asr_train.core.errors import UserError
from asr_train.data.formats.documents import paragraphs
from asr_train.data.formats.glossary import read_glossary
from asr_train.inference.options import ModelChoice
from asr_train.inference.transcribing import open_for_decoding
from asr_train.search.spellings import Speller
from asr_train.text.token_text import spoken_words
from asr_train.tools.domain_text import HeldOutText
from tests.support.corpora import read_rows, speak, write_rows
from tests.support.harness import command, contents


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("dd dd dd\n" * 50 + "ab cd ca\n")
    return tmp_path / "text.txt"


def printed(*arguments):
    return command("transcribe", *arguments).succeeded().out


@pytest.mark.parametrize("name", ["whisper_timed", "wav2vec2", "parakeet_tdt", "moonshine"])
def test_every_kind_of_search_follows_the_text_with_no_flags(tmp_path, hub, recogniser, two_clips, text, name):
    model = hub / name if name in ("whisper_timed", "wav2vec2") else recogniser(name)
    language = ["--language=en"] if name == "whisper_timed" else []
    command("adapt", model, tmp_path / "out", "--text", text).succeeded()
    given = (tmp_path / "out", two_clips, *language)
    assert printed(*given, "--lm=none", "--method=greedy") == printed(model, two_clips, *language)
    opened = open_for_decoding(ModelChoice(str(tmp_path / "out")))
    assert opened.transcriber({}).options.scorers

    def letters(*flags):
        lines = printed(*given, *flags).splitlines()
        return "".join(line.partition("\t")[2] for line in lines).lower()

    for method in ([], ["--method=greedy"]):
        assert letters(*method, "--lm-weight=200") != letters(*method, "--lm=none")


def test_validation_tunes_the_weight_and_never_keeps_what_is_worse(tmp_path, trained, valid_set, text):
    result = json.loads(
        command("adapt", trained.folder, tmp_path / "out", "--text", text, "--valid", valid_set, "--json")
        .succeeded()
        .out
    )
    rates = result["candidates"]
    assert len(rates) > 2
    assert rates[result["chosen"]] == min(rates.values())
    assert api.evaluate(tmp_path / "out", valid_set)[result["main_rate"]] == rates[result["chosen"]]
    assert (tmp_path / "out/lm.ngrams").exists() == bool(result["decoding"]["lm"])
    assert str(tmp_path) not in (tmp_path / "out/model.json").read_text()


def test_a_glossary_writes_its_terms_where_they_were_said_in_files_streams_and_exports(
    tmp_path, streaming, valid_set, text
):
    before = printed(streaming.folder, valid_set)
    word = max(before.split("\n")[0].split("\t")[1].split(), key=len)
    (tmp_path / "terms").write_text(f"Zed = {word}\n")
    api.adapt(streaming.folder, tmp_path / "out", glossary=tmp_path / "terms", text=text)
    after = printed(tmp_path / "out", valid_set)
    assert after.split().count("Zed") == before.split().count(word)
    stream = api.load(tmp_path / "out").stream()
    stream.accept(torch.from_numpy(speak(word)))
    assert stream.finish() == "Zed"
    command("export", tmp_path / "out", tmp_path / "sherpa", "--format=sherpa").refused("a language model", "--lm none")
    command("export", tmp_path / "out", tmp_path / "onnx", "--format=onnx").succeeded()
    compared = api.compare([tmp_path / "out", tmp_path / "onnx"], on=valid_set)["results"]
    assert compared[0]["cer"] == compared[1]["cer"]


def test_mistakes_are_refused_and_leave_nothing(tmp_path, trained, hub, valid_set, text):
    (tmp_path / "greek.txt").write_text("καλή μέρα\n")
    (tmp_path / "book.pdf").write_text("%PDF")
    write_rows(tmp_path / "same.jsonl", [{"text": row["text"]} for row in read_rows(valid_set)])
    before = contents(tmp_path)
    adapt = ("adapt", trained.folder, tmp_path / "out")
    command(*adapt).refused("nothing to adapt to")
    command(*adapt, "--text", tmp_path / "greek.txt").refused("cannot spell most")
    command(*adapt, "--text", tmp_path / "book.pdf").refused("book.pdf", ".txt")
    command(*adapt, "--text", tmp_path / "same.jsonl", "--valid", valid_set).refused("No text is left")
    assert contents(tmp_path) == before
    command(*adapt, "--text", text).succeeded()
    command("transcribe", hub / "wav2vec2", valid_set, "--lm", tmp_path / "out/lm.ngrams").refused("another model's")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "Term\nLos Angeles\nFBI\n"),
        ("a.tsv", "Phrase\tIPA\tDisplayAs\nLos-Angeles\t\tLos Angeles\nFBI\t\t\n"),
        ("a.md", "- Los Angeles\n* FBI\n"),
    ],
)
def test_a_glossary_is_read_as_people_save_it(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_glossary(str(tmp_path / name)).terms == ["Los Angeles", "FBI"]


def test_a_sound_may_have_an_abbreviation_and_a_possessive():
    speller = Speller({"dr. win": "Dr Nguyen", "new yen": "Nguyen"})
    assert speller.text("Dr. Win has new yen's hat. It is new. Yen!") == "Dr Nguyen has Nguyen's hat. It is new. Yen!"


def test_only_what_is_spoken_is_taken_from_subtitles(tmp_path):
    cue = "3f2a-77/1\n00:01.000 --> 00:02.000\n<v Ann>Soft\N{SOFT HYPHEN}ware&nbsp;ﬁles</v>\n"
    (tmp_path / "a.vtt").write_text(f"WEBVTT\nKind: captions\n\nNOTE a remark\n\n{cue}\n{cue}")
    assert spoken_words(" ".join(paragraphs(tmp_path / "a.vtt"))) == ["Software", "files"] * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\nGo on\n"Yes, now"\n'),
        ("a.csv", "Tickets;\n\nWho;Sentence\nAnn;Go on\nBo;Yes, now\n"),
        ("a.jsonl", '{"sentence": "Go on"}\n{"sentence": "Yes now"}\n'),
        ("a.parquet", {"who": ["Ann", "Bo", "Cy"], "text": ["Go on", None, "Yes now"]}),
    ],
)
def test_only_the_column_of_text_is_taken_from_a_table(tmp_path, name, content):
    if isinstance(content, dict):
        pyarrow.parquet.write_table(pyarrow.table(content), tmp_path / name)
    else:
        (tmp_path / name).write_text(content)
    assert spoken_words(" ".join(paragraphs(tmp_path / name))) == ["Go", "on", "Yes", "now"]


@pytest.mark.parametrize(
    "content", ["Ticket,Type,Body\n1,text,Go on\n", "title,words,body\nA,2,Go on\n", "Question\tAnswer\nHow\tBy card\n"]
)
def test_a_table_without_a_column_of_text_is_refused(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match="no column of text"):
        paragraphs(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("sentence", "is_held_out"),
    [
        ("We left.", False),
        ("We left the house", True),
        ("At dawn it rained all day.", True),
        ("He said that we left the house at dawn it rained, and more.", True),
        ("We left the garden at dawn.", False),
        ("他们住在", True),
    ],
)
def test_a_validation_sentence_is_found_however_the_text_is_divided(sentence, is_held_out):
    held_out = HeldOutText(["WE LEFT THE HOUSE AT DAWN IT RAINED ALL DAY", "他们住在北京"])
    assert held_out.overlaps(spoken_words(sentence)) == is_held_out


def test_an_adapted_whisper_says_what_it_holds_and_how_it_can_be_exported(tmp_path, hub, text):
    (tmp_path / "terms").write_text("ab\n")
    api.adapt(hub / "whisper_timed", tmp_path / "out", glossary=tmp_path / "terms", text=text)
    card = (tmp_path / "out/README.md").read_text()
    assert "holds a language model" in card
    assert "holds a list of terms" in card
    export = ("export", tmp_path / "out", tmp_path / "hf", "--format=hf")
    command(*export).refused("add --lm none --hotwords none.", "With --method greedy in the place")
    said = command(*export, "--lm=none", "--hotwords=none").succeeded()
    assert "length penalty of 1" in said.err
    assert json.loads((tmp_path / "hf/decoding.json").read_text())["length_penalty"] == 1

    (tmp_path / "terms").write_text("".join(f"{'ab' * count} c\n" for count in range(1, 40)))
    api.adapt(hub / "whisper_timed", tmp_path / "many", glossary=tmp_path / "terms")
    refusal = command("export", tmp_path / "many", tmp_path / "other", "--format=hf", "--method=greedy")
    refusal.refused("add --hotwords none.")
    assert "in the place" not in refusal.err


def test_a_stray_file_stops_no_folder_and_a_second_glossary_adds_to_the_first(tmp_path, trained, text):
    (tmp_path / "package.json").write_text('{"name": "site"}')
    (tmp_path / "~$lock.docx").write_bytes(b"\0")
    (tmp_path / "one.csv").write_text("term,sounds\nZed,ab\n")
    (tmp_path / "two.csv").write_text("term,sounds\nWhy,cd\n")
    out = tmp_path.with_name(f"{tmp_path.name}-out")
    said = command("adapt", trained.folder, out, "--text", tmp_path, "--glossary", tmp_path / "one.csv").succeeded()
    assert "package.json is not read" in said.err
    result = api.adapt(out, tmp_path / "again", glossary=tmp_path / "two.csv")
    assert result["decoding"]["spellings"] == {"ab": "Zed", "cd": "Why"}


@pytest.mark.parametrize(
    ("name", "layout"), [("a.txt", "{}\n"), ("a.csv", "id,text\n1,{}\n"), ("a.jsonl", '{{"text": "{}"}}\n')]
)
def test_markup_is_no_part_of_a_text_in_any_kind_of_file(tmp_path, name, layout):
    colour = "\\u001b[32m" if name == "a.jsonl" else "\x1b[32m"
    (tmp_path / name).write_text(layout.format(f"{colour}<b>Salt</b> &amp; pepper https://x.test/a"))
    assert " ".join(paragraphs(tmp_path / name)).split() == ["Salt", "&", "pepper"]
