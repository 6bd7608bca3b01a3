"""The WebSocket at /v1/realtime: audio comes in as it is spoken, and settled text goes out."""

import asyncio
import base64
import io
import json
from contextlib import suppress
from typing import Any
from uuid import uuid4

import soundfile
from starlette.websockets import WebSocket, WebSocketDisconnect

from asr_train.core.errors import UserError
from asr_train.inference.corpus import AnyStream, open_stream
from asr_train.inference.resampled import ResampledStream
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import OpenModel
from asr_train.inference.transcript import Transcript
from asr_train.serving.guard import as_refusal
from asr_train.serving.limits import Refusal
from asr_train.serving.realtime_settings import ENCODINGS, SessionSettings
from asr_train.serving.replies import usage
from asr_train.serving.service import Service
from asr_train.text.scripts import join

_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_LONGEST_IDLE = 300  # seconds


async def realtime(service: Service, socket: WebSocket) -> None:
    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    with suppress(WebSocketDisconnect), service.scheduler.turns() as opened:
        await _Session(service, opened, socket).run()


class _Recording:
    """The audio between two commits."""

    def __init__(self, stream: AnyStream, settings: SessionSettings) -> None:
        self.stream = ResampledStream(stream, settings.rate)
        self.seconds = 0.0
        self._settings = settings
        self._half_a_sample = b""

    def accept(self, raw: bytes) -> list[Transcript]:
        subtype, size = ENCODINGS[self._settings.encoding]
        raw = self._half_a_sample + raw
        whole = len(raw) - len(raw) % size
        self._half_a_sample = raw[whole:]
        if not whole:
            return []
        layout = {"format": "RAW", "subtype": subtype, "endian": "LITTLE", "channels": 1}
        samples, rate = soundfile.read(
            io.BytesIO(raw[:whole]), dtype="float32", samplerate=self._settings.rate, **layout
        )
        self.seconds += len(samples) / rate
        return self.stream.accept(samples)


class _Session:
    def __init__(self, service: Service, opened: OpenModel, socket: WebSocket) -> None:
        self._service = service
        self._opened = opened
        self._socket = socket
        self._id = _new_id("sess")
        self._settings = SessionSettings()
        self._transcriber: Transcriber
        self._recording: _Recording | None = None
        self._earlier_seconds = 0.0  # of the recordings before this one
        self._previous_item: str | None = None
        self._start_item()

    def _start_item(self) -> None:
        self._item = _new_id("item")
        self._item_start = self._seconds
        self._ended = ""  # the text of its segments that have ended
        self._sent = ""

    @property
    def _seconds(self) -> float:
        return self._earlier_seconds + (self._recording.seconds if self._recording else 0.0)

    async def run(self) -> None:
        await self._apply(self._settings, "session.created")
        while True:
            try:
                message = await asyncio.wait_for(self._socket.receive(), _LONGEST_IDLE)
            except TimeoutError:
                await self._socket.close(1000, f"Nothing has come for {_LONGEST_IDLE} s.")
                return
            if message["type"] == "websocket.disconnect":
                return
            event: dict[str, Any] = {}
            try:
                event = _parsed(message.get("text"))
                await self._handle(event)
            except WebSocketDisconnect:
                raise
            except Exception as error:
                cause = as_refusal(error).as_json()["error"] | {"event_id": event.get("event_id")}
                await self._send("error", error=cause)
                if not isinstance(error, UserError):
                    await self._socket.close(1011)
                    return

    async def _handle(self, event: dict[str, Any]) -> None:
        kind = event.get("type")
        if kind == "session.update":
            settings = self._settings.updated(event.get("session"))
            if self._recording and settings != self._settings:
                raise Refusal("Commit or clear the audio before you change the session.", "session")
            await self._apply(settings, "session.updated")
        elif kind == "input_audio_buffer.append":
            await self._append(_decoded(event.get("audio")))
        elif kind == "input_audio_buffer.commit":
            await self._commit()
        elif kind == "input_audio_buffer.clear":
            self._drop_recording()
            await self._send("input_audio_buffer.cleared")
        else:
            raise Refusal(
                "This server takes session.update, and input_audio_buffer.append, .commit and .clear.", "type"
            )

    async def _apply(self, settings: SessionSettings, reply: str) -> None:
        changes = dict(self._service.stream_settings)
        if settings.silence_ms is not None:
            changes["endpoint_ms"] = settings.silence_ms
        transcriber = await self._service.transcriber(settings.wishes)
        self._transcriber = transcriber.for_a_stream(**changes)
        self._settings = settings
        await self._send(reply, session=settings.as_json() | {"id": self._id})

    async def _append(self, raw: bytes) -> None:
        if not self._recording:
            transcriber, forward = self._opened.in_language(self._transcriber)
            self._recording = _Recording(open_stream(transcriber, forward), self._settings)
        recording = self._recording
        step = self._settings.rate  # bytes: a second at most, so that text goes out while much audio waits
        for start in range(0, len(raw), step):
            for segment in await self._service.scheduler.stream_step(recording.accept, raw[start : start + step]):
                await self._add(segment)
                if self._settings.detects_turns:
                    await self._complete()
            await self._send_text(join([self._ended, recording.stream.settled]), recording.stream.partial)

    async def _commit(self) -> None:
        if not self._recording:
            raise Refusal("There is no audio to commit.")
        for segment in await self._service.scheduler.stream_step(self._recording.stream.finish):
            await self._add(segment)
        await self._complete()
        self._drop_recording()

    def _drop_recording(self) -> None:
        self._earlier_seconds = self._seconds
        self._recording = None
        self._start_item()

    async def _add(self, segment: Transcript) -> None:
        self._ended = join([self._ended, segment.text])
        await self._send_text(self._ended, segment)

    async def _send_text(self, text: str, source: Transcript) -> None:
        """Sends what is new of the item's text, which ends with some of `source`. A delta cannot be taken back."""
        if text == self._sent or not text.startswith(self._sent):
            return
        if self._settings.detects_turns and not self._sent:
            start = source.segments[0].start if source.segments else 0.0
            moment = round(1000 * (self._earlier_seconds + start))
            await self._send_of_item("input_audio_buffer.speech_started", audio_start_ms=moment)
        await self._send_of_item(f"{_TRANSCRIPTION}.delta", content_index=0, delta=text[len(self._sent) :])
        self._sent = text

    async def _complete(self) -> None:
        if self._settings.detects_turns and self._sent:
            await self._send_of_item("input_audio_buffer.speech_stopped", audio_end_ms=round(1000 * self._seconds))
        await self._send_of_item("input_audio_buffer.committed", previous_item_id=self._previous_item)
        used = usage(self._seconds - self._item_start)
        await self._send_of_item(f"{_TRANSCRIPTION}.completed", content_index=0, transcript=self._ended, usage=used)
        self._previous_item = self._item
        self._start_item()

    async def _send_of_item(self, kind: str, **fields: Any) -> None:
        await self._send(kind, item_id=self._item, **fields)

    async def _send(self, kind: str, **fields: Any) -> None:
        await self._socket.send_text(json.dumps({"type": kind, "event_id": _new_id("event"), **fields}))


def _new_id(kind: str) -> str:
    return f"{kind}_{uuid4().hex}"


def _parsed(text: str | None) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        event = json.loads(text or "")
        if isinstance(event, dict):
            return event
    raise Refusal("An event must be a JSON object, in a text message.")


def _decoded(audio: Any) -> bytes:
    try:
        return base64.b64decode(audio, validate=True)
    except (ValueError, TypeError):
        raise Refusal("audio must be in base64.", "audio") from None
