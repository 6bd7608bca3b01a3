"""The language model over a recogniser's tokens, against KenLM; and the text that it is made of."""

import gzip
import json
import math
import random
import zipfile

import numpy as np
import pytest
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from asr_train.core.errors import UserError
from asr_train.data.formats.documents import paragraphs, text_files_in
from asr_train.data.formats.glossary import read_glossary
from asr_train.search.hypothesis import Word
from asr_train.search.spellings import Speller
from asr_train.search.token_lm import TokenModel, TokenScorer
from asr_train.text import token_text
from asr_train.text.arpa import lines_of
from asr_train.text.ngrams import estimate
from asr_train.text.token_text import TokenText, sentences_of, spoken_words
from asr_train.text.tokenizers import CharacterTokenizer
from asr_train.tools.domain_text import language_model

SYMBOLS = 9  # of which 0 never comes, and the last two start and end a sentence


def random_sentences(seed, count):
    draw = random.Random(seed)
    return [draw.choices(range(1, 7), [8, 4, 2, 1, 1, 1], k=draw.randint(1, 9)) for _ in range(count)]


@pytest.mark.parametrize(("order", "most"), [(2, None), (4, None), (5, 150), (3, 20)])
def test_scores_are_those_of_kenlm_and_add_up_to_one(tmp_path, order, most):
    text = np.array([symbol for each in random_sentences(order, 80) for symbol in (7, *each, 8)])
    model = estimate(text, SYMBOLS, order, most)
    assert sum(len(level.keys) for level in model.levels[1:]) <= (most or math.inf)
    words = ["<unk>", *"abcdef", "<s>", "</s>"]
    (tmp_path / "lm").write_text("".join(lines_of(model, words)))
    kenlm = KenLM(str(tmp_path / "lm"), Dictionary(words))
    for sentence in random_sentences(99, 30):
        state = kenlm.start(False)
        for place, symbol in enumerate([*sentence, 0, 8]):
            scores = model.scores_after([7, *sentence, 0][: place + 1])
            state, expected = kenlm.score(state, symbol)
            assert scores[symbol] == pytest.approx(expected * math.log(10), abs=1e-4)
            assert np.exp(scores).sum() == pytest.approx(1, abs=1e-5)


def total(scorer, tokens):
    scored = scorer.start()
    for token in tokens:
        (scored,) = scorer.extend(scored, token)
    return scorer.finish(scored)


def test_case_and_commas_do_not_count_and_a_stop_begins_a_new_sentence(tmp_path):
    tokenizer = CharacterTokenizer(" abAB,.")
    (tmp_path / "text.txt").write_text("AB BA BA\nAB AB\n")
    (tmp_path / "lm").write_bytes(language_model([tmp_path / "text.txt"], tokenizer, []).as_bytes())
    scorer = TokenScorer(TokenModel.read(tmp_path / "lm"), 0.5, 1.0)

    def of(text):
        return total(scorer, tokenizer.encode(text))

    assert of("Ab, ba") == of("ab ba") > of("ba ab")
    assert of("ab.ab") == pytest.approx(2 * of("ab"))


def test_the_sentences_of_a_validation_set_are_taken_out(tmp_path):
    tokenizer = CharacterTokenizer(" abc")
    (tmp_path / "with.txt").write_text("Ab ba. Cc, cab! Bb.\n")
    (tmp_path / "without.txt").write_text("Ab ba. Bb.\n")
    found = language_model([tmp_path / "with.txt"], tokenizer, ["CC CAB"])
    assert found.as_bytes() == language_model([tmp_path / "without.txt"], tokenizer, []).as_bytes()


def test_of_a_text_that_is_too_long_evenly_spaced_sentences_count(monkeypatch):
    monkeypatch.setattr(token_text, "_MOST_COUNTED", 4 * 120)
    tokenizer = CharacterTokenizer(" 0123456789")
    text = TokenText(tokenizer)
    for number in range(100):
        text.add([f"{number:02d}"])
    kept = [int(tokenizer.decode(each[1:3])) for each in text.as_array().reshape(-1, 4).tolist()]
    assert kept == list(range(0, 100, 4))


def word_file(path):
    runs = "<w:p><w:r><w:t>Close the ga</w:t></w:r><w:r><w:t>te.</w:t></w:r></w:p><w:p><w:t>Don’t go home</w:t></w:p>"
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{namespace}">{runs}</w:document>')


ROWS = "".join(json.dumps({"text": text}) + "\n" for text in ("Close the gate.", "Don't go home"))
DOCUMENTS = {
    "lines.txt": "Close the gate\r\n\r\nDon't go home\r\n".encode("utf-16"),
    "wrapped.TXT": b"Close the\ngate. Don't go\nhome.",
    "notes.md": b"# Close the [gate](https://example.org/a)\n\n- **Don't** go home\n",
    "page.html": b"<style>p {}</style><script>go()</script><h1>Close the\n<b>gate</b></h1>Don&#39;t go home",
    "talk.srt": b"1\n0:00:01,0 --> 0:00:02,0\n<i>Close the gate</i>\n\n2\n0:00:03,0 --> 0:00:04,0\nDon't go home",
    "rows.jsonl": ROWS.encode(),
    "rows.csv": b"id;text\n1;Close the gate.\n2;Don't go home\n",
    "packed.txt.gz": gzip.compress(b"Close the gate. Don't go home."),
    "letter.docx": None,
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_a_text_gives_the_same_sentences_however_it_was_saved(tmp_path, name):
    if DOCUMENTS[name]:
        (tmp_path / name).write_bytes(DOCUMENTS[name])
    else:
        word_file(tmp_path / name)
    (file,) = text_files_in([str(tmp_path)])
    found = [spoken_words(sentence) for each in paragraphs(file) for sentence in sentences_of(each)]
    assert list(filter(None, found)) == [["Close", "the", "gate"], ["Don't", "go", "home"]]


def test_a_text_on_one_very_long_line_loses_no_word(tmp_path):
    (tmp_path / "text.txt").write_text("close the gate " * 100_000)
    assert " ".join(paragraphs(tmp_path / "text.txt")).split() == ["close", "the", "gate"] * 100_000


@pytest.mark.parametrize(
    "text",
    [
        "kubectl = cube control | Cube Cuddle\n\nAnne\n",
        "Our terms\nTerm;Sounds like;Note\nkubectl;cube control, cube cuddle;a tool\nAnne;;\n",
        'term,sounds_like\nkubectl,"cube control,cube cuddle"\nAnne,\n',
    ],
)
def test_a_glossary_is_read_as_lines_or_as_a_table(tmp_path, text):
    (tmp_path / "terms").write_text(text)
    glossary = read_glossary(str(tmp_path / "terms"))
    assert glossary == (["kubectl", "Anne"], {"cube control": "kubectl", "cube cuddle": "kubectl"})


@pytest.mark.parametrize(
    ("text", "cause"), [("A = ay\nEh = Ay\n", "how A sounds too"), ("a,b,c\n", "a list"), ("= ay\n", "1 to 100")]
)
def test_an_ambiguous_glossary_is_refused(tmp_path, text, cause):
    (tmp_path / "terms").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_glossary(str(tmp_path / "terms"))


def test_only_whole_phrases_are_respelt_and_their_marks_and_times_stay():
    speller = Speller({"cube control": "kubectl", "cube": "Kube", "西安": "Xi'an"})
    assert (
        speller.text('Run "Cube-control", cubes, a cube, control. 去西安。')
        == 'Run "kubectl", cubes, a Kube, control. 去Xi\'an。'
    )
    words = [Word("Cube", 1, 2, 0.9), Word("control.", 2, 3, 0.5), Word("Go", 3, 4, 1.0)]
    assert speller.words(words) == [Word("kubectl.", 1, 3, 0.5), words[2]]
