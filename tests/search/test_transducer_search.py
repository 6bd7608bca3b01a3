"""The transducer's narrow beam against a plain one, and its search with a language model against every path."""

import math
from collections import defaultdict
from itertools import product

import pytest
import torch
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

from asr_train.core.batch import Batch
from asr_train.inference.config import DecodingConfig
from asr_train.models.outputs import Encoded
from asr_train.search.hypothesis import SearchOptions
from asr_train.search.ngram import ngram_scorer
from asr_train.search.word_times import Clock, emitted_words
from asr_train.text.arpa import arpa_lines
from asr_train.text.scripts import join, words_of
from asr_train.text.tokenizers import CharacterTokenizer
from tests.models.test_transducer_loss import all_logits, clips, new_head

BLANK, FRAMES = 3, 5


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def talkative_head():
    head = new_head(classes=4)
    head.output.bias.zero_()
    return head


@pytest.mark.parametrize("seed", range(10))
def test_a_narrow_beam_keeps_the_best_after_merging(seed):
    head, (encoded, _), size = talkative_head(), clips([(12, 0)], seed=seed), 3
    expected = {(): 1.0}
    for state in encoded.states[0]:
        grown = defaultdict(float)
        for tokens, so_far in expected.items():
            for token, each in enumerate(all_logits(head, state[None], list(tokens))[0, -1].softmax(0).tolist()):
                grown[tokens if token == BLANK else (*tokens, token)] += so_far * each
        expected = dict(sorted(grown.items(), key=lambda item: -item[1])[:size])
    beam = head.new_beam(SearchOptions(size))
    head.advance([beam], encoded)
    found = {tuple(each.tokens): math.exp(each.score) for each in beam.hypotheses()}
    assert found == pytest.approx(expected, rel=1e-4)


def searched(folder, tokenizer, sentences, encoded, beam=1000, **settings):
    (folder / "lm").write_text("".join(arpa_lines(sentences, 2)))
    config = DecodingConfig("transducer_beam", beam, lm=str(folder / "lm"), **settings)
    options = SearchOptions(beam, scorers=[ngram_scorer(config, tokenizer, "transducer")])
    return talkative_head().search(encoded, Batch.of([], []), options)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("letters", "sentences"),
    [("ab ", [["ab", "a"], ["b", "ab", "ab"], ["a"]]), ("你好吗", [["你", "好"], ["好", "吗"]])],
)
def test_a_wide_search_with_a_language_model_sums_every_path(tmp_path, letters, sentences, seed):
    head, tokenizer, (encoded, _) = talkative_head(), CharacterTokenizer(letters), clips([(FRAMES, 0)], seed=seed)
    found = searched(tmp_path, tokenizer, sentences, encoded, lm_weight=0.7, word_bonus=0.4)[0]
    words = ["<unk>", *sorted({word for each in sentences for word in each})]
    lm, heard = KenLM(str(tmp_path / "lm"), Dictionary(words)), defaultdict(float)
    for path in product(range(4), repeat=FRAMES):
        tokens = [each for each in path if each != BLANK]
        if set(said := words_of("".join(letters[each] for each in tokens))) <= set(words):
            positions = [sum(each != BLANK for each in path[:frame]) for frame in range(FRAMES)]
            scores = all_logits(head, encoded.states[0], tokens).log_softmax(2)
            heard[tuple(said)] += scores[range(FRAMES), positions, path].sum().exp().item()
    expected = {}
    for said, probability in heard.items():
        state, total = lm.start(False), 0
        for word in said:
            state, score = lm.score(state, words.index(word))
            total += score
        by_text = 0.7 * math.log(10) * (total + lm.finish(state)[1]) + 0.4 * len(said)
        expected[join(said)] = math.log(probability) + by_text
    best = sorted(expected, key=lambda text: -expected[text])[:5]
    assert [tokenizer.decode(each.tokens) for each in found[:5]] == best
    assert [each.score for each in found[:5]] == pytest.approx([expected[text] for text in best], abs=1e-2)


@pytest.mark.parametrize("beam", [1, 2, 8])
def test_it_writes_and_times_only_known_words_in_any_batch(tmp_path, capfd, beam):
    tokenizer, sentences = CharacterTokenizer("ab "), [["abba", "b"], ["bab", "aab"]]
    encoded, _ = clips([(frames, 0) for frames in range(1, 40, 3)])
    together, written = searched(tmp_path, tokenizer, sentences, encoded, beam, word_bonus=3.0), set()
    for row, (best, *_) in enumerate(together):
        words = tokenizer.decode(best.tokens).split()
        assert [each.word for each in emitted_words(best.emissions, tokenizer, Clock(0.04))] == words
        alone = Encoded(encoded.states[row : row + 1], encoded.lengths[row : row + 1])
        assert searched(tmp_path, tokenizer, sentences, alone, beam, word_bonus=3.0)[0][0].tokens == best.tokens
        written.update(words)
    assert set() < written <= {"abba", "b", "bab", "aab"}
    assert not capfd.readouterr().err  # KenLM draws a progress bar, and advises a format that is not read
