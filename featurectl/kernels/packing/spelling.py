"""The bytes of a row, in format 2. All numbers are signed and little-endian.

    1 byte     the format
    1 byte     how many bytes each number of tiles takes
    8 bytes    the row's newest time
    ...        each series' number of tiles
    ...        for each series that has tiles, a *run* for each slot of a tile
    8 bytes    a checksum of all that

A run has one slot's values in all the tiles, oldest first. It leaves out those that `compiler/slots.py` expects,
and gives the rest as few bytes each as the largest needs.

    1 byte     the run's header, with the fields below
    ...        a bit for each tile, set if its value is given. It is there only if some are given and some are not.
    ...        the values. That of a string, a vector or a table is its length, and its bytes follow at once.

Values are *scaled* if every one of them then comes back bit for bit. A tile's start becomes its number of steps before
the newest time. A float becomes a whole number of units, hundredths or millionths. As sums of those are slightly off,
a *corrected* run adds a low byte to each, which is what to add to the bits of the quotient.

The checksum comes last so that a whole word can be read at any place before it.
"""

from featurectl.kernels.columns import Bytes
from featurectl.kernels.packing.words import read_word

FORMAT = 2
WORD = 8
FORMAT_AT = 0
COUNT_SIZE_AT = 1
NEWEST_AT = 2
COUNTS_AT = NEWEST_AT + WORD

# The fields of a run's header, from its lowest bit. Three bits have the bytes of a value, less one.
SIZE_MASK = 0b111
# Two say whose values are given.
GIVEN_SHIFT = 3
NONE, SOME, ALL = range(3)
# Two have the scale, which is 0 for values that are not scaled. That of a float is an index of DENOMINATORS.
SCALE_SHIFT = 5
DENOMINATORS = (0.0, 1.0, 100.0, 1_000_000.0)
# The last is set if the run is corrected.
CORRECTED_SHIFT = 7

# These are the three constants of SplitMix64, as signed ints.
_GAMMA = 0x9E37_79B9_7F4A_7C15 - 2**64
_FIRST_FACTOR = 0xBF58_476D_1CE4_E5B9 - 2**64
_SECOND_FACTOR = 0x94D0_49BB_1331_11EB - 2**64


def checksum(data: Bytes, start: int, end: int, seed: int) -> int:
    """Returns the checksum of `data[start:end]`, after which there must be room for a word. Kernels call this.

    Each word is scrambled with its place, and no two words give one result there. So a change within one word always
    shows. It is not zlib's CRC, because a call of that for each row takes as long as unpacking the row does.
    """
    words, rest = divmod(end - start, WORD)
    last = read_word(data, end - rest) & ~(-1 << 8 * rest)
    total = _scrambled(last ^ _scrambled(seed ^ (end - start)))
    for index in range(words):
        total ^= _scrambled(read_word(data, start + index * WORD) ^ seed ^ index * _GAMMA)
    return total


def _scrambled(word: int) -> int:
    word = (word ^ (word >> 30 & (1 << 34) - 1)) * _FIRST_FACTOR
    word = (word ^ (word >> 27 & (1 << 37) - 1)) * _SECOND_FACTOR
    return word ^ (word >> 31 & (1 << 33) - 1)


def read_number(data: Bytes, at: int, size: int) -> int:
    """Returns the number in `size` bytes from `at` on, where there must be room for a word. Kernels call this."""
    unused = 8 * (WORD - size)
    word: int = read_word(data, at)
    return word << unused >> unused


CHECKSUM_FUNCTIONS = (checksum, _scrambled)
