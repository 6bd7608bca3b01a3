"""A starting model's tokenizer and rows, for another case or script."""

import json

import pytest
import torch

from asr_train.models.vocabulary import VocabularyChange
from asr_train.text import growth
from asr_train.text.growth import Speech
from asr_train.text.tokenizers import CharacterTokenizer
from tests.support.scripts import transcripts
from tests.text.test_round_trip import CTC, TDT, TEXTS, WHISPER, assert_round_trip, real


def spoken(texts, characters_a_second):
    return [Speech(text, len(text) / characters_a_second) for text in texts]


def rate(tokenizer, sample):
    return sum(len(tokenizer.encode(each.text)) for each in sample) / sum(each.seconds for each in sample)


@pytest.fixture(scope="module")
def amharic(real_data):
    lines = (real_data / "amharic/train.jsonl").read_text().splitlines()
    return spoken([json.loads(line)["text"] for line in lines], 9)


def test_whisper_gains_a_script_in_the_places_of_rare_words(tmp_path, amharic):
    old = real(WHISPER)
    new = growth.with_scripts(old, [amharic, spoken(["A Pakistani hashtag."], 14)])
    assert rate(new, amharic) <= 7.5 < 15 < rate(old, amharic)
    assert len(new) == len(old)
    assert new.inner.get_added_vocab() == old.inner.get_added_vocab()
    given_up = set(old.pieces()) - set(new.pieces())
    assert all(piece.isascii() and piece.strip().isalpha() for piece in given_up)
    assert " Pakistani" not in given_up
    assert all(new.spells(piece.strip()) for piece in given_up)
    others = [text for script in ("Latin", "Chinese", "Devanagari", "Thai") for text in transcripts(script, 0)]
    assert list(map(new.plain, others)) == list(map(old.plain, others))
    assert_round_trip(new, new.inner, tmp_path, TEXTS + [each.text for each in amharic], skip_special_tokens=True)
    assert growth.with_scripts(new, [amharic]) is new


@pytest.mark.usefixtures("real_data")
@pytest.mark.parametrize(
    ("text", "characters_a_second"),
    [("यह दरवाज़ा नौ बजे खुलता है", 18), ("颱風襲擊鹽埕區。", 7), ("Über die Straße", 90), ("ประตูเปิดเวลาเก้าโมง", 14)],
)
def test_whisper_keeps_the_tokens_of_scripts_that_it_writes(text, characters_a_second):
    assert growth.with_scripts(real(WHISPER), [spoken([text] * 9, characters_a_second)]) is real(WHISPER)


@pytest.mark.parametrize("name", [TDT, CTC])
def test_parakeet_gains_longer_tokens_only_for_fast_text(tmp_path, amharic, name):
    texts = [each.text for each in amharic]
    missing = real(name).unknown(" ".join(texts))
    by_character = real(name).extended(sorted(missing))
    assert growth.with_merges(by_character, missing, spoken(texts, 6)) is by_character
    fast = spoken(texts, 13)
    new = growth.with_merges(by_character, missing, fast)
    assert 7.4 < rate(new, fast) <= 7.5
    assert new.pieces() == growth.with_merges(by_character, missing, fast).pieces()
    assert new.pieces()[: len(by_character)] == by_character.pieces()
    assert_round_trip(new, new.inner, tmp_path, texts, group_tokens=False, skip_special_tokens=True)


@pytest.mark.usefixtures("real_data")
def test_parakeet_writes_capitals_with_the_tokens_that_it_has():
    text = "the gate doesn't open"
    assert growth.in_the_case_of(real(CTC), spoken([text.title()], 14)) is real(CTC)
    assert growth.in_the_case_of(real(CTC), spoken([text.upper()], 14)).encode(text.upper()) == real(CTC).encode(text)


def test_rows_follow_a_swap_of_case_and_new_ones_start_from_their_sound():
    old = CharacterTokenizer(" ABM")
    new = growth.in_the_case_of(old, spoken(["Abba ማ"], 14)).extended("Aማ")
    assert new.pieces() == list(" abmAማ")
    rows = VocabularyChange(old, new).apply(torch.eye(5))
    assert rows[[0, 1, 2, 3, 6]].equal(torch.eye(5))
    assert (rows[4:6] > 0.4).nonzero().tolist() == [[0, 1], [1, 1], [1, 3]]
    assert rows[4:6].max() < 1
