"""Formats that are not read, each with how to turn it into one that is."""

from asr_train.core.errors import UserError
from asr_train.storage.paths import DataPath

_AS_MANIFEST = "Write its audio to files, and list them in a CSV with the columns audio and text"
_BY_DATASETS = "Load it with Hugging Face's `datasets`, and write it with to_parquet()"
_AS_CSV = "Save it as CSV in UTF-8"
_AS_SUBTITLES = "Export it as SRT, VTT or TextGrid, beside its recording"
_AS_TEXT = "Save it as plain text in UTF-8, beside its recording"
_FEATURES = "Training needs the audio that they were made from: for Kaldi, the folder with wav.scp"

_BY_SUFFIX = {
    suffix: (what, advice)
    for suffixes, what, advice in (
        (".xlsx .xls .ods .numbers", "a spreadsheet", _AS_CSV),
        (".docx .doc .odt .pdf .rtf", "a document", _AS_TEXT),
        (".trs .cha .ass .ssa .ttml .sbv .ctm", "a kind of timed transcript", _AS_SUBTITLES),
        (".zip .7z .rar", "an archive", "Unpack it, and name the folder"),
        (".zst .bz2 .xz .lz4", "compressed with something other than gzip", "Decompress it"),
        (".tfrecord .tfrecords .tfrec", "a TFRecord file", _AS_MANIFEST),
        (".h5 .hdf5", "an HDF5 file", _AS_MANIFEST),
        (".mdb .lmdb", "an LMDB database", _AS_MANIFEST),
        (".mds", "a MosaicML streaming shard", _AS_MANIFEST),
        (".db .sqlite .sqlite3", "an SQLite database", _AS_MANIFEST),
        (".orc .avro .lance", "a table other than Parquet or Arrow", _BY_DATASETS),
        (".pkl .pickle .pt .pth", "a pickle, which could run code", _AS_MANIFEST),
        (".npy .npz", "a NumPy file", _AS_MANIFEST),
        (".ark", "a Kaldi archive", "Name the folder whose wav.scp points into it"),
        (".lca", "a file of Lhotse features", _FEATURES),
    )
    for suffix in suffixes.split()
}
_BY_START = {
    b"version https://git-lfs": ("a Git LFS pointer, and not the data", "Fetch them with: git lfs pull"),
    b"PK\x03\x04": _BY_SUFFIX[".zip"],
    b"\x28\xb5\x2f\xfd": _BY_SUFFIX[".zst"],
    b"\xfd7zXZ": _BY_SUFFIX[".xz"],
    b"\x89HDF": _BY_SUFFIX[".h5"],
    b"SQLite format 3": _BY_SUFFIX[".db"],
}


def refusal(path: DataPath) -> UserError | None:
    """The error for a file that is known to be in such a format."""
    found = _identify(path)
    if found is None:
        return None
    what, advice = found
    return UserError(f"{path} is not read: it is {what}. {advice}.")


def _identify(path: DataPath) -> tuple[str, str] | None:
    if path.name == "feats.scp":
        return "a list of Kaldi features", _FEATURES
    suffix = path.suffix.lower().partition("-")[0]  # as in train.tfrecord-00000-of-00008
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    with path.open("rb") as file:
        start = file.read(32)
    for magic, found in _BY_START.items():
        if start.startswith(magic):
            return found
    return None
