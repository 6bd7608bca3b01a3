"""Tokenizers and normalisation."""

import random

import pytest

from asr_train.core.errors import UserError
from asr_train.text.loading import load_tokenizer
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import TokenizerConfig, train_tokenizer


@pytest.mark.parametrize("config", [TokenizerConfig(), TokenizerConfig("bpe", 40), TokenizerConfig("unigram", 40)])
def test_tokenizers_lose_nothing(tmp_path, config):
    texts = ["the cat sat", "ﬁne ½ 你好", "THE hat", ""]
    train_tokenizer(config, texts, len(texts)).save(tmp_path)
    tokenizer = load_tokenizer(tmp_path)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts
    assert tokenizer.unknown("the zoo cat") == {"z", "o"}
    assert not tokenizer.unknown("that 好")


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("seed", range(4))
def test_a_learnt_tokenizer_spells_its_own_text(kind, seed):
    draw = random.Random(seed)
    words = ["turn", "<unk>", "<s>", "</s>", "[noise]", "⁇", "▅", "\u200d", "\x01", "�", "é", "好", "😀", "<0x41>"]
    texts = [" ".join(draw.choices(words, k=draw.randint(1, 4))) for _ in range(8)] + ["turn left"] * 300
    tokenizer = train_tokenizer(TokenizerConfig(kind, 60), texts, len(texts))
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts


def test_a_vocabulary_smaller_than_the_alphabet_is_refused():
    with pytest.raises(UserError, match="Raise it"):
        train_tokenizer(TokenizerConfig("bpe", 3), ["abcdef"], 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  Don’t,\tSTOP -- 'now'! ", "don't stop now"),
        ("你好，世界。", "你好世界"),
        ("किताब, कुतुब।", "किताब कुतुब"),
        ("Cafe\u0301", "café"),
    ],
)
def test_normalisation_spares_other_scripts(text, expected):
    assert Normaliser(case="lower", remove_punctuation=True)(text) == expected
