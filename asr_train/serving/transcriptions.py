"""POST /v1/audio/transcriptions"""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import IO, Any, NamedTuple

from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from asr_train.core.errors import suggest
from asr_train.core.utterance import SAMPLE_RATE
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import require_word_times
from asr_train.inference.transcript import Transcript
from asr_train.serving import replies
from asr_train.serving.guard import as_refusal, as_response
from asr_train.serving.limits import Refusal
from asr_train.serving.service import Service
from asr_train.serving.uploads import temporary_upload
from asr_train.serving.wishes import Wishes, one_language
from asr_train.text.scripts import join

_CHOICES = {
    "response_format": replies.FORMATS,
    "timestamp_granularities": ("segment", "word"),
    "stream": ("true", "false"),
    "chunking_strategy": ("auto",),
}
_FIELDS = ("file", "model", "language", "languages", "prompt", "keywords", "temperature", *_CHOICES)
_MOST_FIELDS = 1100

Heard = tuple[Transcript, float]  # with the seconds of its audio


class _Order(NamedTuple):
    file: IO[bytes]
    wishes: Wishes
    format: str
    with_words: bool
    is_streamed: bool


class Transcriptions:
    """An ASGI endpoint, so that the upload stays open until the last event is sent."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with suppress(ClientDisconnect):
            async with request.form(max_files=1, max_fields=_MOST_FIELDS) as form:
                answering = asyncio.create_task(self._answer(_read_order(form), scope, send))
                leaving = asyncio.ensure_future(receive())  # after the body, only the client's leaving can come
                try:
                    await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    leaving.cancel()
                    answering.cancel()
                    await asyncio.wait([answering])

    async def _answer(self, order: _Order, scope: Scope, send: Send) -> None:
        texts: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def tell(text: str) -> None:
            loop.call_soon_threadsafe(texts.put_nowait, text)

        hearing = asyncio.create_task(self._hear(order, tell if order.is_streamed else None))
        hearing.add_done_callback(lambda _: texts.put_nowait(None))
        try:
            first = await texts.get()  # a refusal comes before any text, and so gets its status
            response: Response
            if first is None:
                hearing.result()
            if order.is_streamed:
                response = StreamingResponse(_events(first, texts, hearing), media_type="text/event-stream")
            else:
                tokenizer = self._service.opened.model.tokenizer
                arguments = (*hearing.result(), order.format, order.with_words, tokenizer)
                response = await asyncio.to_thread(replies.reply, *arguments)
        except Exception as error:
            response = as_response(as_refusal(error))
        except asyncio.CancelledError:
            hearing.cancel()
            raise
        try:
            await response(scope, asyncio.Future, send)  # our caller watches for the client's leaving
        finally:
            hearing.cancel()

    async def _hear(self, order: _Order, tell: Callable[[str], Any] | None) -> Heard:
        service = self._service
        transcriber = await service.transcriber(order.wishes)
        _require_times(transcriber, order)
        with temporary_upload() as upload:
            samples = await asyncio.to_thread(upload.read, order.file, service.limits)
            audio = upload.audio
            if order.format == "diarized_json":
                run = service.scheduler.long_work if samples is None else service.scheduler.short_work
                return await run(lambda opened: opened.transcribe_channels(audio, transcriber))
            if samples is None:
                found = await service.scheduler.long_work(
                    lambda opened: opened.transcribe_clips([audio], transcriber, tell=tell)
                )
                return found[0]
        return await service.scheduler.short_clip(samples, order.wishes, transcriber), len(samples) / SAMPLE_RATE


def _read_order(form: FormData) -> _Order:
    fields: dict[str, list[str]] = {}
    for key, value in form.multi_items():
        name = key.removesuffix("[]")
        if name not in _FIELDS:
            raise Refusal(f"This server does not take '{name:.40}'. {suggest(name[:40], _FIELDS)}", name[:40])
        if name in _CHOICES and isinstance(value, str):
            value = value.lower()
        if name in _CHOICES and value not in _CHOICES[name]:
            raise Refusal(f"{name} must be one of: {', '.join(_CHOICES[name])}.", name)
        if isinstance(value, str) and value:
            fields.setdefault(name, []).append(value)

    def last(name: str, default: str = "") -> str:
        return fields.get(name, [default])[-1]

    file = form.get("file")
    if not isinstance(file, UploadFile):
        raise Refusal("Upload the audio as `file`, in a multipart form. No path or URL is opened.", "file")
    if last("temperature", "0").strip("0."):
        raise Refusal("This server does not sample. Leave temperature out, or set it to 0.", "temperature")
    format = last("response_format", "json")
    if "timestamp_granularities" in fields and format != "verbose_json":
        raise Refusal("Times need response_format=verbose_json.", "timestamp_granularities")
    is_streamed = last("stream") == "true"
    if is_streamed and format not in ("json", "text", "diarized_json"):
        raise Refusal(f"{format} cannot be streamed. Choose json, text or diarized_json.", "stream")
    language = one_language(last("language"), fields.get("languages", []))
    wishes = Wishes(language, last("prompt"), tuple(fields.get("keywords", ())), format not in ("json", "text"))
    return _Order(file.file, wishes, format, "word" in fields.get("timestamp_granularities", ()), is_streamed)


def _require_times(transcriber: Transcriber, order: _Order) -> None:
    if order.with_words or order.format in ("srt", "vtt", "diarized_json"):
        require_word_times(transcriber, order.format)


async def _events(
    text: str | None, texts: asyncio.Queue[str | None], hearing: asyncio.Task[Heard]
) -> AsyncIterator[str]:
    sent = ""
    while text is not None:
        longer = join([sent, text])
        if longer != sent:
            yield _event({"type": "transcript.text.delta", "delta": longer[len(sent) :]})
        sent = longer
        text = await texts.get()
    try:
        transcript, _ = hearing.result()
    except Exception as error:
        yield _event(as_refusal(error).as_json())
        return
    if transcript.text and not sent:
        yield _event({"type": "transcript.text.delta", "delta": transcript.text})
    for turn in replies.turns(transcript):
        yield _event(turn)
    yield _event({"type": "transcript.text.done", "text": transcript.text})


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
