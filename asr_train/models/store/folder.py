"""The model folder: all that is needed to transcribe."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from torch import Tensor

from asr_train import migrations
from asr_train.core.errors import UntrustedCode, UserError, some
from asr_train.models.contract import Origin, Recogniser
from asr_train.models.deferred import assign
from asr_train.models.families import BUILT_IN, model_config
from asr_train.models.families.creating import create_model
from asr_train.models.store.metadata import METADATA, ModelMetadata, read_metadata, write_metadata
from asr_train.models.store.privacy import clean_configs
from asr_train.models.store.weights import is_intact, read_safetensors, read_torch_file, safetensors_files
from asr_train.storage.files import checksum, read_json
from asr_train.storage.writing import writing
from asr_train.text.loading import load_tokenizer


def write_description(folder: Path, model: Recogniser, metadata: ModelMetadata) -> None:
    """Writes all of a model folder but the weights and the card."""
    with writing(folder):
        folder.mkdir(exist_ok=True)
        write_metadata(folder, metadata)
        model.tokenizer.save(folder)
        model.save_settings(folder)
        clean_configs(folder)


def remove_paths(folder: Path) -> None:
    """Removes local paths from the parts of a description that was copied from a folder which may hold some."""
    clean_configs(folder)
    for nested in folder.glob(f"*/{METADATA}"):
        write_metadata(nested.parent, read_metadata(nested.parent))


def build_model(folder: Path, metadata: ModelMetadata, trust_code: bool = False) -> Recogniser:
    """Builds a folder's model without its weights. Sources are opened only if some weights were left in them."""
    family = metadata.model.get("family")
    if family not in BUILT_IN and not trust_code:
        raise UntrustedCode(folder, f"'{family}'")
    config = model_config(metadata.model)
    settings = None if metadata.left_in_sources else folder
    origin = Origin(metadata.sources, settings, folder, metadata.revisions, metadata.state)
    return create_model(config, load_tokenizer(folder), origin)


def read_verified(path: Path) -> Mapping[str, Tensor]:
    """The weights that a folder or a file itself holds."""
    if not (path.is_dir() or path.suffix == ".safetensors"):
        return read_torch_file(path)
    for file in safetensors_files(path):
        if _is_damaged(file):
            raise UserError(
                f"{file} is damaged: its bytes are not those that were written. Restore it, or use another checkpoint. "
                "A run's command makes its final/ again."
            )
    return read_safetensors(path)


def _is_damaged(file: Path) -> bool:
    intact = is_intact(file)
    if intact is not None:
        return not intact
    try:  # a file without a checksum of its own may have one in its checkpoint
        meta = read_json(file.parent.parent / "meta.json")
    except UserError:
        return False
    recorded = migrations.checksum_in_checkpoint(meta, f"{file.parent.name}/{file.name}")
    return recorded is not None and checksum(file) != recorded


def load_weights(model: Recogniser, stored: Mapping[str, Tensor], where: Path) -> None:
    """Gives the model every one of its weights, or raises an error."""
    weights = model.weights()
    unmatched = sorted(set(weights).symmetric_difference(stored))
    if unmatched:
        raise UserError(f"The weights in {where} are not those of its model: {some(unmatched)} are on one side only.")
    for name, weight in weights.items():
        shape = stored[name].shape
        if shape != weight.shape:
            raise UserError(f"{name} in {where} has the shape {list(shape)}, not {list(weight.shape)}.")
        assign(weight, partial(stored.__getitem__, name))
