"""Small batches and models for tests that need no run."""

from dataclasses import replace

import torch

from asr_train.core.batch import FILLER, Batch, Row
from asr_train.core.utterance import AudioRef, Utterance
from asr_train.models.contract import Origin
from asr_train.models.encoders.conformer.config import ConformerConfig
from asr_train.models.families import model_config
from asr_train.models.families.creating import find_family
from asr_train.objectives.contract import Supervised
from asr_train.run.auto_settings import without_open_lora
from asr_train.text.tokenizers import CharacterTokenizer
from asr_train.training.step import accumulate, prepare_step
from tests.support.corpora import speak
from tests.support.harness import compose_config
from tests.support.tiny_models import FAMILIES

TOKENIZER = CharacterTokenizer("abcd ")


def batch_of(texts, step=1):
    waveforms = [torch.from_numpy(speak(text)) for text in texts]
    rows = [
        Row(FILLER.utterance._replace(id=text), len(waveform), TOKENIZER.encode(text), seed=len(text))
        for text, waveform in zip(texts, waveforms, strict=True)
    ]
    return Batch.of(waveforms, rows, step=step)


def plain_loss(model, batch):
    terms, tokens = model.losses(batch), sum(len(row.tokens) for row in batch.rows)
    loss = model.config.ctc_weight * terms["ctc"].sums.sum() / tokens
    if "attention" in terms:
        loss = loss + (1 - model.config.ctc_weight) * terms["attention"].sums.sum() / (tokens + len(batch.rows))
    return loss


def plain_optimizer(model, lr):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.98))


def distance(ours, theirs):
    ours, theirs = (torch.cat([each.detach().float().cpu().flatten() for each in side]) for side in (ours, theirs))
    return ((ours - theirs).norm() / theirs.norm()).item()


def create(family, pretrained, **settings):
    config = model_config({"family": family, "pretrained": str(pretrained), **settings})
    found = find_family(family)
    return found.create(config, found.own_tokenizer(config), Origin()).eval()


def batch_for(model, texts, **labels):
    batch = batch_of(texts)
    rows = [
        replace(
            row,
            tokens=model.tokenizer.encode(text),
            utterance=row.utterance._replace(**{key: values[place] for key, values in labels.items()}),
        )
        for place, (row, text) in enumerate(zip(batch.rows, texts, strict=True))
    ]
    return replace(batch, rows=tuple(rows))


HYBRID_SETTINGS = "model=conformer_tiny model.mel_bins=16 model.width=16 model.decoder_layers=1 model.ctc_weight=0.3"

CLIPS = [("ab c", "ab"), ("d", "dd a"), ("ca bd", "ca bb")]


def new_model(hub, family, *settings):
    arguments = (FAMILIES | {"hybrid": HYBRID_SETTINGS})[family].format(hub=hub).split()
    config = without_open_lora(compose_config([*arguments, *settings])).model
    torch.manual_seed(0)
    family = find_family(config.family)
    return family.create(config, family.own_tokenizer(config) or CharacterTokenizer(" abcd"), Origin()).eval()


def new_batch(model, **fields):
    clips = [torch.from_numpy(speak(text)) for text, _ in CLIPS]
    rows = [
        Row(Utterance(text, AudioRef(""), text, rejected=wrong), len(clip), model.tokenizer.encode(text), seed=seed + 1)
        for seed, ((text, wrong), clip) in enumerate(zip(CLIPS, clips, strict=True))
    ]
    return Batch.of(clips, [replace(row, utterance=row.utterance._replace(**fields)) for row in rows])


HYBRID = ConformerConfig(layers=2, width=32, feed_forward=32, subsampling_channels=4, decoder_layers=1, ctc_weight=0.3)


def ctc_scores(model, batch):
    """Log-probabilities [rows, frames, classes], and each row's number of frames."""
    encoded = model.encode_batch(batch)
    return model.named_heads()["ctc"].log_probabilities(encoded), encoded.lengths


def decoder_of(model):
    return model.named_heads()["decoder"]


def start_generation(model, batch):
    return decoder_of(model).start_generation(model.encode_batch(batch, for_search=True), batch)


def start_sampling(model, batch):
    return decoder_of(model).start_sampling(model.encode_batch(batch), batch)


def supervised_gradient(engine, batches):
    """Leaves the gradient in the engine, and returns the losses."""
    return accumulate(engine, Supervised(), prepare_step(engine, Supervised(), batches))
