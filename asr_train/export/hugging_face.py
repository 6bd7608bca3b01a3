"""Writes a model as a folder that stock transformers loads, and checks it with transformers."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from asr_train.audio.probe import probe
from asr_train.core.errors import import_extra
from asr_train.export.base import Exporter, ExportRequest, Written, require_close, require_same_text
from asr_train.export.examples import copy_example
from asr_train.models import hub
from asr_train.models.contract import EXPORT_RECIPE, Origin, Recogniser, StockExport
from asr_train.models.heads.ctc import Ctc
from asr_train.storage.writing import write_json


class TransformersExporter(Exporter):
    """Writes all weights. It merges a LoRA adapter into the model that it is given."""

    library = "transformers"

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        stock = model.transformers_export()
        if stock:
            return stock.obstacle
        return f"transformers has no class for a {type(model).__name__}"

    @torch.no_grad()
    def write(self, request: ExportRequest, folder: Path) -> Written:
        model = request.model
        stock = model.transformers_export()
        assert stock is not None
        library = hub.transformers()
        batch = probe(1.3)
        other_inputs, expected = stock.predict(batch)
        with hub.quietly():
            stock.save_processor(folder)
            copy_example("hf", folder)
            write_json(folder / EXPORT_RECIPE, {"auto_class": stock.auto_class, **stock.request._asdict()})
            network = self._save_and_reload(stock, folder).eval()
            processor = library.AutoProcessor.from_pretrained(folder)
            head = model.named_heads().get("ctc")
            if isinstance(head, Ctc):
                require_same_text(model.tokenizer, head.blank, processor.decode)
            inputs = stock.request.inputs(processor, batch.waveforms[0].numpy()) | other_inputs
            return Written(require_close(expected, network(**inputs).logits.log_softmax(-1)))

    def _save_and_reload(self, stock: StockExport, folder: Path) -> Any:
        _merge_lora(stock.network)
        logging.getLogger("DeepSpeed").disabled = True  # saving imports it, and it would warn on standard output
        stock.network.save_pretrained(folder)
        auto_class = getattr(hub.transformers(), stock.auto_class)
        return auto_class.from_pretrained(folder, use_kernels=False)


class AdapterExporter(TransformersExporter):
    """Writes the LoRA adapter alone, for peft."""

    library = "peft"

    def concerns(self, model: Recogniser) -> bool:
        stock = model.transformers_export()
        return stock is not None and hasattr(stock.network, "peft_config")

    def obstacle(self, model: Recogniser, head: str) -> str | None:
        stock = model.transformers_export()
        of_the_whole = super().obstacle(model, head)
        if not (stock and self.concerns(model)):
            return of_the_whole or "--adapter needs a model that was trained with model.lora.rank"
        if stock.new_vocabulary:
            return "an adapter cannot change its base model's vocabulary"
        return stock.adapter_obstacle or of_the_whole

    def _save_and_reload(self, stock: StockExport, folder: Path) -> Any:
        config = stock.network.peft_config["default"]
        config.base_model_name_or_path = stock.source
        config.inference_mode = True
        config.modules_to_save = stock.trained_whole
        config.revision = stock.revision
        config.save_pretrained(folder)
        weights = {}
        for name, weight in stock.network.named_parameters():
            if weight.requires_grad:
                weights[f"base_model.model.{name.replace('.default', '')}"] = weight.data
        save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
        peft = import_extra("peft", "pretrained")
        base = hub.Part("base", stock.source, Origin(), stock.revision).network(stock.auto_class)
        return peft.PeftModel.from_pretrained(base, folder)


def _merge_lora(network: Any) -> None:
    for name, layer in list(network.named_modules()):
        if hasattr(layer, "base_layer"):
            layer.merge()
            network.set_submodule(name, layer.base_layer)
    vars(network).pop("peft_config", None)
