"""`EnvLog`: all that was done to an env since it was made, for an env whose state cannot be copied.

Doing the same to a new env brings it into the same state. The last episode alone would not, since simulators such as
Box2D carry things through a reset. A digest of the observations, rewards and flags shows whether it has worked.
Infos are left out of that, as they often hold times.

An entry is a tuple that begins with a word, or else an action: an integer, or the bytes of an array. Such an action has
the type and shape of the last one that was stored in full. *Turns* put the entries of a process's logs back into their
order, for envs that share data in a class or module.
"""

from __future__ import annotations

import array
import collections
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from mprunner.envs import entropy
from mprunner.serialize import bytecode, global_streams, pickling
from mprunner.serialize.global_streams import save_all, save_libraries, save_numpy, save_python
from mprunner.spaces.casting import as_array

MOST_BYTES = 64 << 20  # of one env's log, compressed
_CHUNK = 1024  # entries that are compressed together
_SMALL_BYTES = 4096  # of an observation. Of larger ones the digest takes every 2nd to 16th, to stay cheap
_SAMPLE_BYTES = 4096
_NUMBERS = frozenset({float, int, np.float64, np.float32, np.int64})

_last_turn = 0


class Diverged(Exception):
    """Raised when a new env does not answer as the logged one did."""


class Subject(Protocol):
    """The new env that a log is replayed into."""

    env: Any
    step: Callable[[Any], Any]
    reset: Callable[..., Any]

    def make(self, *args: Any) -> None:
        """Make the env. This and any other method may be logged by its name."""

    def run(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Call a function on the env's thread."""


def _bytes_of(value: Any) -> bytes:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.tobytes()
    if isinstance(value, Mapping):
        return b"".join([_bytes_of(value[key]) for key in sorted(value, key=str)])
    if isinstance(value, str):
        return value.encode(errors="replace")
    if isinstance(value, tuple | list) or (type(value) is np.ndarray and value.ndim):
        return b"".join(map(_bytes_of, value))
    numbers = as_array(value)
    return b"" if numbers.dtype.hasobject else numbers.tobytes()


def _is_numbers(action: Any) -> bool:
    return isinstance(action, np.integer) or (type(action) is np.ndarray and not action.dtype.hasobject)


def _compressed(data: bytes) -> bytes:
    """Return `data` in zlib's format. It is only stored if a sample shrinks little, as sampled floats do."""
    sample = data[-_SAMPLE_BYTES:]
    return zlib.compress(data, int(len(data) <= _SAMPLE_BYTES or len(zlib.compress(sample, 1)) < 0.8 * len(sample)))


class _Digest:
    """A checksum of what an env has returned."""

    def __init__(self) -> None:
        self._crc = self._skipped = 0
        self._rewards, self._others = array.array("d"), bytearray()  # that the checksum has yet to take in

    def add_step(self, result: Any) -> None:
        obs, reward, terminated, truncated, _ = result
        if type(reward) in _NUMBERS:
            self._rewards.append(reward)
            if terminated or truncated:
                self._others += b"%d%d" % (bool(terminated), bool(truncated))
        else:
            self._others += _bytes_of(reward) + _bytes_of(terminated) + _bytes_of(truncated)
        if self._skipped:
            self._skipped -= 1
            return
        data = obs.tobytes() if type(obs) is np.ndarray and not obs.dtype.hasobject else _bytes_of(obs)
        if len(data) <= _SMALL_BYTES:
            self._others += data
        else:
            self._crc, self._skipped = zlib.crc32(data, self._crc), min(15, len(data) // _SMALL_BYTES)

    def add_reset(self, result: Any) -> None:
        self._crc = zlib.crc32(_bytes_of(result[0]), self._crc)

    def value(self) -> int:
        """Return the checksum. Later ones depend on when this is called."""
        self._crc = zlib.crc32(self._others, zlib.crc32(self._rewards, self._crc))
        del self._others[:], self._rewards[:]
        return self._crc


class EnvLog:
    """Records one env. Make the env through its functions, and do everything else to the env in that way."""

    def __init__(self, *made_with: Any, most_bytes: int | None = None) -> None:
        """`made_with` are the arguments for `Subject.make`."""
        entropy.watch()
        self.obstacle: str | None = None  # why it has been given up
        self.takes_turns = True
        self.watches_libraries = True  # whether the env may draw from other global generators than numpy's and Python's
        self._most_bytes = MOST_BYTES if most_bytes is None else most_bytes
        self._chunks: list[tuple[bytes, int]] = []  # each with the digest at its end
        self._entries: list[Any] = []
        self._digest = _Digest()
        self._count = self._size = 0  # of the chunks' entries and bytes
        self._has_code = False
        self._made_with = made_with
        self._turn = -1  # the last one that it has taken

    def making(self, make: Callable[[], Any]) -> Callable[[], Any]:
        """Return a function that makes the env, and logs that."""
        return self._logging(make, self._entry("make", self._made_with), may_fail=False)

    def _take_entropy(self, bits: int) -> int:
        self._entries.append(("entropy", number := entropy.fresh(bits)))
        return number

    def give_up(self, obstacle: str) -> None:
        """Drop the log, since it could not bring a new env to where this one is."""
        self.obstacle = self.obstacle or obstacle
        self._chunks.clear()
        self._entries.clear()

    def _entry(self, function: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        try:
            data = pickling.dumps((function, args))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            self.give_up(f"it was given something that cannot be pickled ({error})")
            return ()
        self._has_code |= bytecode.is_in(data)
        return "call", data

    def _take_turn(self) -> None:
        """Note that the next entries come after those that other logs have had since this log's last one."""
        global _last_turn
        self._turn = _last_turn = _last_turn + 1
        self._entries.append(("turn", _last_turn))

    def _add(self, entry: Any, before: tuple[Any, ...], after: tuple[Any, ...]) -> None:
        """Add an entry, after the states of those generators that have been drawn from."""
        if self.takes_turns and self._turn != _last_turn:
            self._take_turn()
        if before != after:
            drawn = [None if one == other else one for one, other in zip(before, after, strict=True)]
            self._entries.append(("streams", *(list(s) if type(s) is global_streams.Copied else s for s in drawn)))
        self._entries.append(entry)
        if len(self._entries) >= _CHUNK:
            self._pack()

    def _pack(self) -> None:
        if self._entries and self.obstacle is None:
            data = _compressed(pickle.dumps(self._entries, 5))
            self._chunks.append((data, self._digest.value()))
            self._count, self._size = self._count + len(self._entries), self._size + len(data)
            if self._size > self._most_bytes:
                self.give_up(f"its log has outgrown {self._most_bytes / 2**20:g} MiB")
        self._entries.clear()

    def stepping(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return a function that calls the env's `step`, and logs that."""
        entries, add_step = self._entries, self._digest.add_step
        current, take_entropy = entropy.current, self._take_entropy
        read_position = global_streams.position_reader()
        kind = dtype = shape = None  # of the last action that was stored in full, if that was an array or an integer
        position, streams = read_position(), (save_numpy(), save_python())  # which are saved only once they have moved

        def logged(action: Any) -> Any:
            nonlocal kind, dtype, shape, position, streams
            if self.obstacle is not None:
                return step(action)
            entry: Any
            if type(action) is kind and dtype is None:
                entry = int(action)
            elif type(action) is kind and action.dtype is dtype and action.shape == shape:
                entry = action.tobytes()
            else:
                entry = "step", pickle.dumps(action, 5)
                if _is_numbers(action):
                    kind, shape = type(action), action.shape
                    dtype = action.dtype if kind is np.ndarray else None
            if read_position() != position:
                position, streams = read_position(), (save_numpy(), save_python())
            others = save_libraries() if self.watches_libraries else None
            current.source = take_entropy
            try:
                result = step(action)
                add_step(result)
            except BaseException as error:
                self.give_up(f"its step has raised {type(error).__name__}, which a new env may not do")
                raise
            finally:
                current.source = None
            if read_position() != position:
                self._add(entry, (*streams, others), (save_numpy(), save_python(), others and save_libraries()))
            elif others or len(entries) >= _CHUNK:
                self._add(entry, (None, None, others), (None, None, others and save_libraries()))
            else:
                if self.takes_turns and self._turn != _last_turn:
                    self._take_turn()
                entries.append(entry)
            return result

        return logged

    def resetting(self, reset: Callable[..., Any]) -> Callable[..., Any]:
        """Return a function that calls the env's `reset`, and logs that."""

        def digested(**keywords: Any) -> Any:
            result = reset(**keywords)
            if isinstance(result, tuple | list) and result:  # the caller says what is wrong with anything else
                self._digest.add_reset(result)
            return result

        def logged(**keywords: Any) -> Any:
            entry = self._entry("reset", (keywords,)) if keywords else ("reset",)
            with_libraries = self.watches_libraries or "options" in keywords
            return self._logging(digested, entry, False, with_libraries)(**keywords)

        return logged

    def calling(self, run: Callable[..., Any], function: Any, *args: Any) -> Callable[..., Any]:
        """Return a function that calls `run`, and logs that as `function(env, *args)`, which must do the same.

        `function` is importable, or else the name of a method of the `Subject`. It may raise.
        """
        return self._logging(run, self._entry(function, args), may_fail=True)

    def note(self, method: str) -> None:
        """Have a replay call this method of the `Subject` here."""
        self._add(self._entry(method, ()), (), ())

    def _logging(
        self, run: Callable[..., Any], entry: tuple[Any, ...], may_fail: bool, with_libraries: bool = True
    ) -> Callable[..., Any]:
        def logged(*args: Any, **keywords: Any) -> Any:
            before, added = save_all(with_libraries), entry
            entropy.current.source = self._take_entropy
            try:
                return run(*args, **keywords)
            except BaseException as error:
                if not (may_fail and isinstance(error, Exception)):
                    self.give_up(f"it has raised {type(error).__name__}, which a new env may not do")
                added = "failure", *entry[1:]
                raise
            finally:
                entropy.current.source = None
                self._add(added, before, save_all(with_libraries))

        return logged

    def state(self) -> dict[str, Any]:
        """Return the log as checkpoints store it."""
        self._pack()
        return {
            "chunks": list(self._chunks),
            "count": self._count,
            "most bytes": self._most_bytes,
            "flags": (self.takes_turns, self.watches_libraries),
            "python": bytecode.PYTHON if self._has_code else None,
        }

    @classmethod
    def continuing(cls, state: Mapping[str, Any]) -> EnvLog:
        """Return a log that goes on from `state`, once `replay` has run to its end."""
        log = cls(most_bytes=state["most bytes"])
        log._chunks, log._count, log._has_code = list(state["chunks"]), state["count"], state["python"] is not None
        log._size = sum(len(data) for data, _ in log._chunks)
        log.takes_turns, log.watches_libraries = state["flags"]
        return log

    def replay(self, subject: Subject) -> Iterator[int]:
        """Do to `subject` what the entries say. Before each it yields the turn. Raises `Diverged`."""
        global _last_turn
        player, turn = _Player(subject, self._digest), 0
        for data, digest in self._chunks:
            since = player.steps
            for entry in pickle.loads(zlib.decompress(data)):
                if is_turn := type(entry) is tuple and entry[0] == "turn":
                    turn, _last_turn = entry[1], max(entry[1], _last_turn)
                yield turn
                if not is_turn:
                    subject.run(player.play, entry)
            if self._digest.value() != digest:
                raise Diverged(f"it has answered otherwise, somewhere in its steps {since} to {player.steps}")


class _Player:
    """Does to a new env what each entry says."""

    def __init__(self, subject: Subject, digest: _Digest) -> None:
        self.steps = 0
        self._subject, self._digest = subject, digest
        self._entropy: collections.deque[int] = collections.deque()  # for the next step or call
        self._like: Any = None  # the last action that was an array or an integer

    def play(self, entry: Any) -> None:
        entropy.current.source = self._give_entropy
        try:
            self._play(entry)
        finally:
            entropy.current.source = None

    def _give_entropy(self, bits: int) -> int:
        return self._entropy.popleft() if self._entropy else entropy.fresh(bits)

    def _play(self, entry: Any) -> None:
        if type(entry) is int:
            self._step(type(self._like)(entry))
        elif type(entry) is bytes:
            self._step(np.frombuffer(entry, self._like.dtype).reshape(self._like.shape).copy())
        elif entry[0] == "step":
            if _is_numbers(action := pickle.loads(entry[1])):
                self._like = action.copy()
            self._step(action)
        elif entry[0] == "entropy":
            self._entropy.append(entry[1])
        elif entry[0] == "streams":
            numpy, python = (global_streams.Copied(*one) if type(one) is list else one for one in entry[1:3])
            global_streams.load_all(numpy, python, entry[3])
        elif entry[0] == "reset":
            self._call("reset", ({},))
        elif entry[0] == "call":
            self._call(*pickling.loads(entry[1]))
        else:
            self._fail(*pickling.loads(entry[1]))

    def _step(self, action: Any) -> None:
        self.steps += 1
        self._digest.add_step(self._subject.step(action))

    def _call(self, function: Any, args: tuple[Any, ...]) -> None:
        if function == "reset":
            self._digest.add_reset(self._subject.reset(**args[0]))
        elif isinstance(function, str):
            getattr(self._subject, function)(*args)
        else:
            function(self._subject.env, *args)

    def _fail(self, function: Any, args: tuple[Any, ...]) -> None:
        """Repeat a call that has raised, for what it may have changed before that."""
        try:
            self._call(function, args)
        except Exception:
            return
