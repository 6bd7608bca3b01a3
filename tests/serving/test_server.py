"""`asr-train serve`, as OpenAI's own client and a browser use it."""

import base64
import http.client
import io
import random
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
import soundfile
import soxr
import websockets
from playwright.sync_api import expect, sync_playwright

from asr_train import api
from asr_train.export.proof import own_speech
from tests.serving.conftest import KEY, openai, serving
from tests.support.corpora import pause, read_rows, speak
from tests.support.harness import command, finish

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("serving")]
TRANSCRIPTION = "conversation.item.input_audio_transcription"


@pytest.fixture(scope="module")
def whisper():
    return api.load("openai/whisper-tiny")


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    folder, clips = tmp_path_factory.mktemp("speech"), own_speech()
    soundfile.write(folder / "short.wav", clips[0], 16000)
    spaced = [np.concatenate([clip, pause(3.5)]) for clip in clips]
    soundfile.write(folder / "two.wav", np.concatenate([spaced[0], clips[1]]), 16000)
    soundfile.write(folder / "long.wav", np.concatenate(spaced * 2), 16000)
    soundfile.write(folder / "longer.flac", np.concatenate(spaced * 40), 16000)
    return folder


def create(server, file, **options):
    return server.client.audio.transcriptions.create(file=file, model="any", **options)


def wav(samples, rate=16000, format="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format)
    return file.getvalue()


def raw_request(server, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=30)
    connection.request(method, path, body, {key.replace("_", "-"): value for key, value in headers.items()})
    response = connection.getresponse()
    return response.status, response.read().decode()


def begin_upload(server, content, missing=0):
    """An open connection with a request on it, but for its last bytes."""
    body = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n' + content + b"\r\n--x--\r\n"
    head = f"POST /v1/audio/transcriptions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    head += f"Content-Type: multipart/form-data; boundary=x\r\nContent-Length: {len(body)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", urlsplit(server.url).port))
    connection.sendall(head.encode() + body[: len(body) - missing])
    return connection


def uploads(server):
    return list(server.scratch.glob("asr-train-*"))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_each_format_has_what_transcribe_gives(whisper_server, whisper, speech):
    file, server = speech / "short.wav", whisper_server
    ours = whisper.recognise(file)
    assert len(ours.text.split()) > 5
    assert create(server, file, temperature=0).text == ours.text
    assert create(server, file, response_format="text") == f"{ours.text}\n"
    for kind in ("srt", "vtt"):
        assert create(server, file, response_format=kind) == ours.subtitles(kind)
    verbose = create(server, file, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    openai.types.audio.TranscriptionVerbose.model_validate(verbose.to_dict())
    assert (verbose.language, verbose.duration) == ("english", ours.seconds)
    assert [(each.word, each.start, each.end) for each in verbose.words] == [each[:3] for each in ours.words]
    assert [(each.start, each.end, each.text) for each in verbose.segments] == ours.segments
    diarized = create(server, file, response_format="diarized_json", chunking_strategy="auto")
    assert (diarized.text, diarized.segments[0].speaker) == (ours.text, "0")
    assert [each.id for each in server.client.models.list()] == ["whisper-tiny"]


def test_language_and_prompt_reach_the_model_and_no_other_request(whisper_server, whisper, speech):
    file, prompt = speech / "short.wav", "so they wrote it all in small letters and never stopped"
    wishes = [{}, {"language": "zh"}, {"prompt": prompt}, {"prompt": "A long start. " * 200}, {}]
    with ThreadPoolExecutor(5) as pool:
        texts = list(pool.map(lambda options: create(whisper_server, file, **options).text, wishes))
    assert texts[0] == texts[4] == whisper.transcribe(file)
    assert texts[1] == whisper.transcribe(file, language="zh") != texts[0]
    assert texts[2] == whisper.recognise(file, hotwords=[prompt]).text != texts[0]


def test_a_long_file_is_streamed_in_parts(whisper_server, whisper, speech):
    *deltas, done = create(whisper_server, speech / "long.wav", stream=True)
    assert len(deltas) == 6
    assert "".join(each.delta for each in deltas) == done.text == whisper.transcribe(speech / "long.wav")


def test_a_long_file_holds_up_no_short_one_and_stops_when_its_client_leaves(whisper_server, speech):
    with begin_upload(whisper_server, (speech / "longer.flac").read_bytes()):
        wait_until(lambda: uploads(whisper_server))
        for _ in range(2):
            assert create(whisper_server, speech / "short.wav").text
        assert uploads(whisper_server), "the long file was to be running still"
    process = psutil.Process(whisper_server.process.pid)
    before = sum(process.cpu_times()[:2])
    wait_until(lambda: not uploads(whisper_server) and process.cpu_percent(0.5) < 3)
    assert sum(process.cpu_times()[:2]) - before < 12  # of about a minute


def talk(server, raw, format, **settings):
    """The events of a session that is sent this audio, in pieces that split samples."""
    with server.client.realtime.connect(extra_query={"intent": "transcription"}) as session:
        session.session.update(session={"type": "transcription", "audio": {"input": {"format": format, **settings}}})
        for start in range(0, len(raw), 4801):
            session.input_audio_buffer.append(audio=base64.b64encode(raw[start : start + 4801]).decode())
        session.input_audio_buffer.commit()
        session.input_audio_buffer.clear()
        events = []
        for event in session:
            assert event.type != "error", event
            events.append(event)
            if event.type == "input_audio_buffer.cleared":
                return events


def test_the_websocket_gives_what_a_stream_gives(whisper_server, whisper, speech):
    samples = (soxr.resample(soundfile.read(speech / "two.wav")[0], 16000, 24000) * 30000).astype("<i2")
    stream = whisper.stream(sample_rate=24000)
    stream.accept(samples / np.float32(32768))
    stream.finish()
    usual = {"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": 300}
    events = talk(whisper_server, samples.tobytes(), {"type": "audio/pcm", "rate": 24000}, turn_detection=usual)
    assert [each.type for each in events[:2]] == ["session.created", "session.updated"]
    items = [each for each in events if each.type == f"{TRANSCRIPTION}.completed"]
    assert [each.transcript for each in items] == [each.text for each in stream.segments]
    assert len(items) == 2
    for item in items:
        deltas = [each.delta for each in events if each.type.endswith("delta") and each.item_id == item.item_id]
        assert len(deltas) > 1
        assert "".join(deltas) == item.transcript


def test_the_page_shows_the_transcript_of_a_file_and_of_a_microphone(whisper_server, whisper, speech):
    chromium = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("there is no chromium")
    fake = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    fake.append(f"--use-file-for-fake-audio-capture={speech / 'short.wav'}")
    home, requests, faults = whisper_server.url.removesuffix("v1"), [], []
    text = whisper.transcribe(speech / "short.wav")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", *fake]).new_page()
        page.on("request", lambda request: requests.append(request.url.removeprefix("blob:")))
        page.on("pageerror", faults.append)
        page.goto(home)
        page.fill("#key", KEY)
        page.press("#key", "Tab")
        expect(page.locator("h1")).to_have_text("Try whisper-tiny")
        page.set_input_files("#file", speech / "short.wav")
        expect(page.locator("#status")).to_contain_text("Done", timeout=60_000)
        assert " ".join(page.locator("td:last-child").all_inner_texts()) == text
        assert page.locator("td").first.inner_text().startswith("0:00.")
        page.fill("#language", "en")
        page.click("#speak")
        expect(page.locator("#status")).to_contain_text("Listening", timeout=60_000)
        expect(page.locator("#transcript")).to_contain_text(max(text.split()[:-1], key=len), timeout=90_000)
        page.click("#speak")
        expect(page.locator("#status")).to_have_text("Done.", timeout=120_000)
    assert not faults
    assert all(each.startswith((home, "data:")) for each in requests)


def test_refusals_name_their_cause_in_the_protocols_shape(whisper_server, speech):
    file, server = speech / "short.wav", whisper_server
    for content, options, status, field in [
        (b"", {}, 400, "file"),
        (b"no audio" * 99, {}, 400, "file"),
        (f"#EXTM3U\n#EXTINF:1,\n{file}\n".encode(), {}, 400, "file"),
        (wav(np.zeros(100)), {}, 400, "file"),
        (wav(np.zeros(21 * 60 * 8000, np.int16), 8000, "FLAC"), {}, 413, "file"),
        (file, {"language": "klingon"}, 400, "language"),
        (file, {"temperature": 0.5}, 400, "temperature"),
        (file, {"response_format": "pdf"}, 400, "response_format"),
        (file, {"response_format": "srt", "stream": True}, 400, "stream"),
        (file, {"include": ["logprobs"]}, 400, "include"),
    ]:
        with pytest.raises(openai.APIStatusError) as refused:
            create(server, content, **options)
        assert (refused.value.status_code, refused.value.param) == (status, field)
        assert str(server.scratch) not in refused.value.message
    stranger = server.client.with_options(api_key="sk-wrong")
    with pytest.raises(openai.AuthenticationError):
        stranger.models.list()
    with pytest.raises(websockets.InvalidStatus, match="401"), stranger.realtime.connect():
        pass
    form = {"Content_Type": "application/x-www-form-urlencoded", "Authorization": f"Bearer {KEY}"}
    status, said = raw_request(server, "POST", "/v1/audio/transcriptions", f"file={file}", **form)
    assert (status, "No path or URL" in said) == (400, True)
    assert raw_request(server, "GET", "/health")[0] == 200
    with server.client.realtime.connect() as session:
        session.recv()
        for part in ({"language": "de"}, {"prompt": "Hi."}):
            session.session.update(session={"type": "transcription", "audio": {"input": {"transcription": part}}})
            assert session.recv().session.audio.input.transcription.language == "de"
        for event in ({"type": "response.create"}, {"type": "input_audio_buffer.append", "audio": "?"}):
            session.send(event)
            assert session.recv().error.type == "invalid_request_error"


def test_another_address_needs_a_key(trained, monkeypatch):
    monkeypatch.delenv("ASR_TRAIN_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", None)  # should the guard fail, nothing is opened
    command("serve", trained.folder, "--host=0.0.0.0").refused("ASR_TRAIN_API_KEY")


def test_limits_origins_a_crowd_and_a_signal(streaming, valid_set, tmp_path):
    files = [valid_set.parent / row["audio"] for row in read_rows(valid_set)]
    expected = dict(zip(files, api.load(streaming.folder).transcribe(files), strict=True))
    with serving(streaming.folder, tmp_path, "--max-megabytes=0.5", "--max-requests=12") as server:
        assert raw_request(server, "GET", "/v1/models", Origin="http://elsewhere.test")[0] == 403
        assert raw_request(server, "GET", "/", Host="elsewhere.test", Origin="http://elsewhere.test")[0] == 403
        foreign = server.client.realtime.connect(extra_headers={"Origin": "http://elsewhere.test"})
        with pytest.raises(websockets.InvalidStatus, match="403"), foreign:
            pass
        form = {"Content_Type": "application/x-www-form-urlencoded"}
        assert raw_request(server, "POST", "/v1/audio/transcriptions", iter([b"a=" + b"b" * 510_000]), **form)[0] == 413

        phone = wav(soxr.resample(speak("ab ba"), 16000, 8000), 8000)
        law = io.BytesIO()
        soundfile.write(law, soundfile.read(io.BytesIO(phone))[0], 8000, "ULAW", format="RAW")
        events = talk(server, law.getvalue(), {"type": "audio/pcmu"}, turn_detection=None)
        assert events[-2].transcript.startswith("ab")

        def one_of_a_crowd(seed):
            draw = random.Random(seed)
            file, kind = draw.choice(files), draw.choice(["good"] * 4 + ["damaged", "empty", "oversized", "abandoned"])
            if kind == "good":
                assert create(server, file).text == expected[file]
            elif kind == "abandoned":
                begin_upload(server, file.read_bytes(), missing=draw.choice([0, 500])).close()
            else:
                with pytest.raises(openai.APIStatusError, match="413" if kind == "oversized" else "400"):
                    create(server, draw.randbytes({"damaged": 999, "empty": 0, "oversized": 510_000}[kind]))

        sizes = []
        for start in (0, 500):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(one_of_a_crowd, range(start, start + 500)))
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
        assert sizes[1] < 1.05 * sizes[0]
        wait_until(lambda: not uploads(server))

        unfinished = [begin_upload(server, files[0].read_bytes(), missing=2) for _ in range(12)]
        wait_until(lambda: raw_request(server, "GET", "/v1/models")[0] == 429)
        server.process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        for connection in unfinished:
            with connection:
                connection.sendall(b"\r\n")
                assert f'"text":"{expected[files[0]]}"'.encode() in connection.makefile("rb").read()
        outcome = finish(server.process)
    assert outcome.out == ""
    assert len(outcome.err.splitlines()) <= 2, outcome.err
