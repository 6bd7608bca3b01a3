"""N-gram models, as KenLM reads them."""

import random
import string

import pytest
import torch
import transformers
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from asr_train.inference.config import DecodingConfig
from asr_train.search.ngram import NgramScorer
from asr_train.text.arpa import arpa_lines
from asr_train.text.pretrained_tokenizer import PretrainedTokenizer
from asr_train.text.tokenizers import CharacterTokenizer, TokenizerConfig, train_tokenizer
from tests.search.test_search import with_ngram
from tests.support.harness import command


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


@pytest.mark.parametrize("ids", [("", "", ""), ("u1 ", "u2 ", "u3 "), ("x\t", "y\t", "z\t")])
def test_no_word_is_taken_for_an_id(tmp_path, ids):
    lines = ["turn left now", "stop the car", "open the door"]
    (tmp_path / "text").write_text("\n".join(key + line for key, line in zip(ids, lines, strict=True)))
    command("ngram", tmp_path / "text", tmp_path / "lm").succeeded()
    assert (tmp_path / "lm").read_text() == "".join(arpa_lines([line.split() for line in lines], 3))


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "The part that follows\n\\1-grams:\nis described here.\n" + text,
        lambda text: text.replace("\t", " "),
        lambda text: text.replace("\n", "  \r\n").replace("=", " = "),
        lambda text: text.replace("\n\n", "\n"),
    ],
)
def test_arpa_files_as_other_tools_write_them(tmp_path, respell):
    text = "".join(arpa_lines([["ab", "c"], ["c", "ab", "ab"], ["b"]], 3))
    scores, found = torch.randn(9, 5, generator=torch.Generator().manual_seed(0)).log_softmax(-1), []
    for name, content in (("tidy", text), ("other", respell(text))):
        (tmp_path / name).write_bytes(content.encode())
        config = DecodingConfig("ctc_beam", lm=str(tmp_path / name))
        found.append(with_ngram(scores, CharacterTokenizer(" abc"), config))
    assert found[0] == found[1]


def test_an4s_own_language_model_is_read(real_data):
    config = DecodingConfig("ctc_beam", lm=str(real_data / "an4/etc/an4.lm"))
    assert "RUBOUT" in NgramScorer(config, CharacterTokenizer(f" {string.ascii_uppercase}")).words


def spelt_with_ngram(folder, tokenizer, words, pieces):
    """What a search with a model of these words writes, if the frames say these pieces beyond doubt."""
    (folder / "lm").write_text("".join(arpa_lines([words], 2)))
    blank = len(tokenizer)
    frames = [each for piece in pieces for each in (tokenizer.pieces().index(piece), blank)]
    scores = (50.0 * torch.nn.functional.one_hot(torch.tensor(frames), blank + 1)).log_softmax(1)
    hypotheses = with_ngram(scores, tokenizer, DecodingConfig("ctc_beam", lm=str(folder / "lm")))
    return tokenizer.decode(hypotheses[0].tokens), hypotheses[0].score


def test_a_chinese_word_needs_no_space_before_it(tmp_path):
    tokenizer = train_tokenizer(TokenizerConfig("bpe", 5), ["你好吗"], 1)
    text, score = spelt_with_ngram(tmp_path, tokenizer, list("你好吗"), list(" 你好吗"))
    assert text == "你好吗"
    assert score > -20


def test_a_word_may_start_with_a_token_that_holds_its_space(tmp_path):
    vocabulary = {piece: token for token, piece in enumerate(["a", "b", "Ġ", "Ġb", "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("Ġ", "b")]).save_pretrained(tmp_path)
    tokenizer = PretrainedTokenizer(str(tmp_path), leading_space=False)
    text, score = spelt_with_ngram(tmp_path, tokenizer, ["a", "b"], ["a", " b"])
    assert text == "a b"
    assert score > -20
