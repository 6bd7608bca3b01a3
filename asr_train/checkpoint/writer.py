"""Writes checkpoints in the background. One appears under its name only when every rank's files are on disk."""

import shutil
import tempfile
import time
import uuid
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import Event
from typing import Any

from asr_train.checkpoint import layout
from asr_train.checkpoint.config import CheckpointConfig
from asr_train.checkpoint.states import Snapshot, Stateful, TensorState
from asr_train.core.errors import UserError
from asr_train.engine.ranks import Ranks
from asr_train.models.contract import Recogniser
from asr_train.models.store.card import write_card
from asr_train.models.store.folder import write_description
from asr_train.models.store.metadata import ModelMetadata, record_paths
from asr_train.models.store.weights import stream_safetensors
from asr_train.storage.files import read_json
from asr_train.storage.run_files import CHECKPOINTS, CONFIG, saved_steps
from asr_train.storage.writing import WriteError, replace_text, sync, write_json

_POLL_SECONDS = 0.02
_GRACE_SECONDS = 10  # how long a failing job waits for the other ranks to finish the save in flight


@dataclass(frozen=True)
class RunRecord:
    """What is the same in every checkpoint of a run."""

    folder: Path
    config_yaml: str
    model: Recogniser
    metadata: ModelMetadata
    identity: dict[str, Any]


class CheckpointWriter:
    """Saves a run's states from a thread of its own.

    Ranks report to rank 0 through files, because a collective in that thread could interleave with a step's.
    """

    def __init__(
        self,
        run: RunRecord,
        config: CheckpointConfig,
        ranks: Ranks,
        tensors: Mapping[str, TensorState],
        states: Mapping[str, Stateful],
    ) -> None:
        self.run = run
        self.config = config
        self.ranks = ranks
        self.states = states
        self.snapshots = {name: Snapshot(state, ranks) for name, state in tensors.items()}
        self._scratch = tempfile.TemporaryDirectory()
        self.description = Path(self._scratch.name)  # on rank 0: all of a model folder but the weights
        if self.ranks.is_main:
            # Written now and copied later: a tokenizer that is in use cannot be saved from another thread.
            write_description(self.description, run.model, run.metadata)
            write_card(self.description, run.metadata)
            record_paths(run.folder, run.metadata)
            for leftover in (run.folder / CHECKPOINTS).glob(".step-*"):
                shutil.rmtree(leftover, ignore_errors=True)
        # The token is part of the folder's name, so ranks left over from an earlier job cannot write into it.
        self._token = self.ranks.from_main(uuid.uuid4().hex[:8])
        self.last_saved: int | None = None  # a resumed run sets it, if its checkpoint is in this folder
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._in_flight: Future[None] | None = None
        self._abandoned = Event()

    def save(self, step: int) -> None:
        """Starts to save a step, unless it is saved already. All ranks must call it."""
        if step == self.last_saved:
            return
        self.drain()
        for snapshot in self.snapshots.values():
            snapshot.take()
        self.last_saved = step
        self._in_flight = self._thread.submit(self._write, step, self._gathered_state())
        if not self.config.background:
            self.drain()

    def update_state(self, step: int) -> None:
        """Writes state.json anew for a saved step whose weights are still the present ones. All ranks must call it."""
        state = self._gathered_state()
        folder = layout.checkpoint_path(self.run.folder, step)
        if self.ranks.is_main:
            meta = read_json(folder / layout.META)
            # While meta.json does not list the state, the checkpoint is whole with the old one and with the new.
            meta["files"].pop(layout.STATE, None)
            write_json(folder / layout.META, meta)
            write_json(folder / layout.STATE, state)
            meta["files"] |= layout.describe_files(folder, [folder / layout.STATE])
            write_json(folder / layout.META, meta)
            self.prune(layout.read_scores(state))

    def _gathered_state(self) -> dict[str, Any]:
        by_rank = self.ranks.gather({name: each.state_dict() for name, each in self.states.items()})
        merged: dict[str, Any] = {name: {} for name in self.states}
        for states in reversed(by_rank):
            for name, state in states.items():
                merged[name] |= state
        return merged

    def raise_if_failed(self) -> None:
        if self._in_flight and self._in_flight.done():
            self.drain()

    def drain(self) -> None:
        in_flight = self._in_flight
        self._in_flight = None
        if in_flight:
            in_flight.result()

    def close(self) -> None:
        """Lets a save in flight finish, even after an error, unless another rank's files never arrive."""
        self._abandoned.set()
        self._thread.shutdown()
        self._scratch.cleanup()
        self.free_buffers()

    def free_buffers(self) -> None:
        """Frees the snapshots' memory, which the next save takes again."""
        for snapshot in self.snapshots.values():
            snapshot.close()

    def _write(self, step: int, state: dict[str, Any]) -> None:
        final = layout.checkpoint_path(self.run.folder, step)
        folder = final.with_name(f".{final.name}.{self._token}")
        try:
            self._write_own_files(folder, state)
            if self.ranks.is_main:
                self._commit(folder, final, step)
                self.prune(layout.read_scores(state))
        except (OSError, WriteError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            raise UserError(
                f"Cannot write the checkpoint {final}: {error.__cause__ or error}. The earlier ones are intact. "
                "Free some space or mend the disk, then run the command again."
            ) from error

    def _write_own_files(self, folder: Path, state: dict[str, Any]) -> None:
        rank = self.ranks.rank
        count = self.ranks.count
        part = f"-{rank + 1:05d}-of-{count:05d}" if count > 1 else ""
        files = []
        for name, snapshot in self.snapshots.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            files.append(folder / name / f"{name}{part}.safetensors")
            stream_safetensors(files[-1], snapshot.tensors, snapshot.tensors.__getitem__)
        if self.ranks.is_main:
            write_json(folder / layout.STATE, state)
            replace_text(folder / CONFIG, self.run.config_yaml)
            files += [folder / layout.STATE, folder / CONFIG]
            files += layout.copy_description(self.description, folder / layout.MODEL)
        for path in (*files, *(folder / name for name in self.snapshots)):
            sync(path)
        write_json(folder / f"writing-{rank}", layout.describe_files(folder, files))
        (folder / f"writing-{rank}").rename(folder / f"done-{rank}")  # last, as rank 0 then renames the folder

    def _commit(self, folder: Path, final: Path, step: int) -> None:
        files: dict[str, Any] = {}
        waited = 0.0
        for rank in range(self.ranks.count):
            report = folder / f"done-{rank}"
            while not report.exists():
                if self._abandoned.is_set():
                    waited += _POLL_SECONDS
                if waited > _GRACE_SECONDS:
                    raise OSError(f"{report.name} never came")
                time.sleep(_POLL_SECONDS)
            files |= read_json(report)
            report.unlink()
        excluded = self.run.metadata.excluded
        meta = {
            "format_version": layout.FORMAT_VERSION,
            "step": step,
            "files": files,
            "identity": self.run.identity,
            "excluded": asdict(excluded) if excluded else None,
            "sources": self.run.metadata.sources,
            "left_in_sources": self.run.metadata.left_in_sources,
        }
        write_json(folder / layout.META, meta)
        folder.rename(final)
        sync(final.parent)

    def prune(self, scores: dict[int, float | None]) -> None:
        steps = saved_steps(self.run.folder)
        for step in set(steps) - layout.retained(steps, scores, self.config.keep_nbest_models):
            layout.remove(layout.checkpoint_path(self.run.folder, step))
        with_state = self.config.keep_optimizer_states
        if with_state:
            for step in saved_steps(self.run.folder)[:-with_state]:
                layout.drop_optimizer_state(layout.checkpoint_path(self.run.folder, step))
