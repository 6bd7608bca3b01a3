"""Writes a model as a folder that stock transformers loads, and checks it with transformers."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from asr_train.audio.probe import probe
from asr_train.core.bitsandbytes import import_peft
from asr_train.export.base import Exporter, ExportRequest, Written, require_close, require_same_text
from asr_train.models import hf, hub
from asr_train.models.contract import EXPORT_RECIPE, Origin, Recogniser, StockExport
from asr_train.models.families.general.adapter import Adapter
from asr_train.models.families.general.features import SHORTEST
from asr_train.models.heads.ctc import Ctc
from asr_train.models.peft_adapters import merge_lora
from asr_train.models.store.privacy import is_hub_name
from asr_train.models.store.stock_configs import save_configs
from asr_train.storage import local_paths
from asr_train.storage.writing import write_json


class TransformersExporter(Exporter):
    """Writes all weights. It merges a LoRA adapter into the model that it is given."""

    library = "transformers"
    runtime_module = "transformers"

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
        library = hf.transformers()
        batch = probe(1.3)
        other_inputs, expected = stock.predict(batch)
        with hf.quietly():
            save_configs(stock, folder, request.transcriber.config.detects_speech)
            write_json(folder / EXPORT_RECIPE, self._recipe(model, stock))
            network = self._save_and_reload(stock, folder).eval()
            processor = library.AutoProcessor.from_pretrained(folder)
            head = model.named_heads().get("ctc")
            if isinstance(head, Ctc):
                require_same_text(model.tokenizer, head.blank, partial(_spell_frames, processor, head.blank))
            inputs = stock.request.inputs(processor, batch.waveforms[0].numpy()) | other_inputs
            difference = require_close(expected, network(**inputs).logits.log_softmax(-1))
        return Written(difference, keeps_scores=request.transcriber.config.method != "attention_beam")

    def _recipe(self, model: Recogniser, stock: StockExport) -> dict[str, Any]:
        shortest = SHORTEST if isinstance(model, Adapter) else 0
        return {"auto_class": stock.auto_class, "shortest_samples": shortest, **stock.request._asdict()}

    def _save_and_reload(self, stock: StockExport, folder: Path) -> Any:
        merge_lora(stock.network)
        logging.getLogger("DeepSpeed").disabled = True  # saving imports it, and it would warn on standard output
        stock.network.save_pretrained(folder)
        auto_class = getattr(hf.transformers(), stock.auto_class)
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

    def _recipe(self, model: Recogniser, stock: StockExport) -> dict[str, Any]:
        base = stock.source
        if not is_hub_name(base):
            local_paths.remember_in_the_cache(base)
            base = local_paths.label_for(base)
        return super()._recipe(model, stock) | {"base": base}

    def _save_and_reload(self, stock: StockExport, folder: Path) -> Any:
        (folder / "config.json").unlink()  # with one, the folder would pass for a whole model
        config = stock.network.peft_config["default"]
        config.base_model_name_or_path = stock.source if is_hub_name(stock.source) else None
        config.inference_mode = True
        config.modules_to_save = stock.trained_whole
        config.revision = stock.revision
        config.save_pretrained(folder)
        weights = {}
        for name, weight in stock.network.named_parameters():
            if weight.requires_grad:
                weights[f"base_model.model.{name.replace('.default', '')}"] = weight.data
        save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
        peft = import_peft()
        base = hub.Part("base", stock.source, Origin(), stock.revision).network(stock.auto_class)
        return peft.PeftModel.from_pretrained(base, folder)


def _spell_frames(processor: Any, blank: int, tokens: list[int]) -> str:
    """The text that a CTC processor gives for these tokens, each of which lasts two frames."""
    return str(processor.decode([each for token in tokens for each in (token, token, blank)]))
