"""Writes a model as a folder that stock transformers loads, and checks it with transformers."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from asr_train.audio.probe import probe
from asr_train.core.errors import import_extra
from asr_train.export.comparison import require_close, require_same_text
from asr_train.export.examples import copy_example
from asr_train.export.obstacles import ADAPTER, HF, require_possible
from asr_train.models import hub
from asr_train.models.contract import EXPORT_RECIPE, Origin, Recogniser, StockExport
from asr_train.models.heads.ctc import Ctc
from asr_train.storage.writing import write_json


@torch.no_grad()
def export_hugging_face(model: Recogniser, folder: Path, adapter_only: bool) -> float:
    """Returns the largest difference from the original. LoRA is merged into `model` itself."""
    require_possible(model, ADAPTER if adapter_only else HF)
    export = model.transformers_export()
    assert export is not None
    library = hub.transformers()
    batch = probe(1.3)
    auto_class = getattr(library, export.auto_class)
    (inputs, expected) = export.predict(batch)
    with hub.quietly():
        export.save_processor(folder)
        copy_example("hf", folder)
        write_json(folder / EXPORT_RECIPE, {"auto_class": export.auto_class, **export.request._asdict()})
        if adapter_only:
            _save_adapter(export, folder)
            peft = import_extra("peft", "pretrained")
            base = hub.Part("base", export.source, Origin(), export.revision).network(export.auto_class)
            stock = peft.PeftModel.from_pretrained(base, folder)
        else:
            _merge_lora(export.network)
            logging.getLogger("DeepSpeed").disabled = True  # saving imports it, and it would warn on standard output
            export.network.save_pretrained(folder)
            stock = auto_class.from_pretrained(folder, use_kernels=False)
        processor = library.AutoProcessor.from_pretrained(folder)
        head = model.named_heads().get("ctc")
        if isinstance(head, Ctc):
            require_same_text(model.tokenizer, head.blank, processor.decode)
        inputs = export.request.inputs(processor, batch.waveforms[0].numpy()) | inputs
        return require_close(expected, stock.eval()(**inputs).logits.log_softmax(-1))


def _merge_lora(network: Any) -> None:
    for name, layer in list(network.named_modules()):
        if hasattr(layer, "base_layer"):
            layer.merge()
            network.set_submodule(name, layer.base_layer)
    vars(network).pop("peft_config", None)


def _save_adapter(export: StockExport, folder: Path) -> None:
    network = export.network
    config = network.peft_config["default"]
    config.base_model_name_or_path = export.source
    config.inference_mode = True
    config.modules_to_save = export.trained_whole
    config.revision = export.revision
    config.save_pretrained(folder)
    trained = {name: weight for name, weight in network.named_parameters() if weight.requires_grad}
    weights = {f"base_model.model.{name.replace('.default', '')}": weight.data for name, weight in trained.items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
