"""Finds a pretrained model in a folder or on the Hugging Face Hub, at one commit. Nothing here imports torch."""

import logging
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from asr_train.core.errors import UserError, import_extra
from asr_train.storage.local_paths import is_label

logger = logging.getLogger(__name__)

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"


class Source(NamedTuple):
    name: str  # an absolute path, or a Hub name
    commit: str | None = None  # None for a folder
    offline: bool = False
    nemo_file: str | None = None  # of which the folder is our copy

    @property
    def options(self) -> dict[str, Any]:
        """The options of `from_pretrained` with which every file comes from the same commit."""
        if self.commit:
            return {"revision": self.commit, "local_files_only": self.offline}
        return {}

    @property
    def given(self) -> str:
        """What the user knows it by."""
        return self.nemo_file or self.name

    @property
    def pinned(self) -> str:
        if self.commit:
            return f"{self.name}@{self.commit}"
        return self.given

    def file(self, name: str) -> Path | None:
        """The path of one of its files, which is downloaded if need be. None if it has no such file."""
        if not self.commit:
            path = Path(self.name, name)
            if path.is_file():
                return path
            return None
        client = import_extra("huggingface_hub", "pretrained")
        with suppress(client.errors.EntryNotFoundError):
            return Path(client.hf_hub_download(self.name, name, **self.options))
        return None


def locate(name: str, revision: str | None = None, recorded: str | None = None, quietly: bool = False) -> Source:
    """Finds a folder, a Hub name, or NAME@REVISION. A revision is a commit, a tag or a branch.

    `recorded` is the commit that those stood for when a run or model was made.
    """
    if is_label(name):
        raise UserError(
            "The starting model came from a local folder, and does not say where that was. "
            "Name that model with model.pretrained=PATH, or a speech LLM's encoder with model.encoder=PATH."
        )
    if Path(name).exists():
        if revision:
            raise UserError(f"The revision {revision} is for a Hugging Face name, but {name} is a folder. Remove it.")
        return _on_the_disk(Path(name).absolute())
    name, _, in_name = name.partition("@")
    if in_name and revision not in (None, in_name):
        raise UserError(f"{name} is given two revisions, {in_name} and {revision}. Keep one.")
    level = logging.DEBUG if quietly else logging.INFO
    return _on_the_hub(name, recorded or in_name or revision, level)


def is_nemo_file(name: str) -> bool:
    return name.lower().endswith(".nemo") and Path(name).is_file()


def _on_the_disk(path: Path) -> Source:
    if not is_nemo_file(str(path)):
        return Source(str(path))
    from asr_train.models.nemo.reading import stock_folder  # which imports torch

    return Source(str(stock_folder(path)), nemo_file=str(path))


def unavailable(name: str, revision: str | None = None) -> UserError:
    what = f"'{name}'"
    to_check = "name"
    if revision:
        what += f" at revision {revision}"
        to_check += ", the revision"
    return UserError(
        f"Cannot download {what} from Hugging Face, and it is neither a folder nor in the cache. Check the {to_check}, "
        "the network and, for a gated model, `hf auth login`; or download it elsewhere and give its folder."
    )


def forget_branches() -> None:
    """Lets branches be looked up anew. Until this is called, a branch stands for the commit that was found first."""
    _on_the_hub.cache_clear()


@cache
def _on_the_hub(name: str, revision: str | None, level: int) -> Source:
    client = import_extra("huggingface_hub", "pretrained")
    try:
        # Asked once and without retries: offline, every later request would wait through its own.
        client.get_hf_file_metadata(client.hf_hub_url(name, CONFIG, revision=revision))
        ways = [False]
    except Exception:  # each HTTP client has errors of its own, and a model that was withdrawn may be in the cache too
        ways = [True, False]
    for offline, file in product(ways, (CONFIG, ADAPTER_CONFIG)):
        with suppress(OSError, ValueError):
            config = Path(client.hf_hub_download(name, file, revision=revision, local_files_only=offline))
            source = Source(name, config.parent.name, offline)  # the cache keeps files under snapshots/COMMIT
            if offline:
                logger.log(level, "%s is at commit %s, from the cache.", name, source.commit)
            else:
                logger.log(level, "%s is at commit %s.", name, source.commit)
            return source
    raise unavailable(name, revision)
