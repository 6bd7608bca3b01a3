"""Writes audio into containers, with the timestamps that a test wants."""

from fractions import Fraction

import av
import numpy as np


def write_container(path, tracks, codec, rate=16000, default=None, video_from=None, restamp=None, options=None):
    """Each track is [frames] or [channels, frames]. `restamp` turns a packet's time in seconds into the one to store.

    With `video_from`, a second of video starts at that time.
    """
    with av.open(str(path), "w", options=options or {}) as container:
        streams = [_audio_stream(container, codec, rate, np.atleast_2d(each)) for each in tracks]
        if default is not None:
            for number, stream in enumerate(streams):
                stream.disposition = av.stream.Disposition.default.value if number == default else 0
        if video_from is not None:
            _write_video(container, video_from)
        for stream, samples in zip(streams, tracks, strict=True):
            planes = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
            frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout=stream.layout.name)
            frame.rate = rate
            frame.pts = 0
            for packet in [*stream.encode(frame), *stream.encode(None)]:
                if restamp:
                    packet.pts = round(restamp(float(packet.pts * packet.time_base)) / packet.time_base)
                    packet.dts = packet.pts
                container.mux(packet)
    return path


def _audio_stream(container, codec, rate, planes):
    return container.add_stream(codec, rate=rate, layout="mono" if len(planes) == 1 else "stereo")


def _write_video(container, start):
    stream = container.add_stream("libvpx" if container.format.name == "webm" else "mpeg4", rate=5)
    stream.width = stream.height = 16
    for number in range(5):
        frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), format="rgb24")
        frame.time_base = Fraction(1, 5)
        frame.pts = round(5 * start) + number
        container.mux(stream.encode(frame))
    container.mux(stream.encode(None))
