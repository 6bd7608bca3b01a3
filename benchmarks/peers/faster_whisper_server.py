"""A plain transcription server around faster-whisper, greedy and in fp32, on a free port of loopback."""

import socket
import sys

import psutil
import uvicorn
from faster_whisper import WhisperModel
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

model = WhisperModel(sys.argv[1], "cpu", compute_type="float32", cpu_threads=1, num_workers=psutil.cpu_count())


def text_of(file: object, language: str) -> str:
    segments, _ = model.transcribe(file, language, beam_size=1, temperature=0, without_timestamps=True)
    return "".join(segment.text for segment in segments)


async def transcriptions(request: Request) -> JSONResponse:
    async with request.form() as form:
        return JSONResponse({"text": await run_in_threadpool(text_of, form["file"].file, form["language"])})


listening = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listening.getsockname()[1]}/v1", flush=True)
app = Starlette(routes=[Route("/v1/audio/transcriptions", transcriptions, methods=["POST"])])
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listening])
