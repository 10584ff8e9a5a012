"""Derive independent seeds, so that each random draw is a function of the run's seed and of where it is made."""

import hashlib


def derive(seed: int, *place: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr((seed, *place)).encode(), digest_size=7).digest())
