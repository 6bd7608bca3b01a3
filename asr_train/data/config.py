"""The `data` settings."""

from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, get_args

from asr_train.audio.augment import AugmentConfig
from asr_train.core.errors import UserError
from asr_train.core.schema import Count, Fraction, NonNegative, Positive, Share, Size, Whole, up_to
from asr_train.data.formats.source import Durations, ReadOptions, Use
from asr_train.data.loading.workers import MOST_PROCESSES, loader_workers
from asr_train.storage.retries import RETRY_SECONDS
from asr_train.storage.stores import require_readable


@dataclass(frozen=True)
class CorpusConfig:
    path: str
    name: str | None = None
    weight: Positive | None = None
    format: str | None = None
    audio_root: str | None = None
    channel: Whole | None = None
    subset: str | None = None
    split: str | None = None
    columns: dict[str, str] | None = None


_DEEPEST_NAME = 5  # parts of a path

Corpora = str | CorpusConfig | list[str | CorpusConfig] | None
Role = Literal["train", "valid", "keep", "unlabelled"]


@dataclass(frozen=True)
class DataConfig:
    train: Corpora = None
    valid: Corpora = None
    keep: Corpora = None
    unlabelled: Corpora = None
    valid_share: Fraction | Literal["auto"] = 0.0
    max_valid_hours: Positive | None = 6.0
    temperature: Positive = 1.0
    step_seconds: Positive = 60.0
    num_workers: Annotated[int, up_to(MOST_PROCESSES, least=0)] | Literal["auto"] = "auto"
    keep_audio_mb: NonNegative = 0.0
    min_seconds: NonNegative = 0.0
    max_seconds: Positive | None = None
    min_tokens: Whole = 0
    max_tokens: Count | None = None
    max_skipped_share: Share = 0.2
    retry_seconds: NonNegative = RETRY_SECONDS
    skip_missing: bool = False
    check_text: bool = True
    sort_pool: Size = 4096
    shard_window: Size = 16
    format: str | None = None
    audio_root: str | None = None
    channel: Whole | None = None
    allow_commands: bool = False
    allow_remote: bool = False
    durations: Durations = "auto"
    transcripts_beside: bool = True
    subset: str | None = None
    columns: dict[str, str] | None = None
    cache_dir: str | None = None
    reindex: bool = False
    augment: AugmentConfig = field(default_factory=AugmentConfig)

    def __post_init__(self) -> None:
        for corpus in chain.from_iterable(map(self._entries, get_args(Role))):
            for path in (corpus.path, corpus.audio_root, self.audio_root):
                require_readable(path)  # before a secret in it could be saved
        if self.valid and self.valid_share not in (0, "auto"):
            raise UserError("data.valid and data.valid_share both give a validation set. Set data.valid_share=0.")
        if self.temperature != 1 and any(
            corpus.weight for corpus in self._entries("train") + self._entries("unlabelled")
        ):
            raise UserError("data.temperature and the weights in data.train both set the mix. Use one of them.")
        if any(corpus.weight for corpus in self.corpora("valid").values()):
            raise UserError("data.valid has a weight, but validation sets are scored whole and apart. Remove it.")
        if any(corpus.weight for corpus in self.corpora("keep").values()):
            raise UserError("data.keep has a weight, but its share of an epoch is fixed. Remove it.")
        if self.max_seconds and self.min_seconds > self.max_seconds:
            raise UserError("data.min_seconds is above data.max_seconds. Swap them.")

    def workers(self, on_gpu: bool) -> int:
        if self.num_workers == "auto":
            return loader_workers(on_gpu)
        return self.num_workers

    def corpora(self, split: Role) -> dict[str, CorpusConfig]:
        """The corpora by name. The default name is the file's, with enough of its path to make it unique."""
        entries = self._entries(split)
        for depth in range(1, _DEEPEST_NAME + 1):
            names = [entry.name or _default_name(entry, depth) for entry in entries]
            if len(set(names)) == len(names):
                return dict(zip(names, entries, strict=True))
        raise UserError(f"data.{split} lists one corpus or name twice. Give each its own: {{path:FILE,name:NAME}}.")

    def read_options(self, corpus: CorpusConfig, use: Use | None = None) -> ReadOptions:
        channel = corpus.channel
        if channel is None:
            channel = self.channel
        return ReadOptions(
            format=corpus.format or self.format,
            audio_root=corpus.audio_root or self.audio_root,
            channel=channel,
            allow_commands=self.allow_commands,
            transcripts_beside=self.transcripts_beside,
            columns=corpus.columns or self.columns,
            subset=corpus.subset or self.subset,
            split=corpus.split,
            use=use,
            allow_remote=self.allow_remote,
            durations=self.durations if use == "train" else "measured",
        )

    def _entries(self, split: Role) -> list[CorpusConfig]:
        given: Corpora = getattr(self, split)
        if not given:
            return []
        if not isinstance(given, list):
            given = [given]
        return [CorpusConfig(entry) if isinstance(entry, str) else entry for entry in given]


def _default_name(entry: CorpusConfig, depth: int) -> str:
    """The last `depth` parts of the path, with the subset and split. Only the deepest name keeps the file's suffix."""
    path = Path(entry.path).absolute()
    parts = list(path.parts[-depth:-1])
    if depth < _DEEPEST_NAME:
        parts.append(path.name.partition(".")[0])
    else:
        parts.append(path.name)
    parts += filter(None, [entry.subset, entry.split])
    return "/".join(parts)
