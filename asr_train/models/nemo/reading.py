"""Turns a `.nemo` file into a folder of transformers, in the cache. Nothing that the file names is run or opened."""

import logging
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from asr_train.core.errors import UserError, some
from asr_train.core.seeds import derive_seed
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.models import hf
from asr_train.models.nemo import names
from asr_train.models.store.weights import read_torch_file, stream_safetensors
from asr_train.storage.files import cache_folder, locked
from asr_train.storage.writing import new_folder

logger = logging.getLogger(__name__)

_MOST_MEMBERS = 1000
_MOST_BYTES = {names.CONFIG: 4 << 20, names.WEIGHTS: 64 << 30}
_MOST_BYTES_OF_OTHERS = 64 << 20
_OF_THE_FEATURES = "preprocessor."  # a window and filters, which follow from the settings
_SECOND_HEAD = "ctc_decoder."


def stock_folder(file: Path) -> Path:
    status = file.stat()
    key = derive_seed(str(file.resolve()), status.st_size, status.st_mtime_ns)
    folder = cache_folder(None) / f"nemo-{key:016x}"
    with locked(folder.with_suffix(".lock")):
        if not folder.exists():
            try:
                _convert(file, folder)
            except (tarfile.TarError, yaml.YAMLError, EOFError, RecursionError) as error:
                raise UserError(f"{file} is damaged, or is no .nemo file: {str(error)[:200]}") from error
            except (LookupError, TypeError, AttributeError, RuntimeError) as error:
                raise UserError(f"{file} is not a FastConformer as NeMo saves one: {error!r:.200}") from error
    return folder


def _convert(file: Path, folder: Path) -> None:
    with new_folder(folder) as staged, tempfile.TemporaryDirectory(dir=staged) as scratch:
        unpacked = Path(scratch)
        _unpack(file, unpacked)
        config = yaml.safe_load((unpacked / names.CONFIG).read_bytes())
        _require_the_architecture(config, file)
        tokenizer = _tokenizer(_member(config["tokenizer"]["model_path"], unpacked, file), "joint" in config)
        try:
            weights = read_torch_file(unpacked / names.WEIGHTS, mapped=True)
        except UserError as error:
            raise UserError(str(error).replace(str(unpacked / names.WEIGHTS), f"the weights in {file}")) from error
        if any(name.startswith(_SECOND_HEAD) for name in weights):
            logger.info("%s has a CTC head beside its transducer. The transducer is used, as in NeMo.", file)
        wanted = [name for name in weights if not name.startswith((_OF_THE_FEATURES, _SECOND_HEAD))]
        renamed = {names.in_transformers(name): weights[name] for name in wanted}
        stream_safetensors(staged / "model.safetensors", renamed, renamed.__getitem__)
        with hf.quietly():
            _write_configs(config, tokenizer, staged)


def _unpack(file: Path, folder: Path) -> None:
    with tarfile.open(file) as archive:
        for number, member in enumerate(archive):
            path = PurePosixPath(member.name)
            if path.is_absolute() or ".." in path.parts or not (member.isfile() or member.isdir()):
                raise UserError(f"{file} holds {member.name!r}, which leads outside the archive. It is not opened.")
            if number > _MOST_MEMBERS or member.size > _MOST_BYTES.get(path.name, _MOST_BYTES_OF_OTHERS):
                raise UserError(f"{file} holds more than a model can need, in {member.name!r}. It is not opened.")
            if member.isfile() and (path.name in _MOST_BYTES or path.suffix == ".model"):
                source = archive.extractfile(member)
                assert source
                with (folder / path.name).open("wb") as target:
                    shutil.copyfileobj(source, target)
    missing = [name for name in _MOST_BYTES if not (folder / name).exists()]
    if missing:
        raise UserError(f"{file} has no {missing[0]}, so it is no .nemo file of a whole model.")


def _member(cited: str, unpacked: Path, file: Path) -> Path:
    name = cited.removeprefix("nemo:")
    if name != PurePosixPath(name).name or not (unpacked / name).is_file():
        raise UserError(f"{file} names the tokenizer {cited!r}, which is outside the archive. Save it again in NeMo.")
    return unpacked / name


def _require_the_architecture(config: dict[str, Any], file: Path) -> None:
    if not str(config["encoder"]["_target_"]).endswith(".ConformerEncoder") or "transf_decoder" in config:
        raise UserError(f"{file} is not a FastConformer with CTC or a transducer, and only those are read.")
    if "model_path" not in (config.get("tokenizer") or {}):
        raise UserError(f"{file} has no single SentencePiece tokenizer, and only such models are read.")
    config["encoder"].setdefault("subsampling", "striding")
    odd = []
    for section, fixed in names.FIXED.items():
        odd += [f"{section}.{key}" for key, value in fixed.items() if config[section].get(key) not in (None, value)]
    if "joint" in config:
        predictor = config["decoder"]["prednet"]
        if predictor["pred_hidden"] != config["joint"]["jointnet"]["joint_hidden"]:
            odd.append("joint.jointnet.joint_hidden")
        if config["decoder"].get("normalization_mode") or config["decoder"].get("blank_as_pad") is False:
            odd.append("decoder")
    if odd:
        raise UserError(f"{file} is not of Parakeet's architecture, and only that is read. It differs in {some(odd)}.")


def _tokenizer(model: Path, is_transducer: bool) -> Any:
    """The blank comes last. To CTC's processor it is the padding."""
    library = hf.transformers()
    from transformers.convert_slow_tokenizer import ParakeetConverter

    converter = ParakeetConverter(str(model))
    backend = converter.converted()
    if converter.proto.trainer_spec.model_type == converter.proto.trainer_spec.UNIGRAM:
        from tokenizers.models import Unigram

        backend.model = Unigram(converter.vocab(converter.proto), converter.proto.trainer_spec.unk_id)
    unknown = converter.proto.trainer_spec.unk_piece
    tokenizer = library.ParakeetTokenizer(tokenizer_object=backend, unk_token=unknown)
    tokenizer.add_special_tokens({"pad_token": "<blank>"})
    if is_transducer:
        tokenizer.pad_token = unknown
    return tokenizer


def _write_configs(config: dict[str, Any], tokenizer: Any, folder: Path) -> None:
    library = hf.transformers()
    blank = len(tokenizer) - 1
    common = {"encoder_config": _encoder_config(config["encoder"]), "vocab_size": blank + 1}
    features = config["preprocessor"]
    window = round(features.get("window_size", 0.02) * SAMPLE_RATE)
    extractor = library.ParakeetFeatureExtractor(
        feature_size=config["encoder"]["feat_in"],
        hop_length=round(features.get("window_stride", 0.01) * SAMPLE_RATE),
        n_fft=features.get("n_fft") or 1 << (window - 1).bit_length(),
        win_length=window,
        preemphasis=features.get("preemph", 0.97),
    )
    if "joint" not in config:
        library.ParakeetCTCConfig(pad_token_id=blank, architectures=["ParakeetForCTC"], **common).save_pretrained(
            folder
        )
        library.ParakeetProcessor(extractor, tokenizer, decoder_type="ctc").save_pretrained(folder)
        return
    decoding = config.get("decoding") or {}
    durations = list(decoding.get("durations") or ()) if config["joint"].get("num_extra_outputs") else []
    kind = "tdt" if durations else "rnnt"
    transducer = {
        "blank_token_id": blank,
        "pad_token_id": tokenizer.pad_token_id,
        "decoder_hidden_size": config["decoder"]["prednet"]["pred_hidden"],
        "num_decoder_layers": config["decoder"]["prednet"]["pred_rnn_layers"],
        "hidden_act": config["joint"]["jointnet"]["activation"],
        "max_symbols_per_step": (decoding.get("greedy") or {}).get("max_symbols") or 10,
    }
    if durations:
        transducer["durations"] = durations
    library.AutoConfig.for_model(f"parakeet_{kind}", **common, **transducer).save_pretrained(folder)
    suppressed = list(range(blank + 1, blank + 1 + len(durations))) or None
    generation = {
        "decoder_start_token_id": blank,
        "pad_token_id": tokenizer.pad_token_id,
        "suppress_tokens": suppressed,
    }
    library.GenerationConfig(**generation).save_pretrained(folder)
    library.ParakeetProcessor(extractor, tokenizer, decoder_type=kind).save_pretrained(folder)


def _encoder_config(encoder: dict[str, Any]) -> dict[str, Any]:
    config = {stock: encoder.get(key, default) for key, (default, stock) in names.ENCODER.items()}
    if not all(isinstance(value, int | float) for value in config.values()):
        raise TypeError("one of the encoder's sizes is no number")
    width = int(encoder["d_model"])
    if config["subsampling_conv_channels"] == -1:
        config["subsampling_conv_channels"] = width
    config["intermediate_size"] = width * int(encoder.get("ff_expansion_factor", 4))
    config["convolution_bias"] = config["attention_bias"]
    config["activation_dropout"] = config["dropout"]
    return config
