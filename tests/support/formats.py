"""Writes one corpus in every format. Each writer takes a folder and rows, and returns the path to read."""

import csv
import gzip
import io
import json
import shutil
import tarfile
from functools import partial
from pathlib import Path

import soundfile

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


def kaldi_arks(folder, rows):
    import kaldiio

    for name, part, how in (
        ("wav", rows[:3], {}),
        ("flac", rows[3:], {"write_function": "soundfile", "write_kwargs": {"format": "flac"}}),
    ):
        clips = {f"rec-{row['id']}": soundfile.read(row["audio"], dtype="int16")[::-1] for row in part}
        kaldiio.save_ark(str(folder / f"{name}.ark"), clips, str(folder / f"{name}.list"), **how)
    places = (folder / "wav.list").read_text() + (folder / "flac.list").read_text()
    (kaldi(folder, rows) / "wav.scp").write_text(places)
    return folder


def lhotse_manifests(rows):
    import lhotse

    recordings = [lhotse.Recording.from_file(row["audio"]) for row in rows]
    texts = [
        lhotse.SupervisionSegment(r.id, r.id, 0, r.duration, text=row["text"])
        for r, row in zip(recordings, rows, strict=True)
    ]
    return lhotse.RecordingSet.from_recordings(recordings), lhotse.SupervisionSet.from_segments(texts)


def cut_set(rows):
    import lhotse

    return lhotse.CutSet.from_manifests(*lhotse_manifests(rows))


def lhotse_cuts(folder, rows):
    cut_set(rows).to_file(folder / "cuts.jsonl.gz")
    return folder / "cuts.jsonl.gz"


def lhotse_supervisions(folder, rows):
    for kind, manifest in zip(("recordings", "supervisions"), lhotse_manifests(rows), strict=True):
        manifest.to_file(folder / f"tones_{kind}_train.jsonl.gz")
    return folder / "tones_supervisions_train.jsonl.gz"


def shar(folder, rows):
    cut_set(rows).to_shar(folder, {"recording": "flac"}, shard_size=5)
    return folder


def dataset(rows, embedded=True):
    """Built from its storage, since `datasets` needs torchcodec to encode a sample."""
    import datasets

    audio = [
        {"bytes": Path(row["audio"]).read_bytes(), "path": Path(row["audio"]).name}
        if embedded
        else {"bytes": None, "path": row["audio"]}
        for row in rows
    ]
    columns = {"audio": audio, "sentence": [row["text"] for row in rows]}
    return datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio(decode=False))


def parquet(folder, rows, embedded=True):
    dataset(rows, embedded).to_parquet(folder / "train.parquet", batch_size=5)
    return folder / "train.parquet"


def saved_dataset(folder, rows):
    dataset(rows).save_to_disk(folder / "saved", num_shards=2)
    return folder / "saved"


def nemo_tarred(folder, rows):
    entries = [
        {"audio_filepath": Path(row["audio"]).name, "text": row["text"], "shard_id": n // 5}
        for n, row in enumerate(rows)
    ]
    for row, entry in zip(rows, entries, strict=True):
        with tarfile.open(folder / f"audio_{entry['shard_id']}.tar", "a") as tar:
            tar.add(row["audio"], entry["audio_filepath"])
    return write_rows(folder / "tarred_audio_manifest.json", entries)


def ljspeech(folder, rows):
    (folder / "wavs").mkdir()
    for row in rows:
        shutil.copy(row["audio"], folder / "wavs")
    (folder / "metadata.csv").write_text("".join(f"{row['id']}|1 2|{row['text']}\n" for row in rows))
    return folder / "metadata.csv"


def fairseq(folder, rows):
    clips = "".join(f"{Path(row['audio']).name}\t{soundfile.info(row['audio']).frames}\n" for row in rows)
    (folder / "train.tsv").write_text(f"{Path(rows[0]['audio']).parent}\n{clips}")
    (folder / "train.wrd").write_text("".join(f"{row['text']}\n" for row in rows))
    return folder / "train.tsv"


def wrapped_json(folder, rows):
    entries = [
        {"path": row["audio"], "segments": [{"sid": row["id"], "begin_time": 0, "text_tn": row["text"]}]}
        for row in rows
    ]
    (folder / "corpus.json").write_text(json.dumps({"dataset": "tones", "audios": entries}, indent=2))
    return folder / "corpus.json"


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
    "table": as_table(
        "train.csv", ["Utt ID", "Audio Path", "Transcript"], lambda row: [row["id"], row["audio"], row["text"]], ";"
    ),
    "coqui": as_table(
        "train.csv", ["wav_filename", "wav_filesize", "transcript"], lambda row: [row["audio"], 9, row["text"]]
    ),
    "nested_json": as_json_lines("train.jsonl", lambda row: {"audio": {"path": row["audio"]}, "sentence": row["text"]}),
    "wrapped_json": wrapped_json,
    "ljspeech": ljspeech,
    "fairseq": fairseq,
    "kaldi_arks": kaldi_arks,
    "nemo_tarred": nemo_tarred,
    "lhotse_supervisions": lhotse_supervisions,
    "shar": shar,
    "parquet": parquet,
    "parquet_of_paths": partial(parquet, embedded=False),
    "saved_dataset": saved_dataset,
}
BINARY = {"lhotse", "lhotse_supervisions", "shar", "parquet", "parquet_of_paths", "saved_dataset"}
