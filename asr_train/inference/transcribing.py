"""Opens a model once, and transcribes corpora and clips with it. Each call brings its own decoding options."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from asr_train.audio import reading
from asr_train.audio.levels import ReadSamples, part_of
from asr_train.checkpoint.layout import find_model_and_say_which
from asr_train.core.batch import Row
from asr_train.core.errors import UserError
from asr_train.core.terminal import audio_progress
from asr_train.core.utterance import SAMPLE_RATE, AudioRef, Utterance
from asr_train.data.corpus import Corpus, warn_of, without_audio
from asr_train.data.formats.hotwords import read_hotwords
from asr_train.data.index.building import SHORTEST_SAMPLES
from asr_train.data.loading.evaluation import Batching, LongClip, clip_batches
from asr_train.data.loading.loader import read_part
from asr_train.data.loading.workers import loader_workers
from asr_train.data.sampling.requests import Topology
from asr_train.engine.frozen import for_inference
from asr_train.engine.machine import require_working_gpu, unusable_gpu
from asr_train.engine.memory import decoding_room
from asr_train.engine.precision import named_precision
from asr_train.engine.ranks import Ranks
from asr_train.inference.channels import channels_of, merged
from asr_train.inference.config import DecodingConfig, apart_for_streams, stored_decoding
from asr_train.inference.corpus import Tell, transcribe_batch, transcribe_corpus
from asr_train.inference.languages import must_detect
from asr_train.inference.methods import biased_method
from asr_train.inference.options import DecodingOptions, ModelChoice
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcript import Transcript
from asr_train.models.contract import Forward, Recogniser
from asr_train.models.deferred import deferring
from asr_train.models.families import BUILT_IN
from asr_train.models.locating import forget_branches
from asr_train.models.peft_adapters import merge_lora
from asr_train.models.store.loading import open_model
from asr_train.models.store.metadata import ModelMetadata

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenModel:
    """A model on its device. No call changes it, so it serves any number of calls with different options."""

    model: Recogniser
    metadata: ModelMetadata
    folder: Path
    forward: Forward
    device: torch.device
    room: int  # the bytes that a batch may fill
    # Opens it with other settings, for a model that has weights for each language.
    reopen: Callable[..., "OpenModel"]

    def transcriber(self, settings: Mapping[str, Any], detailed: bool = False) -> Transcriber:
        """Makes the transcriber for one call's settings. A `detailed` one also gives confidences and word times."""
        changes = dict(settings)
        language = _checked(changes.pop("language", None))
        model = self._for_language(language).model
        return Transcriber(model, self._config(changes), confidence=detailed, word_times=detailed, language=language)

    def stream_transcriber(self, settings: Mapping[str, Any]) -> Transcriber:
        """Makes a transcriber that decodes in chunks: those asked for, else the stored ones, else the usual ones."""
        if settings.get("chunk_ms") == "none":
            raise UserError("A stream is decoded in chunks. Give their size, or leave that option out.")
        others, of_streams = apart_for_streams(settings)
        return self.transcriber(others).for_a_stream(**of_streams)

    def text_language(self, transcriber: Transcriber) -> str | None:
        """The language whose rules a normaliser follows in rows that name none."""
        if self.metadata.text.language not in ("auto", None):
            return self.metadata.text.language
        return transcriber.named_language or self.model.default_language

    def batching(self, options: DecodingOptions, ranks: Ranks | None = None) -> Batching:
        on_gpu = self.device.type == "cuda"
        topology = Topology()
        if ranks:
            topology = Topology(ranks.rank, ranks.count)
        workers = options.workers
        if workers is None:
            workers = loader_workers(on_gpu)
        if options.batch_seconds:
            return Batching(options.batch_seconds, topology, workers, on_gpu)
        room = self.room
        if ranks:
            room = min(ranks.gather(room))
        return Batching(topology=topology, workers=workers, pin=on_gpu, room=room)

    def transcribe_corpus(self, corpus: Corpus, transcriber: Transcriber, batching: Batching) -> dict[int, Transcript]:
        """Returns this rank's transcripts, by row of the index. Unreadable clips are left out, with a warning."""
        transcripts: dict[int, Transcript] = {}
        for batch in self.transcribe_batches(corpus, transcriber, batching):
            transcripts |= batch
        if batching.topology.rank == 0:
            warn_of(corpus.name, without_audio(corpus), "not transcribed for ")
        return transcripts

    def transcribe_batches(
        self, corpus: Corpus, transcriber: Transcriber, batching: Batching, needed: np.ndarray | None = None
    ) -> Iterator[dict[int, Transcript]]:
        """Yields each batch's transcripts. With the mask `needed`, batches that have no such row are passed over."""
        unreadable = []
        wanted = corpus if needed is None else replace(corpus, chosen=needed)
        seconds = wanted.seconds / batching.topology.processes
        with audio_progress(seconds, is_wanted=batching.topology.rank == 0) as advance:
            for language, part in self._parts_by_weights(corpus, transcriber.language):
                own, forward = self.in_language(transcriber, language)
                for batch in transcribe_corpus(part, own, forward, batching, needed, advance=advance):
                    unreadable += batch.unreadable
                    yield batch.transcripts
        warn_of(corpus.name, unreadable, "not transcribed for ")

    def transcribe_clips(
        self,
        clips: Sequence[AudioRef | np.ndarray],
        transcriber: Transcriber,
        language: str | None = None,
        are_related: bool = True,
        tell: Tell | None = None,
    ) -> list[tuple[Transcript, float]]:
        """Returns the transcript and the seconds of each clip, which is in a file or is mono samples at 16 kHz.

        A `language` replaces the transcriber's. Related clips help to detect each other's language.
        """
        transcriber, forward = self.in_language(transcriber, language)
        batching = transcriber.fitted(Batching(room=self.room))
        transcripts: dict[int, Transcript] = {}
        try:
            opened = [_open_clip(clip, place, transcriber.language) for place, clip in enumerate(clips)]
            rows = [row for row, _ in opened]
            readers = [read for _, read in opened]
            if are_related and must_detect(transcriber.model, transcriber.language):
                transcriber = transcriber.among(list(map(LongClip, rows, readers)), forward)
            for loaded in clip_batches(rows, readers, transcriber.model, batching):
                batch = transcribe_batch(loaded, transcriber, forward, batch_seconds=batching.seconds, tell=tell)
                if batch.unreadable:
                    problem = batch.unreadable[0]
                    raise UserError(f"{problem.cause}: {problem.detail}")
                transcripts |= batch.transcripts
        except reading.AudioError as error:
            raise UserError(str(error)) from error
        return [(transcripts[row.place], row.samples / SAMPLE_RATE) for row in rows]

    def transcribe_channels(
        self, audio: AudioRef, transcriber: Transcriber, language: str | None = None
    ) -> tuple[Transcript, float]:
        """As `transcribe_clips` for one clip, with each of its channels as a speaker."""
        try:
            channels = channels_of(audio)
        except reading.AudioError as error:
            raise UserError(str(error)) from error
        found = self.transcribe_clips(channels, transcriber, language)
        by_speaker = {str(each.channel): transcript for each, (transcript, _) in zip(channels, found, strict=True)}
        return merged(by_speaker), found[0][1]

    def _for_language(self, language: str | None) -> "OpenModel":
        """This model, or the same with the weights for another language."""
        if language and self.model.settings_for_language(language):
            return self.reopen(**self.model.settings_for_language(language))
        return self

    def in_language(self, transcriber: Transcriber, language: str | None = None) -> tuple[Transcriber, Forward]:
        """For a call that names this language. Without one, the transcriber keeps its own."""
        language = _checked(language) or transcriber.language
        opened = self._for_language(language)
        if opened.model is not transcriber.model or language != transcriber.language:
            transcriber = transcriber.with_language(language, opened.model)
        return transcriber, opened.forward

    def _parts_by_weights(self, corpus: Corpus, language: str | None) -> Iterator[tuple[str | None, Corpus]]:
        """The corpus with the call's language, but apart from it the rows of each language that needs other weights."""
        others = [each for each in corpus.index.meta["languages"] if each and self.model.settings_for_language(each)]
        if language or not others:
            yield language, corpus
            return
        labels = np.array([utterance.language for utterance in corpus.index], object)
        rest = corpus.chosen.copy()
        for other in others:
            yield other, replace(corpus, chosen=corpus.chosen & (labels == other))
            rest &= labels != other
        if rest.any():
            yield None, replace(corpus, chosen=rest)

    def _config(self, settings: Mapping[str, Any]) -> DecodingConfig:
        changes = _with_hotwords_listed(settings)
        has_hotwords = changes.get("hotwords") not in (None, [], "none")
        is_greedy = "method" not in changes and self.metadata.decoding.get("method", "greedy") == "greedy"
        first_head = next(iter(self.model.named_heads()), "")
        method = biased_method(first_head)
        if has_hotwords and is_greedy and method and not self._fit_in_a_prompt(changes["hotwords"], first_head):
            logger.info("Hotwords need a beam search, so the method is %s.", method)
            changes["method"] = method
        return stored_decoding(self.metadata.decoding, self.folder, changes)

    def _fit_in_a_prompt(self, hotwords: Any, head: str) -> bool:
        if not isinstance(hotwords, list):  # which is refused later
            return False
        return self.model.named_heads()[head].has_room_for(list(map(str, hotwords)), self.model.tokenizer)


def open_for_decoding(choice: ModelChoice, **changes: Any) -> OpenModel:
    """Opens a model on its device. `changes` replaces some of its settings."""
    device = choose_device(choice.device)
    forget_branches()
    name = find_model_and_say_which(choice.name)
    precision = named_precision(choice.precision, device)
    # A model draws initial weights before the stored ones replace them.
    with torch.random.fork_rng(devices=()), deferring():
        model, metadata = open_model(name, choice.trust_code, changes, moved=choice.weights_from)
    # A user's own model may have adapters of any kind, and bf16 would round small changes away.
    if metadata.model["family"] in BUILT_IN and precision != torch.bfloat16:
        merge_lora(model)
    reopen = lru_cache(maxsize=1)(partial(open_for_decoding, choice))
    forward = for_inference(model, precision, device)
    return OpenModel(model, metadata, Path(name), forward, device, decoding_room(device), reopen)


def choose_device(name: str | torch.device) -> torch.device:
    """Returns the device for `auto`, or for any name that torch knows, such as `cuda:1`."""
    has_gpu = torch.cuda.is_available()
    obstacle = unusable_gpu()
    if name == "auto":
        if obstacle:
            logger.warning("%s. The CPU is used.", obstacle)
        name = "cuda" if has_gpu else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UserError(f"There is no device '{name}'. Choose auto, cpu or cuda.") from error
    if device.type == "cuda":
        if not has_gpu:
            raise UserError(f"device is '{name}', but torch finds no GPU. {obstacle or 'Choose auto or cpu'}.")
        require_working_gpu(device)
    return device


def require_word_times(transcriber: Transcriber, purpose: str) -> None:
    if not transcriber.timing_head:
        raise UserError(f"This model gives no times, which are needed for {purpose}. Use Whisper, CTC or a transducer.")


def _checked(language: Any) -> str | None:
    if language is None or isinstance(language, str):
        return language or None
    raise UserError(f"language is {language!r}, but must be a code or a name, such as 'en', or 'auto'.")


def _with_hotwords_listed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings with a list of phrases in the place of a file of hotwords, or of another collection."""
    listed = dict(settings)
    hotwords = listed.get("hotwords")
    if hotwords is None:
        listed.pop("hotwords", None)
    elif isinstance(hotwords, str) and hotwords != "none":
        listed["hotwords"] = read_hotwords(hotwords)
    elif isinstance(hotwords, tuple | set):
        listed["hotwords"] = sorted(hotwords)
    return listed


def _open_clip(clip: AudioRef | np.ndarray, place: int, language: str | None) -> tuple[Row, ReadSamples]:
    """Returns the clip's row, and the function that reads parts of it."""
    read: ReadSamples
    if isinstance(clip, AudioRef):
        recording = reading.measure(clip)
        _, frames = recording.span(clip)
        samples = round(frames * SAMPLE_RATE / recording.rate / clip.speed)
        row = Row(Utterance(clip.place, clip, language=language), samples, place=place)
        read = partial(read_part, row)
    else:
        row = Row(Utterance(f"clip {place}", AudioRef(""), language=language), len(clip), place=place)
        read = partial(part_of, clip)
    if row.samples < SHORTEST_SAMPLES:
        raise UserError(f"The audio of {row.utterance.id} is under 0.025 s, which is too short to transcribe.")
    return row, read
