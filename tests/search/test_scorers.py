"""Any list of scorers in each search, against scoring every transcript."""

import math
from collections import defaultdict
from itertools import product

import pytest
import torch

from asr_train.models.outputs import Encoded
from asr_train.search.beam import CtcBeam
from asr_train.search.generation import Generation, beam_search
from asr_train.search.hotwords import Hotwords
from asr_train.search.hypothesis import SearchOptions
from asr_train.search.sampling import collapse
from asr_train.search.scorer import Scored, Scorer
from tests.models.test_transducer_loss import WIDTH, all_logits, new_head
from tests.search.test_hotwords import LETTERS, earned

LAST = 3  # the blank, or the end token
FRAMES = 4
PHRASES = ["ab", "b a"]


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class TokenBigrams(Scorer):
    """A language model over the model's own tokens."""

    tokens_to_try = 4

    def __init__(self, table):
        self.table = table.tolist()

    def start(self):
        return Scored(LAST, 0.0, 0.0)

    def extend(self, scored, token):
        total = scored.earned + self.table[scored.state][token]
        return [Scored(token, total, total)]

    def finish(self, scored):
        return scored.earned + self.table[scored.state][LAST]


def ctc(scorers):
    scores = drawn(FRAMES, 4).log_softmax(1)
    probabilities = defaultdict(float)
    for path in product(range(4), repeat=FRAMES):
        probabilities[tuple(collapse(path, LAST))] += scores[range(FRAMES), path].sum().exp().item()
    beam = CtcBeam(LAST, SearchOptions(1000, scorers=scorers))
    for part in scores.split(3):
        beam.read(part)
    return beam.hypotheses(), probabilities


def transducer(scorers):
    head = new_head(classes=4)
    states = drawn(2, FRAMES, WIDTH)
    probabilities = defaultdict(float)
    for path in product(range(4), repeat=FRAMES):
        tokens = [each for each in path if each != LAST]
        scores = all_logits(head, states[0], tokens).log_softmax(2)
        positions = [sum(each != LAST for each in path[:frame]) for frame in range(FRAMES)]
        probabilities[tuple(tokens)] += scores[range(FRAMES), positions, path].sum().exp().item()
    found = head.search(Encoded(states, torch.tensor([FRAMES, 2])), None, SearchOptions(1000, scorers=scorers))
    return found[0], probabilities


def bigram_decoder(table):
    return Generation(table[[LAST]], lambda tokens, _parents: table[tokens], LAST, [FRAMES])


def decoder(scorers):
    table = drawn(4, 4).log_softmax(1)
    probabilities = {}
    for length in range(FRAMES + 1):
        for tokens in product(range(LAST), repeat=length):
            targets = [*tokens, LAST][:FRAMES]
            probabilities[tokens] = table[[LAST, *targets[:-1]], targets].sum().exp().item()
    return beam_search(bigram_decoder(table), 1000, scorers=scorers)[0], probabilities


@pytest.mark.parametrize("search", [ctc, transducer, decoder])
@pytest.mark.parametrize(("has_hotwords", "has_bigrams"), list(product([False, True], repeat=2)))
@torch.no_grad()
def test_a_wide_beam_gives_each_transcript_the_sum_of_its_paths_and_its_scorers(search, has_hotwords, has_bigrams):
    bigrams = drawn(4, 4, seed=1).log_softmax(1)
    scorers = []
    if has_hotwords:
        scorers.append(Hotwords(PHRASES, 0.7, LETTERS))
    if has_bigrams:
        scorers.append(TokenBigrams(bigrams))
    hypotheses, probabilities = search(scorers)
    expected = {}
    for tokens, probability in probabilities.items():
        expected[tokens] = math.log(probability)
        if has_hotwords:
            expected[tokens] += earned(PHRASES, "".join(LETTERS.pieces()[token] for token in tokens))
        if has_bigrams:
            expected[tokens] += bigrams[[LAST, *tokens], [*tokens, LAST]].sum().item()
    found = {tuple(each.tokens): each.score for each in hypotheses}
    assert found == pytest.approx(expected, abs=1e-4)
    assert list(found.values()) == sorted(found.values(), reverse=True)


def test_a_scorer_lifts_the_least_likely_token_in_greedy_search():
    scores = torch.tensor([0.5, 0.3, 0.05, 0.15]).log().expand(4, 4)
    scorers = [TokenBigrams(torch.tensor([0.0, 0.0, 5.0, 0.0]).expand(4, 4))]
    (found,) = beam_search(bigram_decoder(scores), 1, scorers=scorers)[0]
    assert found.tokens == [2] * FRAMES
    assert found.log_probability == pytest.approx(FRAMES * math.log(0.05))
    beam = CtcBeam(LAST, SearchOptions(scorers=scorers))
    beam.read(scores[:1])
    assert beam.hypotheses()[0].tokens == [2]


def test_a_decoder_ends_where_its_scorer_forbids_every_token():
    scorer = TokenBigrams(torch.zeros(4, 4))
    scorer.tokens_to_try = 0
    scorer.extend = lambda scored, token: []
    scores = torch.tensor([0.5, 0.3, 0.05, 0.15]).log().expand(4, 4)
    (found,) = beam_search(bigram_decoder(scores), 2, scorers=[scorer])[0]
    assert (found.tokens, found.score) == ([], -math.inf)
