"""Decoders with a cache, against the same decoders without one."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from asr_train.models.families.conformer import Conformer
from asr_train.models.heads.autoregressive import HypothesesByRow
from asr_train.search import generation
from tests.support.batches import HYBRID, TOKENIZER, batch_for, batch_of, create, start_generation


def generative(name, hub):
    torch.manual_seed(0)
    if name == "conformer":
        return Conformer(replace(HYBRID, label_smoothing=0.0), TOKENIZER).eval()
    if name == "whisper":
        return create("whisper", hub / "whisper", language="en", window="full")
    return create("speech_llm", hub / "llama", encoder=str(hub / "whisper"))


@torch.no_grad()
def test_a_wide_attention_beam_equals_exhaustive_search_without_a_cache():
    model, batch = generative("conformer", None), batch_of(["ab", "dab c"])
    found = generation.beam_search(start_generation(model, batch)._replace(limits=[3, 3]), beam=300)
    for place, hypotheses in enumerate(found):
        encoded = model.encode_batch(batch.select([place]))
        memory, ended = (encoded.states, encoded.mask(batch)), {}
        for tokens in (each for size in range(4) for each in itertools.product(range(5), repeat=size)):
            targets = [*tokens, 5][:3]
            scores = model.decoder.output(model.decoder(torch.tensor([[5, *tokens]]), *memory))[0].log_softmax(-1)
            ended[tokens] = scores[range(len(targets)), targets].sum().item()
        assert {tuple(each.tokens): each.score for each in hypotheses} == pytest.approx(ended, abs=1e-4)


@pytest.mark.parametrize("name", ["conformer", "whisper", "speech_llm"])
@torch.no_grad()
def test_a_beam_in_a_batch_equals_one_alone_and_its_scores_are_the_models(hub, name):
    model = generative(name, hub)
    batch = batch_for(model, ["ab", "dab c dd", "c"])
    together = generation.beam_search(start_generation(model, batch)._replace(limits=[2, 6, 4]), 3)
    for place, limit in enumerate((2, 6, 4)):
        (alone,) = generation.beam_search(start_generation(model, batch.select([place]))._replace(limits=[limit]), 3)
        assert [each.tokens for each in alone] == [each.tokens for each in together[place]]
    if name != "whisper":  # whose loss also covers its prefix
        candidates = [[row.tokens, []] for row in batch.rows]
        ours = [row[0] for row in generation.sequence_scores(start_generation(model, batch), candidates)]
        assert ours == pytest.approx((-[*model.losses(batch).values()][-1].sums).tolist(), rel=1e-4)


class NewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        result = operator(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.shapes.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("name", ["conformer", "whisper"])
@torch.no_grad()
def test_a_search_never_copies_the_keys_and_values_of_the_audio(hub, name):
    model = generative(name, hub)
    batch = batch_for(model, ["ab", "dab c dd", "c"])
    frames, head_width = model.encode_batch(batch, for_search=True).states.shape[1], 8
    start = start_generation(model, batch)._replace(limits=[2, 6, 4])
    with NewTensors() as made:
        generation.beam_search(start, 3)
    assert len(made.shapes) > 10
    assert [shape for shape in made.shapes if sorted(shape[-2:]) == [head_width, frames]] == []


def test_rows_that_have_ended_leave_the_batch_once_they_are_many():
    hypotheses = HypothesesByRow(8)
    assert hypotheses.follow(torch.tensor([0, 1, 2, 4, 5, 6, 7])) == slice(0, 8)
    assert hypotheses.follow(torch.tensor([0, 3, 6])).tolist() == [0, 4, 7]
    assert hypotheses.together(torch.zeros(3, 1, 2)).shape == (3, 1, 2)


def test_hypotheses_are_grouped_by_their_rows_through_any_search():
    draw = np.random.default_rng(0)
    for _ in range(50):
        rows = owners = torch.arange(5)
        hypotheses = HypothesesByRow(5)
        for _ in range(4):
            parents = torch.from_numpy(draw.integers(len(owners), size=draw.integers(1, 9)))
            owners, rows = owners[parents], rows[hypotheses.follow(parents)]
            states = torch.randn(len(owners), 2, 3)
            marked = hypotheses.apart(hypotheses.together(states) + rows[:, None, None])
            assert torch.equal(marked, states + owners[:, None, None])
