"""The token-and-duration transducer's loss and search, against enumeration and transformers."""

import math
import random
from itertools import repeat
from types import SimpleNamespace

import pytest
import torch
from transformers.loss.loss_tdt import tdt_loss

from asr_train.core.errors import UserError
from asr_train.inference.config import DecodingConfig
from asr_train.inference.transcriber import Transcriber
from asr_train.models.heads.transducer.durations import losses
from asr_train.models.outputs import Encoded
from asr_train.search.beam import TransducerBeam
from asr_train.search.hypothesis import SearchOptions
from tests.models.test_architectures import ours
from tests.support.batches import new_batch

CLASSES, BLANK = 5, 4
DURATIONS = [(0, 1, 2, 3, 4), (1, 2), (0, 1), (0, 1, 3), ()]


def our_losses(logits, targets, frames, tokens, durations):
    given = SimpleNamespace(classes=CLASSES, within=lambda *where: logits[where], at=lambda *where: logits[where])
    sizes = torch.tensor([frames, tokens]).T
    return losses(given, torch.nn.functional.pad(targets, (0, 1)), sizes, BLANK, durations)


def every_path(logits, targets, frames, durations, time=0, place=0):
    """The log-probability of each path from this node, for one clip."""
    classes, lasting = (each.log_softmax(0) for each in logits[time, place].double().split([CLASSES, len(durations)]))
    timed = list(zip(durations, lasting, strict=True))
    for duration, score in timed or [(1, 0)]:
        if duration and time + duration == frames and place == len(targets):
            yield classes[BLANK] + score
        elif duration and time + duration < frames:
            rests = every_path(logits, targets, frames, durations, time + duration, place)
            yield from (classes[BLANK] + score + rest for rest in rests)
    for duration, score in (timed or [(0, 0)]) if place < len(targets) else ():
        if time + duration < frames:
            rests = every_path(logits, targets, frames, durations, time + duration, place + 1)
            yield from (classes[targets[place]] + score + rest for rest in rests)


def drawn(seed, durations, frames, tokens):
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(len(frames), max(frames), max(tokens) + 1, CLASSES + len(durations), generator=generator)
    return logits.requires_grad_(), torch.randint(BLANK, (len(frames), max(tokens)), generator=generator)


@pytest.mark.parametrize("durations", DURATIONS)
@pytest.mark.parametrize("seed", range(3))
def test_it_is_the_sum_over_all_paths_and_a_clip_without_one_spoils_no_gradient(durations, seed):
    draw = random.Random(seed)
    frames, tokens = [2, 1, *(draw.randint(3, 5) for _ in range(2))], [3, 0, *(draw.randint(0, 2) for _ in range(2))]
    logits, targets = drawn(seed, durations, frames, tokens)
    paths = [list(every_path(logits[n], targets[n, : tokens[n]], frames[n], durations)) for n in range(4)]
    expected = torch.stack([-torch.stack(each).logsumexp(0) if each else torch.tensor(math.inf) for each in paths])
    found = our_losses(logits, targets, frames, tokens, durations)
    assert found[0].isinf() == (durations == (1, 2))
    torch.testing.assert_close(found, expected.float())
    gradients = [torch.autograd.grad(each.sum(), logits)[0] for each in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_it_equals_transformers(monkeypatch):
    monkeypatch.setattr("asr_train.models.heads.transducer.durations._LOGITS_ON_A_CPU", 300)  # in many pieces
    frames, tokens, durations = [31, 17, 40], [9, 12, 1], DURATIONS[0]
    logits, targets = drawn(0, durations, frames, tokens)
    sizes = torch.tensor(frames), torch.tensor(tokens)
    theirs = tdt_loss(*logits.split([CLASSES, 5], 3), targets, *sizes, BLANK, durations, reduction="none")
    found = our_losses(logits, targets, frames, tokens, durations)
    torch.testing.assert_close(found, theirs)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), logits)[0] for each in (found, theirs)), atol=1e-4, rtol=0
    )


def test_a_beam_adds_up_the_alignments_of_a_text_and_ends_on_nan():
    def searched(size, classes, length=2):
        beam = TransducerBeam(BLANK, SearchOptions(size), context=1, most_tokens_a_frame=3, length=length)
        while beam.frame < length:
            choices = [[(0.0, BLANK)] if path.emissions() else classes for path in beam.due()]
            beam.step(iter(choices), repeat([(0.0, 1)]))
        return [(each.tokens, math.exp(each.score)) for each in beam.hypotheses()]

    likely_blank = [(math.log(0.6), BLANK), (math.log(0.4), 0)]
    assert searched(1, likely_blank) == [([], pytest.approx(0.36))]
    assert searched(4, likely_blank) == [([0], pytest.approx(0.64)), ([], pytest.approx(0.36))]
    assert searched(2, [(math.nan, 0)]) == [([], 0.0)]


@pytest.mark.parametrize("name", ["parakeet_tdt", "parakeet_rnnt"])
@torch.no_grad()
def test_a_search_does_not_depend_on_the_batch_and_hotwords_act(recogniser, name):
    def texts(batch, **settings):
        search = Transcriber(model, DecodingConfig("transducer_beam", **settings)).search
        return [model.tokenizer.decode(row[0].tokens) for row in search(model.encode_batch(batch), batch)]

    model = ours(recogniser, name)
    batch = new_batch(model)
    assert texts(batch) == [texts(batch.select([row]))[0] for row in range(3)]
    assert "dc" not in texts(batch)[0].split() and "dc" in texts(batch, hotwords=["dc"], hotword_weight=30)[0].split()
    with pytest.raises(UserError, match="pretrained transducer cannot search with an ARPA file"):
        texts(batch, lm="lm.arpa")


@pytest.mark.parametrize(("name", "size"), [("parakeet_tdt", None), ("parakeet_rnnt", None), ("parakeet_rnnt", 4)])
@torch.no_grad()
def test_a_beam_carries_the_lstm_and_its_jumps_from_one_chunk_to_the_next(recogniser, name, size):
    model = ours(recogniser, name)
    batch = new_batch(model).select([1])
    encoded = model.encode_batch(batch)
    (whole,) = model.head.search(encoded, batch, SearchOptions(size))
    beam = model.head.new_beam(SearchOptions(size))
    for chunk in encoded.states[:, : encoded.lengths[0]].split(2, 1):
        model.head.advance([beam], Encoded(chunk, torch.tensor([chunk.shape[1]])))
    assert whole[0].tokens
    assert beam.hypotheses() == whole
