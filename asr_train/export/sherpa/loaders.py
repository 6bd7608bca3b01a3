"""Chooses among sherpa-onnx's loaders. Each computes features of its own, and those must be the model's."""

from typing import Any, NamedTuple

from asr_train.models.contract import Recogniser
from asr_train.models.encoders.front_end import FilterbankFrontEnd
from asr_train.models.heads.ctc import Ctc
from asr_train.models.heads.transducer.base import Transducer
from asr_train.models.heads.transducer.head import TransducerHead

_USUAL_BINS = 80


class Loader(NamedTuple):
    factory: str  # of sherpa_onnx.OfflineRecognizer
    options: dict[str, Any]
    metadata: dict[str, Any]  # by which it knows the graph


def front_end_of(model: Recogniser) -> FilterbankFrontEnd | None:
    found = [each for each in model.modules() if isinstance(each, FilterbankFrontEnd)]
    if len(found) == 1:
        return found[0]
    return None


def offline_loader(model: Recogniser) -> Loader | str:
    """For the head that the model decodes with; or else why there is none."""
    head = next(iter(model.named_heads().values()), None)
    front_end = front_end_of(model)
    if not isinstance(head, Ctc | Transducer):
        return f"it takes CTC models and transducers, and a {type(model).__name__} is neither"
    obstacle = model.tracing_obstacle or _tokenizer_obstacle(model)
    if obstacle:
        return obstacle
    if front_end and front_end.filterbanks.as_sherpa:
        options = {"feature_dim": front_end.bins}
        if isinstance(head, TransducerHead):
            return Loader("from_transducer", options, {})
        return Loader("from_zipformer_ctc", options, {"model_type": "zipformer2_ctc"})
    if isinstance(head, TransducerHead):
        return "it runs a transducer only on its own filterbanks, which a Conformer gets with model.features=sherpa"
    if model.standardises_audio:
        return Loader("from_omnilingual_asr_ctc", {}, {"model_type": "omnilingual-asr"})
    if not front_end:
        return "it does not compute the features that this model starts from"
    if front_end.bins != _USUAL_BINS:
        return f"it computes Kaldi's filterbanks only with {_USUAL_BINS} bins, and others with model.features=sherpa"
    unchanged = {"cmvn_mean": ",".join("0" * _USUAL_BINS), "cmvn_inv_stddev": ",".join("1" * _USUAL_BINS)}
    return Loader("from_fire_red_asr_ctc", {}, {"model_type": "fire-red-asr-2-ctc", **unchanged})


def _tokenizer_obstacle(model: Recogniser) -> str | None:
    tokenizer = model.tokenizer
    if not tokenizer.joins_pieces:
        return "it would join the tokenizer's pieces, some of which stand for bytes"
    is_awkward = (each.isspace() or each == "▁" for piece in tokenizer.pieces() for each in piece.removeprefix(" "))
    if any(is_awkward):
        return "a token has a space within it, or a '▁', which tokens.txt cannot hold"
    return None
