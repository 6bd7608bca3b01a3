"""Search and sampling, against exhaustive search."""

import itertools
import math
from collections import Counter, defaultdict
from itertools import groupby, product

import numpy as np
import pytest
import torch
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from asr_train.inference.config import DecodingConfig
from asr_train.search.beam import CtcBeam, GreedyCtcBeam
from asr_train.search.generation import Generation
from asr_train.search.hypothesis import SearchOptions
from asr_train.search.ngram import NgramScorer
from asr_train.search.sampling import Sampling
from asr_train.search.word_times import Clock, timed_words
from asr_train.text.arpa import arpa_lines
from asr_train.text.tokenizers import CharacterTokenizer, TokenizerConfig, train_tokenizer


def test_ctc_samples_follow_the_sequence_likelihood():
    scores = torch.randn(4, 3, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    tempered, expected = (scores / 1.5).softmax(-1), Counter()
    for path in product(range(3), repeat=4):
        expected[tuple(token for token, _ in groupby(path) if token != 2)] += tempered[range(4), path].prod().item()
    found = Counter(map(tuple, Sampling(1.5).from_ctc(scores, 2, np.arange(20_000))))
    assert [found[key] / 20_000 for key in expected] == pytest.approx(list(expected.values()), abs=0.01)


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    logits = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    generation = Generation(logits, None, end=1, limits=[1])
    found = Counter(token for (token,) in Sampling(top_p=0.7).from_decoder(generation, np.arange(9000)[None]))
    assert found == pytest.approx({1: 6000, 3: 3000}, abs=150)


def peaks(path, classes, sure=0.9):
    return (torch.eye(classes)[path] * (sure - (1 - sure) / (classes - 1)) + (1 - sure) / (classes - 1)).log()


def ctc_search(scores, blank, beam=None, scorers=()):
    search = (CtcBeam if beam else GreedyCtcBeam)(blank, SearchOptions(beam, scorers=scorers))
    search.read(scores)
    return search.hypotheses()


def with_ngram(scores, tokenizer, config):
    return ctc_search(scores, len(tokenizer), config.beam, [NgramScorer(config, tokenizer)])


def test_greedy_search_merges_repeats_and_removes_blanks():
    assert ctc_search(peaks([0, 0, 2, 0, 1, 1], 3), blank=2)[0].tokens == [0, 0, 1]


@pytest.mark.parametrize("seed", range(12))
def test_prefix_beam_search_equals_exhaustive_search(seed):
    frames, blank = 1 + seed % 6, seed % 3
    scores = (2 * torch.randn(frames, 3, generator=torch.Generator().manual_seed(seed))).log_softmax(-1)
    exact = defaultdict(float)
    for path in itertools.product(range(3), repeat=frames):
        tokens = tuple(token for token, _ in itertools.groupby(path) if token != blank)
        exact[tokens] += scores[range(frames), path].sum().exp().item()
    found = ctc_search(scores, blank, beam=200)
    assert {tuple(each.tokens): math.exp(each.score) for each in found} == pytest.approx(exact, rel=1e-4)
    assert [tuple(each.tokens) for each in found] == sorted(exact, key=exact.get, reverse=True)


@pytest.mark.parametrize("config", [TokenizerConfig(), TokenizerConfig("bpe", 8)])
def test_a_language_model_decides_between_words_that_sound_alike(tmp_path, config):
    tokenizer = train_tokenizer(config, ["ab cd", "ab ca"], 2)
    (tmp_path / "lm").write_text("".join(arpa_lines([["ab", "cd"]] * 20 + [["ca"]], 2)))
    blank = len(tokenizer)
    said, other = ([each for token in tokenizer.encode(text) for each in (token, blank)] for text in ("ab cd", "ab ca"))
    scores = torch.logaddexp(peaks(said, blank + 1) + math.log(0.4), peaks(other, blank + 1) + math.log(0.6))
    for weight, expected in ((0.0, "ab ca"), (1.0, "ab cd")):
        settings = DecodingConfig("ctc_beam", 20, lm=str(tmp_path / "lm"), lm_weight=weight)
        assert tokenizer.decode(with_ngram(scores, tokenizer, settings)[0].tokens) == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_wide_search_with_a_language_model_equals_exhaustive_search(tmp_path, seed):
    """Each word is one token here, and may last several frames."""
    words, tokenizer = ["<unk>", "a", "b"], train_tokenizer(TokenizerConfig("bpe", 6), ["a b a b b"], 1)
    (tmp_path / "lm").write_text("".join(arpa_lines([["a", "b"], ["b", "b", "a"], ["a"]], 2)))
    lm, blank = KenLM(str(tmp_path / "lm"), Dictionary(words)), len(tokenizer)
    scores = torch.randn(5, blank + 1, generator=torch.Generator().manual_seed(seed)).mul(2).log_softmax(-1)
    expected = {}
    for sentence in (each for size in range(6) for each in itertools.product((1, 2), repeat=size)):
        state, total, text = lm.start(False), 0, " ".join(words[word] for word in sentence)
        for word in sentence:
            state, score = lm.score(state, word)
            total += score
        tokens = torch.tensor([tokenizer.encode(text)], dtype=torch.long)
        heard = -torch.nn.functional.ctc_loss(scores[:, None], tokens, [5], [len(sentence)], blank, "sum").item()
        if heard > -math.inf:
            expected[text] = heard + 0.7 * math.log(10) * (total + lm.finish(state)[1]) + 0.4 * len(sentence)
    settings = DecodingConfig("ctc_beam", 500, lm=str(tmp_path / "lm"), lm_weight=0.7, word_bonus=0.4)
    found = {tokenizer.decode(each.tokens): each.score for each in with_ngram(scores, tokenizer, settings)}
    best = sorted(expected, key=lambda text: -expected[text])[:5]
    assert list(found)[:5] == best
    assert [found[text] for text in best] == pytest.approx([expected[text] for text in best], abs=1e-2)


def test_word_times_and_confidences():
    pieces, path = ["a", " ", " b", "好", "c"], [5, 0, 0, 4, 1, 5, 4, 2, 0, 3, 5, 3]
    words = timed_words(
        peaks(path, 6, 0.8),
        ctc_search(peaks(path, 6), 5)[0].tokens,
        5,
        CharacterTokenizer(pieces),
        Clock(1.2 / len(path)),
    )
    expected = [("ac", 0.1, 0.4), ("c", 0.6, 0.7), ("ba", 0.7, 0.9), ("好", 0.9, 1.0), ("好", 1.1, 1.2)]
    assert [word[:4] for word in words] == [(*word, 0.8) for word in expected]
