"""What is compared: a model that we run, an export in its own runtime, or another system's transcripts."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import asr_train
from asr_train.checkpoint.layout import find_model_and_say_which
from asr_train.core.errors import UserError, some
from asr_train.core.seeds import derive_seed
from asr_train.data.corpus import Corpus
from asr_train.data.formats.transcripts import read_transcripts
from asr_train.export.formats import FORMATS
from asr_train.export.runtimes import format_of
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.models.locating import locate

logger = logging.getLogger(__name__)

_OF_TRANSCRIPTS = (".txt", ".tsv", ".csv", ".jsonl", ".json")
_LIBRARIES = ("torch", "transformers", "onnxruntime", "ctranslate2", "sherpa-onnx", "pywhispercpp")


@dataclass(frozen=True)
class Decoder:
    """A model, or an export, with the options that reach it."""

    name: str  # as the user gave it
    model: ModelChoice  # with the folder or the commit that the name stands for
    options: DecodingOptions
    export_format: str | None = None

    @property
    def runtime(self) -> str:
        if self.export_format:
            return FORMATS[self.export_format].runtime
        return "asr_train"

    @property
    def key(self) -> int:
        """A hash of all that its transcripts and its speed depend on, apart from the audio and the machine."""
        named_files = [Path(name) for name in (self.model.name, *self.options.files)]
        settings = sorted((key, _in_order(value)) for key, value in self.options.settings.items())
        model = (self.model.name, *self.model.weights_from, self.model.device, self.model.precision)
        batching = (float(self.options.batch_seconds or 0), self.options.workers)
        return derive_seed(_code(), model, settings, batching, *map(_stamps, named_files))


@dataclass(frozen=True)
class TranscriptFile:
    name: str
    texts: dict[str, str]  # by ID

    def of(self, corpus: Corpus) -> dict[int, str]:
        return {row: self.texts[each.id] for row, each in enumerate(corpus.index) if each.id in self.texts}


def find_systems(
    names: Sequence[str], how: ModelChoice, options: DecodingOptions, corpora: Sequence[Corpus]
) -> list[Decoder | TranscriptFile]:
    """Finds what each name stands for, so that a mistake shows before anything is decoded."""
    systems = [_find(name, how, options, corpora) for name in names]
    ours = [each for each in systems if isinstance(each, Decoder) and not each.export_format]
    others = [each.name for each in systems if each not in ours]
    only_for_ours = [key for key in options.settings if key != "language"]
    if how.precision != "fp32":
        only_for_ours.append("precision")
    if how.device == "cuda":
        only_for_ours.append("device")
    if only_for_ours and not ours:
        raise UserError(f"{some(only_for_ours)} cannot act on exports or transcripts, and there is no other model.")
    if only_for_ours and others:
        logger.info("These do not act on %s: %s.", some(others), some(only_for_ours))
    if how.weights_from and len(ours) != 1:
        raise UserError("--weights-from is for one model. Put each source back, or link to it from its former place.")
    return systems


def _find(name: str, how: ModelChoice, options: DecodingOptions, corpora: Sequence[Corpus]) -> Decoder | TranscriptFile:
    path = Path(name)
    if path.is_file():
        return _transcript_file(name, corpora)
    if path.suffix.lower() in _OF_TRANSCRIPTS and not path.exists():
        raise UserError(f"There is no file of transcripts at {name}. Check the path.")
    export_format = format_of(path)
    if export_format:
        language = {key: value for key, value in options.settings.items() if key == "language"}
        return Decoder(name, ModelChoice(str(path.absolute())), DecodingOptions(language), export_format)
    source = locate(find_model_and_say_which(name), quietly=True)
    return Decoder(name, replace(how, name=source.pinned), options)


def _transcript_file(path: str, corpora: Sequence[Corpus]) -> TranscriptFile:
    (file,) = read_transcripts([path], ids=True)
    texts = {key: each.text for key, each in file.by_id.items() if each.text is not None}
    known = [utterance.id for corpus in corpora for utterance in corpus.index]
    if texts.keys().isdisjoint(known):
        raise UserError(
            f"{path} is taken for transcripts, but none of its IDs ({some(list(texts), 3)}) is in the data "
            f"({some(known, 3)}). Write each line as ID<TAB>text."
        )
    extra = sorted(texts.keys() - set(known))
    if extra:
        logger.warning("%s: %d not in the data: %s", path, len(extra), some(extra))
    return TranscriptFile(path, texts)


def _in_order(value: object) -> object:
    if isinstance(value, set):
        return sorted(value)
    return value


def _stamps(path: Path) -> list[tuple[str, int, int, int]]:
    """What changes with any file of a folder, or with a file. There is nothing for a name on the Hub."""
    stamps = []
    for file in [path, *sorted(path.rglob("[!.]*"))]:
        if file.is_file():
            status = file.stat()
            stamps.append((str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps


@cache
def _code() -> str:
    """A hash of our code and the runtimes' versions, so that a mended fault does not live on in the cache."""
    digest = hashlib.blake2b()
    for file in sorted(Path(asr_train.__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            digest.update(f"{library} {version(library)}".encode())
    return digest.hexdigest()
