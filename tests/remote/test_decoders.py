"""Whatever the bytes, a decoder gives a value or a refusal, and allocates little."""

import collections
import random
import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mprunner import SpaceMismatch
from mprunner.remote import RefusedError, StepData, carrier, descriptions, wire
from mprunner.remote.carrier import Carrier
from mprunner.remote.grpc import kiox_format, protocol
from tests.remote.spaces import EVERY, FIXED

_PIECES = [b"\xff" * 8, bytes(8), b"\xdd\x7f\xff\xff\xff", b"\x91" * 200, b"\xd6\xff", (1 << 40).to_bytes(8, "little")]


def mutated(rng, frames):
    frames = list(frames)
    at = rng.choice([0, rng.randrange(len(frames))])
    frame, cut = frames[at], rng.randrange(len(frames[at]) + 1)
    piece = rng.choice([rng.randbytes(1), bytes([rng.randrange(4)]), rng.choice(_PIECES)])
    overwritten = (frame[:cut] + piece + frame[cut + len(piece) :])[: len(frame)]
    changes = [[overwritten]] * 4 + [[frame[:cut]], [frame[:cut] + piece + frame[cut:]], [], [frame, frame]]
    frames[at : at + 1] = rng.choice(changes)
    return frames


def fuzz(decode, frames, rounds, refusals=RefusedError):
    decode(frames)
    rng, outcomes = random.Random(0), collections.Counter()
    for _ in range(rounds):
        try:
            decode(mutated(rng, frames))
        except refusals as error:
            outcomes[bool(str(error))] += 1
    assert outcomes[True] > rounds / 10 and not outcomes[False]


@pytest.mark.parametrize("name", EVERY)
def test_fuzzed_spaces(name):
    def decode(frames):
        kind, fields, _ = wire.unpack(frames)
        return [Carrier.described(part, "obs") for part in wire.expect(kind, fields, int, list, list)[1:]]

    own = Carrier(EVERY[name], "obs")
    fuzz(decode, carrier.hello(own, own), 400)


@pytest.mark.parametrize("name", EVERY)
def test_fuzzed_values(name):
    own = Carrier(EVERY[name], "obs")
    EVERY[name].seed(1)
    fuzz(lambda frames: own.codec.rows(own.read(iter(frames), 1)), own.write_one(EVERY[name].sample()), 400)


def test_fuzzed_batches():
    space = FIXED["dict"]
    form = protocol.BatchFormat(Carrier(space, "obs"), Carrier(space, "action"))
    frames = form.write(0, form.stack([StepData(space.sample(), space.sample(), 1.0, 0.0, False)] * 2))
    fuzz(lambda frames: form.read(*wire.unpack(frames)), frames, 2000)
    fuzz(lambda parts: form.read(*protocol.parsed(b"".join(parts))), [protocol.serialized(frames)], 2000)


def test_fuzzed_kiox_steps():
    space = FIXED["multi"]
    space.seed(0)
    codecs = Carrier(space, "obs").codec, Carrier(FIXED["discrete"], "action").codec
    message = kiox_format.write(StepData(space.sample(), 1, 1.0, 0.0, False), 5)
    fuzz(lambda parts: kiox_format.read(b"".join(parts), *codecs), [message], 3000, (RefusedError, SpaceMismatch))


_ARRAYS = st.sampled_from([np.array(2), np.array([1, 2]), np.zeros((0, 3), np.float32), np.array([np.nan])])
_ATOMS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=3) | _ARRAYS
_KINDS = st.sampled_from(list(descriptions._BUILDERS))
_DATA = st.recursive(
    _ATOMS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=2) | st.integers(0, 9), inner, max_size=2)
        | st.builds(lambda kind, rest: [kind, *rest], _KINDS, st.lists(inner, max_size=3))
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(_KINDS, st.lists(_DATA, max_size=3))
def test_any_plain_data_crosses_and_is_a_space_or_is_refused(kind, data):
    arrays = []
    found_kind, fields, _ = wire.unpack(wire.pack(wire.plain([kind, *data], arrays, ("data",)), *arrays))
    np.testing.assert_equal([found_kind, fields], [kind, data])
    try:
        assert type(Carrier.described([kind, *fields], "obs").codec.space).__name__ == kind
    except RefusedError as error:
        assert str(error).startswith("obs")


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


@pytest.mark.parametrize(
    "decode",
    [
        lambda: wire.unpack([b"\xdd\x00\x0f\xff\xff" * 1000 + bytes(1 << 20)]),
        lambda: wire.unpack([b"\x92\xa1k" + b"\x91" * wire.MAX_NESTING + b"\0"]),
        lambda: wire.unpack(wire.pack(["k", msgpack.ExtType(1, b"f8" + b"\xff" * 8)], b"")),
        lambda: wire.unpack(wire.pack(["k", msgpack.ExtType(1, b"O8\1\0\0\0")], bytes(8))),
        lambda: Carrier.described(["MultiBinary", [1 << 20, 1 << 20]], "obs"),
        lambda: Carrier.described(["Sequence", ["MultiBinary", 1 << 27], True], "obs"),
        lambda: Carrier.described(["Box", np.zeros((1 << 14, 1)), np.zeros((1, 1 << 14))], "obs"),
        lambda: Carrier.described(nested(40, lambda part: ["Tuple", [part]], ["MultiBinary", 1]), "obs"),
        lambda: Carrier.described(nested(40, lambda part: ["Sequence", part, True], ["MultiBinary", 1]), "obs"),
        lambda: Carrier(EVERY["stacked"], "obs").read(iter([(1 << 40).to_bytes(8, "little"), b""]), 1),
    ],
)
def test_a_claim_of_great_size_or_depth_is_refused_without_allocating(decode):
    tracemalloc.start()
    try:
        with pytest.raises(RefusedError):
            decode()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_a_message_past_the_limit_is_refused():
    with pytest.raises(RefusedError, match=f"at most {wire.MAX_BYTES} bytes"):
        wire.unpack([b"\x91\xa1k", *[bytes(1 << 20)] * 256])
