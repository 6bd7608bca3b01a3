"""Writes Whisper and wav2vec2 models as folders that stock transformers loads, and checks them with it."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from asr_train.core.errors import UserError, import_extra
from asr_train.export.comparison import probe, require_close
from asr_train.models import hub
from asr_train.models.contract import Recogniser
from asr_train.models.wav2vec2 import Wav2Vec2
from asr_train.models.whisper.model import Whisper


@torch.no_grad()
def export_hugging_face(model: Recogniser, folder: Path, adapter_only: bool) -> float:
    """Returns the largest difference from the original. LoRA is merged into `model` itself."""
    if not isinstance(model, Whisper | Wav2Vec2):
        raise UserError(f"transformers has no class for a {type(model).__name__}. A CTC model can use --format onnx.")
    library, batch = hub.transformers(), probe(1.3)
    if isinstance(model, Whisper):
        part, auto = "whisper", library.AutoModelForSpeechSeq2Seq
        inputs = {"decoder_input_ids": torch.tensor([model.prefixes.of(batch.rows[0].utterance)])}
        expected = model.logits(batch, inputs["decoder_input_ids"], real_length=False).log_softmax(-1)
        _save_whisper_processor(model, folder)
    else:
        part, auto, inputs, expected = "network", library.AutoModelForCTC, {}, model.ctc_scores(batch)[0]
        _save_ctc_processor(model, folder)
    network = getattr(model, part)
    if adapter_only:
        _save_adapter(model, network, model.sources[part], folder)
        stock = import_extra("peft", "pretrained").PeftModel.from_pretrained(
            auto.from_pretrained(model.sources[part]), folder
        )
    else:
        _merge_lora(network)
        logging.getLogger("DeepSpeed").disabled = True  # saving imports it, and it would warn on standard output
        network.save_pretrained(folder)
        stock = auto.from_pretrained(folder)
    processor = library.AutoProcessor.from_pretrained(folder)
    inputs |= processor(batch.waveforms[0].numpy(), sampling_rate=16_000, return_tensors="pt")
    return require_close(expected, stock.eval()(**inputs).logits.log_softmax(-1))


def _save_whisper_processor(model: Whisper, folder: Path) -> None:
    _, extractor, generation = model.settings["whisper"]
    if model.prefixes.multilingual:
        default = model.prefixes.language_token(None)
        generation.language = next((code for code, token in generation.lang_to_id.items() if token == default), None)
        generation.task, generation.forced_decoder_ids = model.config.task, None
    model.whisper.generation_config = generation
    tokenizer: Any = model.tokenizer
    hub.transformers().WhisperProcessor(extractor, tokenizer.inner).save_pretrained(folder)


def _save_ctc_processor(model: Wav2Vec2, folder: Path) -> None:
    names = dict(enumerate(model.tokenizer.pieces())) | {model.blank: "<pad>"}
    if "|" in names.values():
        raise UserError("The vocabulary holds '|', which transformers takes for a space. Use --format onnx.")
    vocabulary = {"|" if name == " " else name or f"<unused{token}>": token for token, name in names.items()}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    library, unused = hub.transformers(), {"bos_token": None, "eos_token": None, "unk_token": "<pad>"}
    tokenizer = library.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), clean_up_tokenization_spaces=False, **unused)
    library.Wav2Vec2Processor(model.settings["network"][1], tokenizer).save_pretrained(folder)


def _merge_lora(network: Any) -> None:
    for name, layer in list(network.named_modules()):
        if hasattr(layer, "base_layer"):
            layer.merge()
            network.set_submodule(name, layer.base_layer)
    vars(network).pop("peft_config", None)


def _save_adapter(model: Whisper | Wav2Vec2, network: Any, base: str, folder: Path) -> None:
    if not model.config.lora.rank:
        raise UserError("--adapter needs a model that was trained with model.lora.rank. Leave it out.")
    if getattr(model.config, "new_head", False):
        raise UserError("An adapter cannot change its base model's vocabulary. Export the merged model instead.")
    config = network.peft_config["default"]
    config.base_model_name_or_path, config.inference_mode = base, True
    config.modules_to_save = ["lm_head"] if isinstance(model, Wav2Vec2) else None
    config.save_pretrained(folder)
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    weights = {f"base_model.model.{name.replace('.default', '')}": weight.data for name, weight in trained.items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
