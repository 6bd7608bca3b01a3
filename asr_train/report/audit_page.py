"""The page on which one can listen to the utterances that `audit` doubts most."""

from collections.abc import Sequence
from itertools import pairwise

from rapidfuzz.distance import LCSseq

from asr_train.core.utterance import Utterance
from asr_train.report.page import audio_address, template
from asr_train.storage.outputs import Kind
from asr_train.text.scripts import word_spans
from asr_train.text.sounds import romanised

AUDIT_PAGE = Kind(
    "a page of doubtful transcripts", rb"<!doctype html>\n.*?: doubtful transcripts</title>", is_marked=True
)
MOST_SHOWN = 50
_MOST_AUDIO_SECONDS = 30.0


def render_audit(name: str, summary: str, limit: float, worst: Sequence[tuple[Utterance, float, str]]) -> str:
    """`worst` has each utterance with its score and what was heard."""
    entries = [
        {
            "id": utterance.id,
            "score": score,
            "audio": audio_address(utterance.audio, _MOST_AUDIO_SECONDS),
            "text": _marked(utterance.text or "", heard),
            "heard": _marked(heard, utterance.text or ""),
        }
        for utterance, score, heard in worst[:MOST_SHOWN]
    ]
    return template("audit.html").render(name=name, summary=summary, limit=limit, entries=entries)


def _marked(text: str, other: str) -> list[tuple[str, bool]]:
    """Each word with the space after it, and whether the other text lacks it."""
    words = _words(text)
    others = _words(other)
    blocks = LCSseq.opcodes(list(map(romanised, words)), list(map(romanised, others))).as_matching_blocks()
    shared = {place for block in blocks for place in range(block.a, block.a + block.size)}
    return [(word, place not in shared and bool(romanised(word))) for place, word in enumerate(words)]


def _words(text: str) -> list[str]:
    return [text[start:end] for start, end in pairwise([*(start for start, _ in word_spans(text)), len(text)])]
