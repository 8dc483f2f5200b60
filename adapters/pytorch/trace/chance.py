"""Steers the global generators during a trial, so that a plan is made for the heaviest step.

A model that skips layers by chance takes them all when its draws are all high, or all low.
"""

import random
import sys
from collections.abc import Callable

import torch

LOW, HIGH = 0.002, 0.998
CHANCES = (0.5, HIGH, LOW)
_TWISTER_WORDS = 624
_WORDS = {LOW: 0x264CDC39, HIGH: 0x3A94DEE1}
"""A Mersenne twister that is full of such a word gives about that number, 312 times over."""


def steer(chance: float) -> Callable[[], bool]:
    """Any chance but the two extremes is a plain seed, the same in every process.

    Returns a function that tells whether Python's or NumPy's generator has been used since.
    """
    numpy = sys.modules.get("numpy")
    torch.default_generator.manual_seed(0)
    random.seed(0)
    if numpy:
        numpy.random.seed(0)
    if word := _WORDS.get(chance):
        random.setstate((random.Random.VERSION, (*[word] * _TWISTER_WORDS, 0), None))
        if numpy:
            numpy.random.set_state(("MT19937", [word] * _TWISTER_WORDS, 0))

    def places() -> object:
        return random.getstate()[1][-1], numpy and numpy.random.get_state()[2]

    start = places()
    return lambda: places() != start
