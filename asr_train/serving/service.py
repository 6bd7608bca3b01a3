"""What the endpoints of one server share."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from asr_train.inference.config import apart_for_streams
from asr_train.inference.transcriber import Transcriber
from asr_train.inference.transcribing import OpenModel
from asr_train.serving.limits import Limits
from asr_train.serving.scheduler import Scheduler
from asr_train.serving.wishes import Wishes, transcriber_for


class Service:
    def __init__(
        self, name: str, opened: OpenModel, settings: Mapping[str, Any], limits: Limits, model_thread: Executor
    ) -> None:
        """A chunk size and an endpoint among the `settings` are for the WebSocket alone."""
        self.name = name
        self.opened = opened
        self.limits = limits
        self.scheduler = Scheduler(opened, limits.max_streams, model_thread)
        others, self.stream_settings = apart_for_streams(settings)
        self._usual = opened.transcriber(others)
        self._usual.for_a_stream(**self.stream_settings)  # to refuse now what it would refuse later

    async def transcriber(self, wishes: Wishes) -> Transcriber:
        if wishes == Wishes():
            return self._usual
        return await asyncio.to_thread(transcriber_for, self.opened, self._usual, wishes)
