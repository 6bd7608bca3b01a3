"""Writes one corpus in every format. Each writer takes a folder and rows, and returns the path to read."""

import csv
import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

from tests.support.corpora import write_rows


def as_json_lines(name, convert):
    return lambda folder, rows: write_rows(folder / name, [convert(row) for row in rows])


def as_table(name, header, convert, separator=","):
    def write(folder, rows):
        with (folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator, lineterminator="\n").writerows([header, *map(convert, rows)])
        return folder / name

    return write


def chat(row):
    question = {"role": "user", "content": f"Transcribe:<|startofspeech|>!{row['audio']}<|endofspeech|>"}
    return {
        "messages": [{"role": "system", "content": "Help."}, question, {"role": "assistant", "content": row["text"]}]
    }


def kaldi(folder, rows):
    (folder / "wav.scp").write_text("".join(f"rec-{row['id']} {row['audio']}\n" for row in rows))
    (folder / "segments").write_text("".join(f"{row['id']}\trec-{row['id']} 0 -1\n" for row in rows))
    (folder / "text").write_text("".join(f"{row['id']}  {row['text']}\n" for row in reversed(rows)))
    return folder


def lhotse_cuts(folder, rows):
    import lhotse

    recordings = [lhotse.Recording.from_file(row["audio"]) for row in rows]
    texts = [
        lhotse.SupervisionSegment(r.id, r.id, 0, r.duration, text=row["text"])
        for r, row in zip(recordings, rows, strict=True)
    ]
    manifests = lhotse.RecordingSet.from_recordings(recordings), lhotse.SupervisionSet.from_segments(texts)
    lhotse.CutSet.from_manifests(*manifests).to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz"


def wenet_shards(folder, rows):
    for number, part in enumerate((rows[:5], rows[5:])):
        with tarfile.open(folder / f"{number}.tar", "w") as tar:
            for row in part:
                member = tarfile.TarInfo(f"{row['id']}.txt")
                member.size = len(row["text"].encode())
                tar.addfile(member, io.BytesIO(row["text"].encode()))
                tar.add(row["audio"], f"{row['id']}.flac")
    (folder / "data.list").write_text("0.tar\n1.tar\n")
    return folder / "data.list"


def funasr_list(folder, rows):
    WRITERS["funasr"](folder, rows[:5]).rename(folder / "first.jsonl")
    (folder / "second.jsonl.gz").write_bytes(gzip.compress(WRITERS["funasr"](folder, rows[5:]).read_bytes()))
    (folder / "all.txt").write_text("first.jsonl\nsecond.jsonl.gz\n")
    return folder / "all.txt"


def commonvoice(folder, rows):
    (folder / "clips").mkdir()
    for row in rows:
        shutil.copy(row["audio"], folder / "clips")
    return as_table(
        "train.tsv", ["path", "sentence", "age"], lambda row: [Path(row["audio"]).name, row["text"], ""], "\t"
    )(folder, rows)


def librispeech(folder, rows):
    for row in rows:
        chapter = folder / row["speaker"] / "0"
        chapter.mkdir(parents=True, exist_ok=True)
        shutil.copy(row["audio"], chapter)
        with (chapter / f"{row['speaker']}-0.trans.txt").open("a") as file:
            file.write(f"{row['id']} {row['text']}\n")
    return folder


def speechbrain_json(folder, rows):
    entries = {row["id"]: {"wav": row["audio"], "wrd": row["text"]} for row in rows}
    (folder / "train.json").write_text(json.dumps(entries, indent=2))
    return folder / "train.json"


def funasr(row):
    return {"key": row["id"], "source": row["audio"], "source_len": 90, "target": row["text"]}


WRITERS = {
    "asr_train": as_json_lines("train.jsonl", dict),
    "funasr": as_json_lines("train.jsonl", funasr),
    "sensevoice": as_json_lines("train.jsonl", lambda row: funasr(row) | {"text_language": "<|en|>"}),
    "funasr_chat": as_json_lines("train.jsonl", chat),
    "funasr_list": funasr_list,
    "wenet": as_json_lines("data.list", lambda row: {"key": row["id"], "wav": row["audio"], "txt": row["text"]}),
    "wenet_shards": wenet_shards,
    "nemo": as_json_lines(
        "train.json", lambda row: {"audio_filepath": row["audio"], "duration": 9, "text": row["text"]}
    ),
    "kaldi": kaldi,
    "lhotse": lhotse_cuts,
    "commonvoice": commonvoice,
    "audio_folder_csv": as_table(
        "metadata.csv", ["file_name", "transcription"], lambda row: [row["audio"], row["text"]]
    ),
    "audio_folder_jsonl": as_json_lines("metadata.jsonl", lambda row: {"file_name": row["audio"], "text": row["text"]}),
    "librispeech": librispeech,
    "speechbrain_csv": as_table("train.csv", ["ID", "wav", "wrd"], lambda row: [row["id"], row["audio"], row["text"]]),
    "speechbrain_json": speechbrain_json,
}
