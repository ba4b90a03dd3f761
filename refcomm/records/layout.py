"""The bytes of a record file, shared by the writer and the reader. docs/reference/records.md describes them."""

from __future__ import annotations

import json
import struct
import zlib

import numpy as np

MAGIC = b"REFCOMM\0"
# A new key bumps the minor number; a changed or dropped one bumps the major.
VERSION = (1, 6)
SUFFIX = ".rec"

PREAMBLE = struct.Struct("<8sII")
HEARTBEAT_WORD = 2
COUNTERS_USED_WORD = 3
# A bit for each reason why a compiled library's MPI call has passed unseen. It is set without the GIL.
MISSED_WORD = 4
ON_A_C_THREAD, BESIDE_A_THREAD, AFTER_AN_ERROR, BY_ADDRESS, WITH_A_HANDLER = 1, 2, 4, 8, 16
IDENTITY_AT = 64
HEADER_BYTES = 4096
# The end of the header, where counts go that found no room in the table. Nobody reads it.
SPARE_ROW = HEADER_BYTES // 8 - 8

# Every JSON document is framed by a stamp, its length and its checksum, so a torn one is told from a whole one.
FRAME = struct.Struct("<qII")

# pg_id, peer, tag, sent, received. A group's own row has peer COLLECTIVES, and counts them under `sent`.
COUNTER_WORDS = 5
SENT_WORD, RECEIVED_WORD = 3, 4
COLLECTIVES = -1
OTHER_TAGS = -1
ANY_SOURCE = -1
ANY_TAG = -2
# Under a rank's own number: the receives of which it is not known whose message they took.
UNKNOWN_SENDER = -3

COLLECTIVE, SEND, RECV = range(3)
# How the program waits for a call: not at all, without a limit, with a timeout of its own, or by asking.
UNWATCHED, BLOCKED, BOUNDED, POLLED = range(4)

# `serial` is written first and `seal` last: they differ in an entry that was cut short.
ENTRY = np.dtype(
    [
        *((name, "<i8") for name in ("serial", "created", "started", "ended", "waited")),
        *((name, "<i8") for name in ("collective_seq", "p2p_seq", "op_id", "pairing", "fingerprint")),
        *((name, "<i8") for name in ("spec", "site")),
        *((name, "<i4") for name in ("peer", "tag", "pg_id")),
        *((name, "u1") for name in ("kind", "mode", "failed", "wildcard")),
        ("seal", "<i8"),
    ]
)
NEW_ENTRY = struct.Struct("<qq24xqqqqqqqiiiBB2xq")
ENTRY_WORDS = ENTRY.itemsize // 8
CREATED_WORD, STARTED_WORD, ENDED_WORD, WAITED_WORD = range(1, 5)
PAIRING_WORD, SPEC_WORD, SITE_WORD, PEER_WORD, KIND_WORD = 8, 10, 11, 12, 13
# Where in the word at KIND_WORD its fields lie.
KIND_BIT, MODE_BIT, FAILED_BIT, WILDCARD_BIT = 32, 40, 48, 56

Sections = dict[str, tuple[int, int]]


def plan_sections(capacity: int, world_size: int) -> Sections:
    """The offset and size of each section, the most needed first, so that a truncated file says the most."""
    sizes = {
        "state": 2 * 32_768,
        "groups": 2 * 131_072,
        "counters": (8192 + world_size) * COUNTER_WORDS * 8,
        "entries": capacity * ENTRY.itemsize,
        "monitor": 2 * 32_768,
        "lines": 2 * 32_768,
        "totals": 2 * 65_536,
        "usage": 2 * 8192,
        "texts": max(capacity * 512, 262_144),
    }
    sections, offset = {}, HEADER_BYTES
    for name, size in sizes.items():
        sections[name] = (offset, size)
        offset += size
    return sections


# What json.dumps makes anew for every document, which takes as long as encoding a spec does.
_to_json = json.encoder.c_make_encoder(  # type: ignore[attr-defined]
    None, json.JSONEncoder().default, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
)


def encode(document: object) -> bytes:
    return "".join(_to_json(document, 0)).encode()


def frame(stamp: int, body: bytes) -> bytes:
    return FRAME.pack(stamp, len(body), zlib.crc32(body)) + body


def note_offset(section: tuple[int, int], stamp: int) -> int:
    """A section of notes has two halves, which take turns, so that the older note stays until the new one is whole."""
    return section[0] + stamp % 2 * (section[1] // 2)


def room_for_note(section: tuple[int, int]) -> int:
    return section[1] // 2 - FRAME.size
