"""Cuts audio that is longer than a model takes, at its quietest moments."""

from torch import Tensor

_WINDOW = 3200  # samples over which loudness is judged: longer than the closure of a stop consonant


def cut_at_pauses(waveform: Tensor, longest: int) -> list[Tensor]:
    """Pieces of at most `longest` samples that together are the whole of [samples]."""
    pieces = []
    while len(waveform) > longest:
        # The search ends early enough to leave the last piece a sixth of the longest.
        first, last = longest // 2, min(longest, len(waveform) - longest // 6)
        window = min(_WINDOW, last - first)
        energy = waveform[first:last].square().unfold(0, window, 160).sum(1)
        cut = first + 160 * int(energy.argmin()) + window // 2
        pieces.append(waveform[:cut])
        waveform = waveform[cut:]
    return [*pieces, waveform]
