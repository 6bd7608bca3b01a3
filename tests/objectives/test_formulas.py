"""Each objective's loss and gradient against its published formula, one clip and one token at a time."""

import copy
import math
from contextlib import contextmanager
from dataclasses import replace

import jiwer
import numpy as np
import pytest
import torch

from asr_train.data.targets import TextEncoder
from asr_train.inference.transcriber import plain_forward
from asr_train.objectives.config import DistillConfig, DpoConfig, GrpoConfig
from asr_train.objectives.contract import Supervised, WithTerm
from asr_train.objectives.distill import DivergenceTerm, FromTranscripts, comparable_terms
from asr_train.objectives.dpo import Dpo
from asr_train.objectives.grpo import Grpo, find_reward
from asr_train.objectives.policy import SupervisedTerm, policies
from asr_train.objectives.starting_weights import StartingWeights
from asr_train.search.generation import sequence_scores
from asr_train.search.sampling import Sampling
from asr_train.text.invisible import without_invisible
from asr_train.text.normalise import Normaliser
from tests.support.batches import CLIPS, ctc_scores, decoder_of, new_batch, new_model, start_sampling
from tests.support.rounding import assert_equal_but_for_rounding

POLICIES = [
    ("hybrid", "ctc"),
    ("hybrid", "decoder"),
    ("whisper", "decoder"),
    ("speech_llm", "decoder"),
    ("wav2vec2", "ctc"),
]


def nudge(model, size=0.05):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.add_(size * torch.randn_like(weight))
    return model


def evaluating(model):
    return contextmanager(lambda: (yield plain_forward(model)))


def means(objective, model, batch, prepared=None):
    prepared = prepared or objective.prepare(evaluating(model), [batch])[0]
    counts, terms = objective.counts(model, batch, prepared), objective.losses(model, batch, prepared)
    found = {name: terms[name].sums.sum() / count.sum() for name, count in counts.items()}
    return found | {"loss": sum((terms[name].coefficient or 0) * mean for name, mean in found.items())}


def assert_same_loss_and_gradient(model, ours, plain):
    assert ours.item() == pytest.approx(plain.item(), rel=1e-3, abs=1e-5)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    one, other = (
        torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)])
        for loss in (ours, plain)
    )
    assert other.norm() > 1e-3
    assert (one - other).norm() < 2e-3 * other.norm()


def forward_algorithm(scores, tokens, blank):
    """Graves et al., 2006."""
    states = [blank, *(each for token in tokens for each in (token, blank))]
    shares = scores.double().exp()
    alphas = [shares[0, state] * (place < 2) for place, state in enumerate(states)]
    for frame in shares[1:]:
        skips = [place > 1 and state != states[place - 2] for place, state in enumerate(states)]
        alphas = [
            frame[state] * sum(alphas[max(0, place - 1 - skip) : place + 1])
            for place, (state, skip) in enumerate(zip(states, skips, strict=True))
        ]
    return sum(alphas[-2:]).log()


def plain_actions(model, head, clip, transcript, temperature=1.0):
    """Of one clip alone; a decoder is stepped through its cache."""
    if head == "ctc":
        scores = (ctc_scores(model, clip)[0][0] / temperature).log_softmax(-1)
        return forward_algorithm(scores, transcript, model.named_heads()["ctc"].blank)[None]
    generation = start_sampling(model, clip)
    logits = [generation.logits, *(generation.advance(torch.tensor([token]), None) for token in transcript[:-1])]
    return torch.stack([(each[0] / temperature).log_softmax(-1)[n] for each, n in zip(logits, transcript, strict=True)])


def policy_objective(kind, config, model, head):
    reference, encoder = StartingWeights(model, model.weights()), TextEncoder(Normaliser(), model.tokenizer)
    return kind(config, model, head, reference, encoder)


@pytest.mark.parametrize(("family", "head"), POLICIES)
@pytest.mark.parametrize("settings", [{"label_smoothing": 0.2, "supervised_weight": 0.3}, {"ipo": True}])
def test_dpo(hub, family, head, settings):
    model, config = new_model(hub, family), DpoConfig(beta=0.3, **settings)
    start, batch, objective = copy.deepcopy(model), new_batch(model), policy_objective(Dpo, config, model, head)
    objective = WithTerm(objective, SupervisedTerm(objective.policy, config.supervised_weight))
    at_the_start = (1 / 0.6) ** 2 if config.ipo else math.log(2)
    assert means(objective, model, batch)["dpo"].item() == pytest.approx(at_the_start, abs=1e-4)

    nudge(model)
    losses, supervised, tokens = [], 0, 0
    for place, texts in enumerate(CLIPS):
        pair = [model.tokenizer.encode(text) + ([decoder_of(model).end] if head == "decoder" else []) for text in texts]
        (good, bad), (good_before, bad_before) = (
            [plain_actions(each, head, batch.select([place]), transcript).sum() for transcript in pair]
            for each in (model, start)
        )
        gap = (good - good_before.detach()) - (bad - bad_before.detach())
        preferred = 1 / (1 + (-0.3 * gap).exp())
        losses.append((gap - 1 / 0.6) ** 2 if config.ipo else -0.8 * preferred.log() - 0.2 * (1 - preferred).log())
        supervised, tokens = supervised - good, tokens + len(pair[0])
    plain = sum(losses) / 3 + config.supervised_weight * supervised / tokens
    assert_same_loss_and_gradient(model, means(objective, model, batch)["loss"], plain)


@pytest.mark.parametrize(("family", "head"), POLICIES)
def test_dpo_rejects_a_wrong_hypothesis_of_the_model(hub, family, head):
    model = new_model(hub, family)
    objective, batch = policy_objective(Dpo, DpoConfig(), model, head), new_batch(model, rejected=None)
    (first,) = objective.prepare(evaluating(model), [batch])
    best = [objective.policy.tokens(rejected) for _, rejected in first.groups]
    assert [model.tokenizer.decode(each) for each in best] != [text for text, _ in CLIPS]
    # Where the best hypothesis is right, a later one is taken.
    right = replace(
        batch, rows=tuple(replace(row, tokens=each[:9]) for row, each in zip(batch.rows, best, strict=True))
    )
    (second,) = objective.prepare(evaluating(model), [right])
    for (good, bad), paired in zip(second.groups, second.paired, strict=True):
        texts = [model.tokenizer.decode(objective.policy.tokens(each)) for each in (good, bad)]
        assert (texts[0] != texts[1]) == paired
    assert second.paired.any()


@pytest.mark.parametrize(("family", "head"), POLICIES)
def test_grpo(hub, family, head):
    model, config = new_model(hub, family), GrpoConfig(group=3, temperature=1.3, clip=0.1, kl_weight=0.2, reward="cer")
    start, batch, objective = copy.deepcopy(model), new_batch(model), policy_objective(Grpo, config, model, head)
    old = copy.deepcopy(nudge(model, 0.02))
    (groups,) = objective.prepare(evaluating(model), [batch])
    first = means(objective, model, batch, groups)
    assert first["clipped_share"] == 0
    assert first["loss"].item() == pytest.approx(0.2 * first["kl"].item(), abs=1e-4)  # advantages sum to 0

    nudge(model, 0.02)
    rows = []
    for place, group in enumerate(groups):
        said, clip = CLIPS[place][0].replace(" ", ""), batch.select([place])
        texts = [model.tokenizer.decode(objective.policy.tokens(each)) for each in group.samples]
        heard = ["".join(without_invisible(text).split()) for text in texts]  # random bytes spell control characters
        rewards = np.array([-jiwer.cer(said, each) for each in heard])
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-4)
        for sample, reward, advantage in zip(group.samples, rewards, advantages, strict=True):
            now, before, reference = (plain_actions(each, head, clip, sample, 1.3) for each in (model, old, start))
            ratio, inverse = (now - before.detach()).exp(), (reference.detach() - now).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.1) * advantage)
            kl = (inverse - inverse.log() - 1).mean()
            clipped = (ratio > 1.1) & bool(advantage > 0) | (ratio < 0.9) & bool(advantage < 0)
            rows.append((0.2 * kl - gain.mean(), kl.item(), reward, clipped.float().mean().item()))
    ours, (losses, *measures) = means(objective, model, batch), zip(*rows, strict=True)
    assert [ours[name].item() for name in ("kl", "reward", "clipped_share")] == pytest.approx(
        np.mean(measures, 1), rel=2e-3
    )
    assert ours["clipped_share"] > 0
    assert_same_loss_and_gradient(model, ours["loss"], sum(losses) / 9)


def test_a_group_of_equal_rewards_moves_nothing(hub):
    model = new_model(hub, "hybrid")
    objective = policy_objective(Grpo, GrpoConfig(), model, "ctc")
    objective.reward = lambda hypothesis, reference: -1 / 3
    means(objective, model, new_batch(model))["loss"].backward()
    assert max(weight.grad.abs().max() for weight in model.encoder.parameters()) < 1e-6


def test_with_lora_the_reference_is_the_model_with_its_adapters_off(hub):
    bare, adapted = new_model(hub, "whisper"), new_model(hub, "whisper", "model.lora.rank=2")
    reference, batch = StartingWeights(adapted, adapted.weights()), new_batch(bare)
    assert all("lora_" in name for name in reference.values)

    def score(model, batch):
        return policies(model)["decoder"].score(model.encode_batch(batch), batch, [[[5, 6, decoder_of(bare).end]]] * 3)

    expected, forward = score(bare, batch).totals, plain_forward(nudge(adapted))
    assert_equal_but_for_rounding(reference(forward)(score, batch).totals, expected)
    assert not torch.allclose(forward(score, batch).totals, expected, atol=0.01)


@pytest.mark.parametrize("family", ["hybrid", "whisper", "speech_llm", "wav2vec2"])
def test_distillation_from_logits(hub, family):
    student = new_model(hub, family, *["model.lora.rank=2"] * (family == "whisper"))
    teacher, batch = copy.deepcopy(student), new_batch(student)
    names, _ = comparable_terms(student, plain_forward(student), teacher, plain_forward(teacher))
    assert names == list(student.counts(batch))
    objective = WithTerm(Supervised(), DivergenceTerm(plain_forward(teacher), names, weight=0.7, temperature=2))
    assert all(abs(means(objective, student, batch)[f"distill_{name}"]) < 1e-6 for name in names)

    nudge(student, 0.1)
    plain = 0
    for name, term in student.losses(batch).items():
        divergences = []
        for clip in (batch.select([place]) for place in range(3)):
            p, q = (
                (each.losses(replace(clip, needs_predictions=True))[name].predictions.logits[0] / 2).softmax(-1)
                for each in (teacher, student)
            )
            divergences += list((p.detach() * (p.detach() / q).log()).sum(-1))
        supervised = term.sums.sum() / student.counts(batch)[name].sum()
        plain += term.coefficient * (0.3 * supervised + 0.7 * 4 * sum(divergences) / len(divergences))
    assert_same_loss_and_gradient(student, means(objective, student, batch)["loss"], plain)


def test_loss_terms_go_beside_an_objective_that_has_not_computed_what_they_need(hub):
    model = new_model(hub, "hybrid")
    start = copy.deepcopy(model)
    batch = new_batch(model)
    grpo = policy_objective(Grpo, GrpoConfig(group=2), model, "ctc")
    objective = WithTerm(grpo, SupervisedTerm(grpo.policy, 0.3))
    objective = WithTerm(objective, DivergenceTerm(plain_forward(start), ["ctc"], weight=0.6, temperature=1))
    nudge(model)

    likelihood = 0
    divergences = []
    for place, row in enumerate(batch.rows):
        clip = batch.select([place])
        likelihood += plain_actions(model, "ctc", clip, row.tokens).sum()
        before = ctc_scores(start, clip)[0][0].softmax(-1).detach()
        now = ctc_scores(model, clip)[0][0].softmax(-1)
        divergences += list((before * (before / now).log()).sum(-1))
    plain = means(grpo, model, batch)["loss"]
    plain = plain - 0.3 * likelihood / sum(len(row.tokens) for row in batch.rows)
    plain = plain + 0.6 * model.config.ctc_weight * sum(divergences) / len(divergences)
    assert_same_loss_and_gradient(model, means(objective, model, batch)["loss"], plain)
    assert (objective.training_mode, objective.repeats, objective.takes_windows) == (False, 2, False)
    assert objective.state_dict() == grpo.state_dict() != {}


def test_distillation_from_transcripts(hub):
    model = new_model(hub, "wav2vec2")
    batch = new_batch(model)
    batch = replace(batch, rows=(batch.rows[0], *new_batch(model, model_labelled=True).rows[1:]))
    each = [-plain_actions(model, "ctc", batch.select([n]), row.tokens)[0] for n, row in enumerate(batch.rows)]
    plain = 0.2 * each[0] / 4 + 0.8 * (each[1] + each[2]) / 6
    assert_same_loss_and_gradient(model, means(FromTranscripts(DistillConfig(weight=0.8)), model, batch)["loss"], plain)


def test_only_like_outputs_are_compared(hub):
    student = new_model(hub, "hybrid")
    for teacher, expected in [
        (new_model(hub, "hybrid", "model.subsampling=2"), ["attention"]),
        (new_model(hub, "hybrid", "model.width=32", "model.decoder_layers=0", "model.ctc_weight=1"), ["ctc"]),
        (new_model(hub, "wav2vec2"), []),
        (new_model(hub, "whisper"), []),
    ]:
        assert comparable_terms(student, plain_forward(student), teacher, plain_forward(teacher))[0] == expected


@pytest.mark.parametrize(("family", "head"), POLICIES)
@torch.no_grad()
def test_a_clips_samples_do_not_depend_on_its_batch(hub, family, head):
    model = new_model(hub, family)
    batch, policy, seeds = new_batch(model), policies(model)[head], np.arange(12).reshape(3, 4)

    def sample(batch, seeds):
        return policy.sample(model.encode_batch(batch), batch, Sampling(1.2, 0.9), seeds)

    together = sample(batch, seeds)
    assert together == [sample(batch.select([n]), seeds[[n]])[0] for n in range(3)]
    assert len({tuple(each) for each in together[0]}) > 1
    if head == "decoder":
        plain = [[policy.tokens(each)[:15] for each in group] for group in together]
        scored = policy.score(
            model.encode_batch(batch), batch, [[policy.actions(each) for each in group] for group in plain]
        ).totals
        np.testing.assert_allclose(sequence_scores(start_sampling(model, batch), plain), scored, rtol=1e-4)


def test_the_built_in_rewards():
    assert find_reward("wer")("a x c d", "a b c") == pytest.approx(-jiwer.wer("a b c", "a x c d"))
    assert find_reward("wer")("two words", "") == -2
