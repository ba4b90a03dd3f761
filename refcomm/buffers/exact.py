"""Sums without rounding. Each rank turns its values into a short summary, and summaries add up exactly in any order.

Every float is a whole number of units of 2^-1074, the smallest subnormal, and so is any sum of floats. A summary holds
that number in 32-bit limbs, each in a float64, which has room for the carries of 2^21 ranks. One more element, the
first, adds up the NaNs and infinities.
"""

from __future__ import annotations

import math

import numpy as np

from refcomm.buffers.dtypes import Array

_UNIT, _LIMBS = -1074, 68
# A block stays in the cache. This many whole numbers of up to 2^47 add up within an int64.
_BLOCK, _BITS = 1 << 15, 47
# Each pass takes `_BITS` more bits of every value. Values that span more than these are quicker to sort by exponent.
_PASSES = 5
_EXPONENTS = 1025 - _UNIT


def summarize(values: Array) -> Array:
    """Of a flat host array of float32 or float64."""
    summary, total, not_finite = np.empty(1 + _LIMBS), 0, 0.0
    scratch, passes, bins = np.empty((2, min(values.size, _BLOCK))), _PASSES, None
    with np.errstate(all="ignore"):
        for at in range(0, values.size, _BLOCK):
            block = values[at : at + _BLOCK]
            least, greatest = float(np.minimum.reduce(block)), float(np.maximum.reduce(block))
            if not (math.isfinite(least) and math.isfinite(greatest)):
                not_finite += least + greatest
                continue
            part, rest = _add_leading_bits(block, max(-least, greatest), passes, scratch)
            total += part
            if rest is not None:
                bins = _by_exponent(rest) if bins is None else bins + _by_exponent(rest)
                # The next blocks are likely to be as wide.
                passes = 0 if 4 * rest.size > block.size else passes
    total += 0 if bins is None else _add_bins(bins)
    summary[0], summary[1:] = not_finite, np.frombuffer(total.to_bytes(4 * _LIMBS, "little", signed=True), "<u4")
    return summary


def round_off(summary: Array) -> None:
    """Put the float that is nearest to the sum in a summary's first element."""
    if summary[0] != 0:
        return
    halves = summary[1:].astype("<u8").view("<u4")
    limbs, carries = (int.from_bytes(halves[first::2].tobytes(), "little") for first in (0, 1))
    # The limbs are in two's complement.
    sign = 1 << 32 * _LIMBS - 1
    total = (limbs + (carries << 32) + sign) % (2 * sign) - sign
    try:
        # Python rounds the quotient of two ints correctly.
        summary[0] = total / (1 << -_UNIT)
    except OverflowError:
        summary[0] = math.inf if total > 0 else -math.inf


def _add_leading_bits(block: Array, peak: float, passes: int, scratch: Array) -> tuple[int, Array | None]:
    """The sum, in units, of the values' bits from `peak` down, and what is left of the values if anything is.

    Adding 1.5 * 2^52 * step to a much smaller value rounds it to a whole number of steps, and leaves that number in the
    low bits of the result. What was rounded away is itself a float, so the next pass loses nothing.
    """
    rounded, left = scratch[:, : block.size]
    if block.dtype != np.float64:
        left[...] = block
        block = left
    total, power = 0, math.frexp(peak)[1] - _BITS
    # Near the largest floats, the offset would overflow.
    if not passes or power + 53 >= 1024:
        return 0, block
    for _ in range(passes):
        power = max(power, _UNIT)
        offset, offset_bits = math.ldexp(1.5, power + 52), (power + 52 + 1023) << 52 | 1 << 51
        np.add(block, offset, out=rounded)
        # The sum of the bits wraps round, and that of the steps fits.
        steps = int(np.add.reduce(rounded.view(np.int64))) - block.size * offset_bits
        total += ((steps + (1 << 63)) % (1 << 64) - (1 << 63)) << power - _UNIT
        rounded -= offset
        if not np.count_nonzero(block != rounded):
            return total, None
        block, power = np.subtract(block, rounded, out=left), power - _BITS
    return total, block[block != 0]


def _by_exponent(block: Array) -> Array:
    """For each exponent, the sums of the upper 27 bits of the mantissas, and of the lower 26."""
    mantissas, exponents = np.frexp(block)
    mantissas *= 1 << 27
    upper, bins = np.trunc(mantissas), np.subtract(exponents, _UNIT, dtype=np.intp)
    mantissas -= upper
    mantissas *= 1 << 26
    return np.array([np.bincount(bins, part, _EXPONENTS) for part in (upper, mantissas)], np.int64)


def _add_bins(bins: Array) -> int:
    """In units. A mantissa has 53 bits, of which a subnormal's lowest are zero."""
    used = np.flatnonzero(bins.any(axis=0))
    rows = zip(used.tolist(), *bins[:, used].tolist(), strict=True)
    return int(sum(((upper << 26) + lower) << exponent for exponent, upper, lower in rows)) >> 53
