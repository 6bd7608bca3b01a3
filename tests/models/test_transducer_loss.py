"""The transducer's loss, against torchaudio's and against writing out every path."""

import random
from dataclasses import replace
from itertools import combinations, combinations_with_replacement

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchaudio.functional import rnnt_loss

from asr_train.core.batch import FILLER, Batch
from asr_train.models.config import TransducerConfig
from asr_train.models.heads.transducer.head import TransducerHead
from asr_train.models.heads.transducer.lattice import Lattice, arc_scores, simple_scores
from asr_train.models.outputs import Encoded

BATCH, WIDTH = Batch.of([], []), 6


def new_head(classes=7, **settings):
    torch.manual_seed(0)
    head = TransducerHead(TransducerConfig(8, **settings), WIDTH, classes, 1.0, 0.0, 100.0)
    for weight in head.parameters():
        weight.data *= 3  # so that the paths differ widely
    return head


def clips(sizes, classes=7, seed=0):
    """`sizes` has each row's frames and tokens."""
    generator = torch.Generator().manual_seed(seed)
    frames = torch.tensor([each for each, _ in sizes])
    states = torch.randn(len(sizes), int(frames.max()), WIDTH, generator=generator, requires_grad=True)
    return Encoded(states, frames), [torch.randint(classes - 1, (n,), generator=generator).tolist() for _, n in sizes]


def all_logits(head, states, tokens):
    """[frames, tokens + 1, classes] for one clip."""
    written = [head.blank] * 2 + tokens
    contexts = torch.tensor([written[place : place + 2] for place in range(len(tokens) + 1)])
    return head.output((head.from_encoder(states)[:, None] + head.from_predictor(head.predict(contexts))).tanh())


def by_enumeration(scores, tokens, one_token_a_frame, allowed=lambda frame, position: True):
    """Each path is given by the frames at which it writes its tokens. The blank is the last class."""
    totals, choose = [], combinations if one_token_a_frame else combinations_with_replacement
    for frames in choose(range(len(scores)), len(tokens)):
        arcs = [(frame, position, tokens[position]) for position, frame in enumerate(frames)]
        quiet = [frame for frame in range(len(scores)) if not (one_token_a_frame and frame in frames)]
        arcs += [(frame, sum(each <= frame for each in frames), -1) for frame in quiet]
        if all(allowed(*arc[:2]) for arc in arcs):
            totals.append(sum(scores[arc] for arc in arcs))
    return -torch.stack(totals).logsumexp(0)


def assert_same_with_gradients(ours, theirs, leaves):
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
    scales = torch.arange(1.0, len(ours) + 1)
    gradients = [torch.autograd.grad(each @ scales, leaves, retain_graph=True) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=5e-4)


def leaves_of(head, encoded):
    return [encoded.states, *(weight for name, weight in head.named_parameters() if "simple" not in name)]


@pytest.mark.parametrize("prune_range", [None, 13, 50])
def test_with_nothing_pruned_it_is_torchaudios(prune_range):
    head = new_head(prune_range=prune_range, one_token_a_frame=False)
    encoded, transcripts = clips([(30, 12), (17, 0), (9, 9), (1, 1), (24, 3)])
    theirs = []
    for states, frames, tokens in zip(encoded.states, encoded.lengths, transcripts, strict=True):
        sizes = frames[None].int(), torch.tensor([len(tokens)]).int()
        logits = all_logits(head, states[:frames], tokens)[None]
        theirs.append(rnnt_loss(logits, torch.tensor([tokens]).int(), *sizes, reduction="sum"))
    ours = head.sums(encoded, BATCH, transcripts)["transducer"]
    assert_same_with_gradients(ours, torch.stack(theirs), leaves_of(head, encoded))


@pytest.mark.parametrize("one_token_a_frame", [False, True])
@pytest.mark.parametrize("prune_range", [None, 2, 3])
def test_it_sums_the_paths_within_its_band(monkeypatch, prune_range, one_token_a_frame):
    head, bands = new_head(prune_range=prune_range, one_token_a_frame=one_token_a_frame), []
    encoded, transcripts = clips([(7, 4), (4, 4), (5, 0), (1, 1), (6, 2)])
    monkeypatch.setattr(
        "asr_train.models.heads.transducer.head.arc_scores", lambda *given: bands.append(given[2]) or arc_scores(*given)
    )
    ours, theirs = head.sums(encoded, BATCH, transcripts)["transducer"], []
    for states, frames, tokens, band in zip(encoded.states, encoded.lengths, transcripts, bands[0], strict=True):
        scores = all_logits(head, states[:frames], tokens).log_softmax(2)
        theirs.append(by_enumeration(scores, tokens, one_token_a_frame, lambda t, u, band=band: u in band[t]))
    assert_same_with_gradients(ours, torch.stack(theirs), leaves_of(head, encoded))


def test_the_simple_loss_is_that_of_added_logits_smoothed_by_the_predictors():
    heard, expected = (torch.randn(1, size, 5, requires_grad=True) for size in (6, 4))
    lattice, tokens = Lattice(torch.tensor([6]), torch.tensor([3]), one_token_a_frame=False), [2, 0, 2]
    ours, visits = lattice.losses(*simple_scores(heard, expected, torch.tensor([[*tokens, 4]]), 4))
    scores = 0.75 * (heard[0, :, None] + expected[0]).log_softmax(2) + 0.25 * expected[0].log_softmax(1)
    assert_same_with_gradients(ours, by_enumeration(scores, tokens, False)[None], [heard, expected])
    assert visits.sum().item() == pytest.approx(6 + 3)


@pytest.mark.parametrize("one_token_a_frame", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_pruned_it_is_finite_never_lower_and_the_same_in_any_batch(seed, one_token_a_frame):
    draw = random.Random(seed)
    sizes = [(frames, draw.choice([frames, draw.randint(0, frames)])) for frames in draw.choices(range(1, 40), k=6)]
    sizes.append((40, 20))
    pruned = new_head(prune_range=draw.randint(2, 6), one_token_a_frame=one_token_a_frame)
    full = new_head(prune_range=None, one_token_a_frame=one_token_a_frame)
    full.load_state_dict(pruned.state_dict(), strict=False)
    encoded, transcripts = clips(sizes, seed=seed)
    ours, whole = (head.sums(encoded, BATCH, transcripts)["transducer"] for head in (pruned, full))
    assert (whole - 1e-4 <= ours).all() and (ours < 1e4).all() and (ours > whole + 0.1).any()
    for row, (frames, _) in enumerate(sizes):
        alone = Encoded(encoded.states[row : row + 1, :frames], encoded.lengths[row : row + 1])
        torch.testing.assert_close(pruned.sums(alone, BATCH, transcripts[row : row + 1])["transducer"][0], ours[row])


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = self.largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.count, self.largest = self.count + 1, max(self.largest, result.numel())
        return result


def test_the_work_grows_with_the_frames_alone_and_no_tensor_covers_the_lattice_and_the_classes():
    head, seen = new_head(classes=100), {}
    for frames, tokens in ((50, 40), (200, 40), (200, 80)):
        encoded, transcripts = clips([(frames, tokens)] * 2, classes=100)
        with Operations() as seen[frames, tokens]:
            sum(head.sums(encoded, BATCH, transcripts).values()).sum().backward()
        head.zero_grad()
    assert seen[200, 80].count == seen[200, 40].count
    assert seen[200, 40].count - seen[50, 40].count == 150 * 2 * 2  # frames, lattices, operations
    assert seen[200, 80].largest == 2 * 200 * 5 * 100


def test_the_cost_grows_with_the_lattice_and_is_far_higher_unpruned():
    frames, tokens = np.array([100, 200, 200]), np.array([50, 50, 100])
    pruned, full = (new_head(5000, prune_range=each).cost(frames, tokens) for each in (5, None))
    assert 2 * pruned[0] == pruned[1] < pruned[2]
    assert (full > 3 * pruned).all()


def test_two_views_of_a_clip_count_half_each():
    head, (encoded, transcripts) = new_head().eval(), clips([(9, 4), (7, 2)] * 2)
    batch = Batch.of([torch.zeros(1)] * 2, [replace(FILLER, tokens=each) for each in transcripts[:2]])
    views = [Encoded(encoded.states[rows], encoded.lengths[rows]) for rows in (slice(2), slice(2, 4))]
    first, second = (head.sums(each, batch, transcripts[:2]) for each in views)
    for name, term in head.losses(encoded, batch).items():
        torch.testing.assert_close(term.sums, (first[name] + second[name]) / 2)
