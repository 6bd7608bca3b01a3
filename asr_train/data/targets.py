"""Transcripts as tokens: the tokenizer that is learnt from a corpus, and each row's token counts. Both are cached."""

import operator
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
from tqdm import tqdm

from asr_train.core.seeds import derive_seed
from asr_train.core.terminal import shows_progress
from asr_train.core.utterance import HOW_TO_CUT, SAMPLE_RATE, Problem, Reason
from asr_train.data.index.table import Index
from asr_train.data.loading.workers import map_chunks
from asr_train.storage.files import locked, read_json
from asr_train.storage.writing import new_folder, write_json
from asr_train.text.loading import load_tokenizer
from asr_train.text.normalise import Normaliser
from asr_train.text.tokenizers import Tokenizer, TokenizerConfig, train_tokenizer

if TYPE_CHECKING:  # it imports torch, which the data commands do not need
    from asr_train.core.batch import Featuriser

# `repeats` counts tokens that equal the one before: CTC needs a frame between those.
# `misspelt` is set if the tokens decode to another text than the transcript.
TARGET = np.dtype([("tokens", np.int32), ("repeats", np.int32), ("misspelt", np.bool_)])
Counts = tuple[int, int, bool]  # one row of it


class ClipRules(Protocol):
    """What the data need to know of a model. Arguments are arrays with an entry for each clip."""

    longest_clip: int

    def fits(self, samples: np.ndarray, tokens: np.ndarray, repeats: np.ndarray) -> np.ndarray: ...

    def cost(self, samples: np.ndarray) -> np.ndarray: ...

    def training_cost(self, samples: np.ndarray, tokens: np.ndarray) -> np.ndarray: ...

    def featuriser(self) -> "Featuriser | None": ...


@dataclass(frozen=True)
class TextEncoder:
    """Normalises and tokenizes transcripts."""

    normaliser: Normaliser
    tokenizer: Tokenizer

    @classmethod
    def of(cls, normaliser: Normaliser, model: Any) -> Self:
        return cls(normaliser.assuming(model.default_language), model.tokenizer)

    def encode(self, text: str | None, language: str | None = None) -> list[int]:
        return self.tokenizer.encode(self.normaliser(text or "", language))

    def decode(self, tokens: Sequence[int], language: str | None = None) -> str:
        return self.normaliser(self.tokenizer.decode(tokens), language)

    def encode_following(self, text: str | None, language: str | None = None) -> list[int]:
        return self.tokenizer.encode_following(self.normaliser(text or "", language))

    def targets(self, index: Index) -> np.ndarray:
        """[rows] of TARGET: the token counts of each row of the index."""
        key = self.key
        if key not in index.targets:
            index.targets[key] = np.asarray(np.memmap(self._counted(index) / "targets.bin", TARGET, "r"))
        return index.targets[key]

    def used_tokens(self, index: Index) -> set[int | None]:
        """The tokens in any of the index's transcripts, and None if one is empty."""
        return set(read_json(self._counted(index) / "used.json"))

    @property
    def key(self) -> int:
        return derive_seed(self.normaliser, self.tokenizer.fingerprint, self.tokenizer.starts_naturally)

    def _counted(self, index: Index) -> Path:
        """The folder with the index's token counts, which are made if they are missing."""
        folder = index.folder / f"checked-targets-{self.key:016x}"
        with locked(folder.with_suffix(".lock")):
            if not folder.exists():
                rows = tqdm(index, "Tokenizing", disable=not shows_progress(), delay=1)
                texts = ((row.text, row.language) for row in rows)
                used = set()
                with new_folder(folder) as new, (new / "targets.bin").open("wb") as file:
                    for counts, tokens in map_chunks(partial(_count, self), texts, 20_000):
                        file.write(counts)
                        used |= tokens
                    write_json(new / "used.json", list(used))
        return folder


def target_problems(index: Index, text_encoder: TextEncoder, rules: ClipRules) -> Iterator[tuple[int, Problem]]:
    """The rows that the tokenizer cannot spell, and those that the model cannot be trained on."""
    targets = text_encoder.targets(index)
    for row in np.flatnonzero(targets["misspelt"]).tolist():
        utterance = index[row]
        text = text_encoder.normaliser(utterance.text or "", utterance.language)
        yield row, Problem(utterance.id, Reason.OUTSIDE_VOCABULARY, _why_misspelt(text, text_encoder.tokenizer))
    fits = rules.fits(index.samples.astype(np.int64), targets["tokens"], targets["repeats"])
    for row in np.flatnonzero(~fits & (index.samples > 0)).tolist():
        detail = f"{targets['tokens'][row]} tokens in {index.samples[row] / SAMPLE_RATE:.2f} s"
        if index.samples[row] > rules.longest_clip:
            detail += f"; {HOW_TO_CUT}"
        yield row, Problem(index[row].id, Reason.DOES_NOT_FIT, detail)


def _why_misspelt(text: str, tokenizer: Tokenizer) -> str:
    unknown = sorted(tokenizer.unknown(text))
    if not unknown:
        return f"its tokens spell {tokenizer.decode(tokenizer.encode(text))!r}"
    detail = " ".join(map(repr, unknown))
    if not tokenizer.unknown("".join(unknown).swapcase()):
        return f"{detail}; text.case=upper or lower would mend this"
    if tokenizer.spells(unicodedata.normalize("NFKC", text)):
        return f"{detail}; text.unicode=NFKC would mend this"
    return detail


def unknown_characters(index: Index, chosen: np.ndarray, text_encoder: TextEncoder) -> set[str]:
    """The characters in the chosen rows that the tokenizer cannot spell."""
    rows = (index[row] for row in np.flatnonzero(text_encoder.targets(index)["misspelt"] & chosen).tolist())
    texts = (text_encoder.normaliser(row.text or "", row.language) for row in rows)
    characters = {character for text in texts for character in text}
    return {character for character in characters if text_encoder.tokenizer.unknown(character)}


def learn_tokenizer(
    config: TokenizerConfig, normaliser: Normaliser, parts: Sequence[tuple[Index, np.ndarray]], cache: Path
) -> Tokenizer:
    """A tokenizer that is learnt from the rows that each index's mask selects."""
    contents = [(index.meta["fingerprint"], np.packbits(mask).tobytes().hex()) for index, mask in parts]
    folder = cache / f"tokenizer-{derive_seed(config, normaliser, contents):016x}"
    with locked(folder.with_suffix(".lock")):
        if not folder.exists():
            rows = (row for index, mask in parts for row in compress(index, mask))
            texts = (normaliser(row.text or "", row.language) for row in rows)
            with new_folder(folder) as new:
                train_tokenizer(config, texts, sum(int(mask.sum()) for _, mask in parts)).save(new)
    return load_tokenizer(folder)


def count_tokens(text_encoder: TextEncoder, text: str | None, language: str | None) -> Counts:
    """The fields of TARGET for one transcript."""
    return _measured(text_encoder, text, language)[0]


def _measured(text_encoder: TextEncoder, text: str | None, language: str | None) -> tuple[Counts, list[int]]:
    normal = text_encoder.normaliser(text or "", language)
    tokens = text_encoder.tokenizer.encode(normal)
    repeats = sum(map(operator.eq, tokens, tokens[1:]))
    return (len(tokens), repeats, text_encoder.tokenizer.decode(tokens) != normal), tokens


def _count(text_encoder: TextEncoder, texts: list[tuple[str | None, str | None]]) -> tuple[bytes, set[int | None]]:
    """The transcripts' rows of TARGET, and the tokens that they use."""
    rows = []
    used: set[int | None] = set()
    for text, language in texts:
        counts, tokens = _measured(text_encoder, text, language)
        rows.append(counts)
        used.update(tokens)
        if text is not None and not tokens:
            used.add(None)
    return np.array(rows, TARGET).tobytes(), used
