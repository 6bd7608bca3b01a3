"""A word lasts as long as it is spoken, wherever a head writes the marks around it."""

import numpy as np
import pytest
import torch

from asr_train.search.hypothesis import Emission
from asr_train.search.word_times import Clock, attended_words, emitted_words, timed_words
from asr_train.text.tokenizers import CharacterTokenizer

FRAMES = 200


def times_by(head, written):
    """The words of a head that writes each character in its frame of 20 ms."""
    characters = [character for character, _ in written]
    tokenizer = CharacterTokenizer(sorted(set(characters)))
    tokens = [tokenizer.pieces().index(character) for character in characters]
    frames = [frame for _, frame in written]
    if head == "transducer":
        return emitted_words(list(map(Emission, tokens, frames, [0.0] * len(tokens))), tokenizer, Clock(0.02))
    if head == "ctc":
        scores = torch.full((FRAMES, len(tokenizer) + 1), -20.0)
        scores[:, -1] = -1
        scores[frames, tokens] = 0
        return timed_words(scores, tokens, len(tokenizer), tokenizer, Clock(0.02))
    attention = np.zeros((1, len(tokens) + 2, FRAMES))
    rows = np.searchsorted(frames, np.arange(FRAMES), "right")
    rows[-1] += 1
    attention[0, rows, np.arange(FRAMES)] = 1
    quiet = np.ones(FRAMES, bool)
    quiet[[frame for character, frame in written if character.isalpha()]] = False
    return attended_words(attention, tokens, [0.0] * len(tokens), quiet, tokenizer)


HEADS = ("transducer", "ctc", "decoder")


@pytest.mark.parametrize("head", HEADS)
def test_marks_in_a_word_take_no_time(head):
    words = times_by(head, [("¿", 5), ("a", 50), ("b", 51), ("?", 120), (" ", 121), ("“", 122), ("c", 150), ("”", 190)])
    assert [word[:3] for word in words] == [("¿ab?", 1.0, 1.04), ("“c”", 3.0, 3.02)]


@pytest.mark.parametrize("head", HEADS)
def test_a_mark_by_itself_stays_with_its_word(head):
    words = times_by(head, [("我", 50), ("。", 100), ("「", 101), ("好", 150), ("」", 190)])
    assert [word[:3] for word in words] == [
        ("我", 1.0, 1.02),
        ("。", 1.02, 1.02),
        ("「", 3.0, 3.0),
        ("好", 3.0, 3.02),
        ("」", 3.02, 3.02),
    ]


@pytest.mark.parametrize("head", HEADS)
def test_a_phrase_of_thai_keeps_the_times_of_its_parts(head):
    (phrase,) = times_by(head, [("ม", 50), ("า", 51), ("ร", 150), ("อ", 151)])
    assert phrase[:3] == ("มารอ", 1.0, 3.04)
    assert [part.start for part in phrase.parts] == pytest.approx([0, 0.02, 2, 2.02])
    assert list(phrase.as_json()) == ["word", "start", "end", "confidence"]
