"""Where in a store the audio lies that a manifest's rows name. Only the first rows are looked for, as that is slow."""

from asr_train.data.formats.remote_path import RemotePath
from asr_train.data.formats.text_files import Record
from asr_train.storage import stores

_MOST_MISSES = 20


def permitted(record: Record, url: str, allow_remote: bool) -> str:
    if not allow_remote:
        raise record.error(
            f"{stores.without_secrets(url)} is a URL. If you trust this file, let it reach the network with "
            "data.allow_remote=true in training, or --allow-remote in the other commands"
        )
    why = stores.refusal(url)
    if why:
        raise record.error(why)
    return url


class RemoteSearch:
    def __init__(self, folder: RemotePath, is_audio_root: bool) -> None:
        """`folder` is the audio root, or else the manifest's."""
        self.folder = folder
        self.is_audio_root = is_audio_root
        self.misses = 0
        self.known: list[tuple[str, RemotePath]] = []  # the start of a written path, and the folder that it stands for

    def locate(self, record: Record, written: str) -> str:
        if "?" in written and (why := stores.refusal(f"{self.folder}/{written}")):
            raise record.error(why)
        for start, folder in self.known:
            if written.startswith(start):
                return str(folder / written.removeprefix(start))
        for start, folder in self._guesses(written):
            path = folder / written.removeprefix(start)
            if path.is_file():
                self.known.append((start, folder))
                return str(path)
        self.misses += 1
        if self.misses >= _MOST_MISSES and not self.known:
            raise record.error(f"there is no file at {self.folder / written}, nor any of the rows before it")
        return str(self.folder / written)

    def _guesses(self, written: str) -> list[tuple[str, RemotePath]]:
        if not self.is_audio_root:
            return [("", folder) for folder in (self.folder, *self.folder.parents)]
        parts = written.split("/")
        return [("".join(f"{part}/" for part in parts[:cut]), self.folder) for cut in range(len(parts)) if parts[cut]]
