"""Lhotse cuts. Each supervision is an utterance."""

from collections.abc import Iterator
from typing import Any

from asr_train.core.utterance import AudioRef, Utterance
from asr_train.data.manifests.source import Source
from asr_train.data.manifests.text_files import Record

_WRITE_AUDIO = "Write the audio with CutSet.save_audios() and use the cuts that it returns"


def recognises(source: Source) -> bool:
    return not source.json_keys.isdisjoint({"supervisions", "tracks", "sources", "recording_id"})


def read(source: Source) -> Iterator[Utterance]:
    for cut in source.json_records():
        recording = _recording(cut)
        start, duration = cut.number("start") or 0.0, cut.number("duration")
        supervisions = cut.records("supervisions")
        if not supervisions:
            audio = _audio(source, recording, cut.values.get("channel"), start, duration)
            yield Utterance(cut.required("id"), audio, stated_duration=duration)
        for supervision in supervisions:
            offset, length = supervision.values.get("start", 0), supervision.number("duration")
            # A supervision may begin before its cut. Its text covers all of it, so the recording's audio is used.
            if not isinstance(offset, int | float) or not start + offset > -1e-3:
                raise cut.error(f"the supervision '{supervision.required('id')}' starts outside its recording")
            channels = supervision.values.get("channel", cut.values.get("channel"))
            yield Utterance(
                supervision.required("id"),
                _audio(source, recording, channels, max(0.0, start + offset), length),
                supervision.text("text"),
                supervision.label("speaker"),
                supervision.label("language"),
                stated_duration=length,
            )


def _recording(cut: Record) -> Record:
    if "sources" in cut.values or "recording_id" in cut.values:
        raise cut.error(
            "these are Lhotse recordings or supervisions, not cuts. "
            "Join them with: lhotse cut simple -r RECORDINGS -s SUPERVISIONS cuts.jsonl.gz"
        )
    if (kind := cut.label("type")) in ("MixedCut", "PaddingCut"):
        raise cut.error(f"a {kind} has no audio file of its own. {_WRITE_AUDIO}")
    if not cut.values.get("recording"):
        raise cut.error("the cut has features but no recording, and training needs the audio")
    recording = cut.nested(cut.values["recording"])
    # All audio is resampled to 16 kHz anyway.
    if changes := [name for each in recording.records("transforms") if (name := each.required("name")) != "Resample"]:
        raise cut.error(f"the recording has transforms ({', '.join(changes)}), which are not applied. {_WRITE_AUDIO}")
    return recording


def _audio(source: Source, recording: Record, channels: Any, start: float, duration: float | None) -> AudioRef:
    wanted = channels if isinstance(channels, list) else [channels or 0]
    for entry in recording.records("sources"):
        held = entry.values.get("channels")
        if isinstance(held, list) and (wanted == held or (len(wanted) == 1 and wanted[0] in held)):
            kind = entry.required("type")
            if kind not in ("file", "command", "url"):
                raise recording.error(f"audio of type '{kind}' cannot be read. {_WRITE_AUDIO}")
            written = entry.required("source") + (" |" if kind == "command" else "")
            audio = source.audio(recording, written, start, duration)
            return audio if wanted == held else audio._replace(channel=held.index(wanted[0]))
    raise recording.error(f"the channels {wanted} are neither one channel nor one whole file. {_WRITE_AUDIO}")
