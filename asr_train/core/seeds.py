"""Randomness derived from keys, so that no generator state has to be stored."""

import hashlib

import numpy as np


def derive_seed(*keys: object) -> int:
    """A 63-bit number that depends on the text of every key."""
    digest = hashlib.blake2b("\x1f".join(map(str, keys)).encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def scramble(seed: int | np.ndarray, counters: np.ndarray) -> np.ndarray:
    """SplitMix64's output at each counter. Unlike NumPy's generators, it cannot change with a library version."""
    bits = (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(seed, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def uniforms(seed: int | np.ndarray, count: int) -> np.ndarray:
    """Numbers in [0, 1): [count] for one seed, [seeds, count] for an array of them."""
    bits = scramble(np.asarray(seed, np.uint64)[..., None], np.arange(count))
    return (bits >> np.uint64(11)) * 2.0**-53


def permutation(seed: int, count: int) -> np.ndarray:
    return np.argsort(scramble(seed, np.arange(count)))
