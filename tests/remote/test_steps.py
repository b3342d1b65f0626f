import concurrent.futures
import contextlib
import dataclasses
import selectors
import socket
import threading

import grpc
import numpy as np
import pytest
from gymnasium import spaces

from mprunner import ClosedError, MultiEpisodeRunner, SpaceMismatch, tree
from mprunner.remote import RefusedError, SendError, StepData, StepSender, StepServer, wire
from mprunner.remote.grpc import protocol, protos
from mprunner.replay import ReplayBuffer
from tests.envs import Counting, cycle
from tests.remote.spaces import FIXED

HOST, WAIT = "127.0.0.1", 60
PAIR = spaces.Box(-np.inf, np.inf, (2,), np.float32)


class Recording(ReplayBuffer):
    """A real buffer that also lists what it was given, and can be held up."""

    def __init__(self, observation_space=PAIR, action_space=None, **kwargs):
        super().__init__(100_000, observation_space, action_space or spaces.Discrete(3), **kwargs)
        self.added, self.open, self.entered = [], threading.Event(), threading.Event()
        self.open.set()

    def add(self, data, *, stream=None):
        self.entered.set()
        assert self.open.wait(WAIT)
        super().add(data, stream=stream)
        self.added.append(data)

    def all(self, name):
        return tree.apply(lambda *parts: np.concatenate(parts), *(getattr(history, name) for history in self.added))


def count_up(sender, numbers, last):
    for number in numbers:
        sender.collect(np.array([sender.rollout_id, number], np.float32), number % 3, number, number == last)


def assert_counted(buffer, rollout_id, count):
    own = buffer.all("obs")[:, 0] == rollout_id
    assert buffer.all("obs")[own, 1].tolist() == buffer.all("reward")[own, 0].tolist() == list(range(count))
    assert buffer.all("next_obs")[own, 1].tolist() == [*range(1, count), 0]


@pytest.mark.parametrize("one_by_one", [False, True])
def test_terminal_and_truncated_steps_pair_as_in_kiox(one_by_one, monkeypatch):
    if one_by_one:
        monkeypatch.setattr(protos, "BATCH_STEPS", 1)
    flags = [(0, None), (1, None), (0, False), (0, False), (0, True), (0, True), (1, True), (1, False), (0, None)]
    buffer = Recording()
    with StepServer(buffer) as server, StepSender(HOST, server.port, 0) as sender:
        for number, (terminal, timeout) in enumerate(flags, 1):
            sender.collect([number, number], 1, number / 2, terminal, timeout)
    assert buffer.all("obs")[:, 0].tolist() == [1, 2, 3, 4, 7, 8]
    assert buffer.all("next_obs")[:, 0].tolist() == [2, 0, 4, 5, 0, 0]
    assert buffer.all("reward")[:, 0].tolist() == [0.5, 1, 1.5, 2, 3.5, 4]
    assert buffer.all("terminated")[:, 0].tolist() == [0, 1, 0, 0, 1, 1]
    assert buffer.all("truncated")[:, 0].tolist() == [0, 0, 0, 1, 0, 0]
    assert buffer.all("first")[:, 0].tolist() == [1, 0, 1, 0, 1, 1]
    assert len(buffer) == 6


@pytest.mark.parametrize("name", FIXED)
def test_every_dtype_and_nesting_arrives_exactly(name):
    space = FIXED[name]
    space.seed(0)
    values, buffer = [space.sample() for _ in range(20)], Recording(space, space)
    with StepServer(buffer) as server, StepSender(HOST, server.port, 0) as sender:
        for value in values:
            sender.collect(value, value, 0.1, True)
    np.testing.assert_equal(buffer.all("obs"), tree.apply(lambda *rows: np.stack(rows), *values))
    assert len(buffer) == 20


def test_collect_copies_the_step():
    buffer, obs = Recording(), np.zeros(2, np.float32)
    with contextlib.closing(StepServer(buffer)) as server, StepSender(HOST, server.port, 0) as sender:
        for number in range(5):
            obs[1] = number
            sender.collect(obs, 0, number, number == 4)
        server.start()
    assert_counted(buffer, 0, 5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        StepData(obs, 0, 0.0, 0.0, False).reward = 1


def test_rollouts_stay_apart_while_the_buffer_is_sampled():
    buffer = Recording(n_step=3, gamma=1.0)

    def send(rollout_id):
        with StepSender(HOST, server.port, rollout_id, max_bytes=50_000) as sender:
            count_up(sender, range(1000), 999)

    with StepServer(buffer) as server, concurrent.futures.ThreadPoolExecutor() as threads:
        sending = [threads.submit(send, rollout_id) for rollout_id in (1, 2, 3)]
        while concurrent.futures.wait(sending, 0.002).not_done:
            if len(buffer):
                batch = buffer.sample(64)
                assert ((batch.next_obs[:, 0] == batch.obs[:, 0]) | batch.terminated).all()
        assert [future.result() for future in sending] == [None] * 3
    for rollout_id in (1, 2, 3):
        assert_counted(buffer, rollout_id, 1000)
    batch = buffer.sample(1000)
    inner = batch.obs[:, 1] < 997
    np.testing.assert_array_equal(batch.reward[inner], 3 * batch.obs[inner, 1] + 3)


def test_a_buffer_of_stacked_frames_gets_a_zero_frame_after_termination():
    buffer = Recording(spaces.Box(0, 9, (3, 1), np.uint8), frame_stack=3)
    with StepServer(buffer) as server, StepSender(HOST, server.port, 0) as sender:
        sender.collect([[1], [2], [3]], 0, 0, False)
        sender.collect([[2], [3], [4]], 0, 0, True)
    assert buffer.all("next_obs")[..., 0].tolist() == [[2, 3, 4], [3, 4, 0]]


@contextlib.contextmanager
def flaky_relay(port, every):
    """Forwards to `port`, and cuts each connection after `every` bytes from the server, which are lost with it."""
    cuts, (bell, rope) = [], socket.socketpair()

    def relay():
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
            for source in (listener, bell):
                selector.register(source, selectors.EVENT_READ)
            while (key := selector.select()[0][0]).fileobj is not bell:
                if key.fileobj is listener:
                    near, far = map(stack.enter_context, (listener.accept()[0], socket.create_connection((HOST, port))))
                    selector.register(near, selectors.EVENT_READ, [far, np.inf])
                    selector.register(far, selectors.EVENT_READ, [near, every])
                    continue
                with contextlib.suppress(ConnectionError):
                    data = key.fileobj.recv(1 << 16)
                    key.data[1] -= len(data)
                    if data and key.data[1] > 0:
                        key.data[0].sendall(data)
                        continue
                cuts.append(key.data[1] <= 0)
                for end in (key.fileobj, key.data[0]):
                    selector.unregister(end)
                    end.close()

    with bell, rope, socket.create_server((HOST, 0)) as listener, concurrent.futures.ThreadPoolExecutor() as threads:
        running = threads.submit(relay)
        try:
            yield listener.getsockname()[1], cuts
        finally:
            rope.send(b"!")
            running.result()


def test_dropped_connections_lose_and_double_nothing():
    buffer = Recording()
    with StepServer(buffer) as server, flaky_relay(server.port, every=1000) as (port, cuts):  # noqa: SIM117
        with StepSender(HOST, port, 4, max_bytes=5_000) as sender:
            count_up(sender, range(1000), 999)
    assert sum(cuts) >= 3
    assert_counted(buffer, 4, 1000)


def test_a_restarted_server_carries_on():
    buffer = Recording()
    with StepServer(buffer) as server, StepSender(HOST, server.port, 0) as sender:
        count_up(sender, range(500), None)
        assert buffer.entered.wait(WAIT)
        server.stop()
        count_up(sender, range(500, 600), 599)
        server.start()
    assert_counted(buffer, 0, 600)


def test_a_full_queue_holds_collect_up():
    buffer = Recording()
    buffer.open.clear()
    with StepServer(buffer) as server, StepSender(HOST, server.port, 0, max_bytes=5_000) as sender:  # noqa: SIM117
        with concurrent.futures.ThreadPoolExecutor() as threads:
            sending = threads.submit(count_up, sender, range(100), 99)
            assert buffer.entered.wait(WAIT)
            held = concurrent.futures.wait([sending], 0.2).not_done
            buffer.open.set()
    assert held
    assert_counted(buffer, 0, 100)


def test_stop_reports_the_steps_that_found_no_server(silent_port):
    sender = StepSender(HOST, silent_port, 0, patience=0.5)
    count_up(sender, range(7), None)
    with pytest.raises(SendError, match=r"7 steps .* could not reach") as caught:
        sender.stop()
    assert caught.value.unsent == 7
    sender.stop()


def test_collect_raises_the_threads_failure_instead_of_waiting(silent_port):
    with StepSender(HOST, silent_port, 0, max_bytes=1, patience=0.05) as sender:  # noqa: SIM117
        with pytest.raises(SendError, match="1 steps"):
            count_up(sender, range(2), None)


def test_a_stuck_server_does_not_hang_stop():
    buffer = Recording()
    buffer.open.clear()
    with StepServer(buffer) as server:
        sender = StepSender(HOST, server.port, 0, patience=0.3)
        count_up(sender, [0], 0)
        with pytest.raises(SendError, match="confirmed no step"):
            sender.stop()
        buffer.open.set()


@pytest.mark.parametrize(("obs", "action", "problem"), [([1, 2, 3], 0, r"shape \(2,\)"), ([1, 2], 0.5, "0.5")])
def test_steps_before_one_that_does_not_fit_are_stored(obs, action, problem):
    buffer = Recording()
    with contextlib.closing(StepServer(buffer)) as server:
        sender = StepSender(HOST, server.port, 0)
        count_up(sender, range(10), 9)
        sender.collect(obs, action, 0, False)
        count_up(sender, range(2), None)
        server.start()
        with pytest.raises(SendError, match=f"3 steps .*{problem}") as caught:
            sender.stop()
    assert isinstance(caught.value.__cause__, SpaceMismatch)
    assert_counted(buffer, 0, 10)


def test_a_new_sender_starts_a_new_episode_and_displaces_the_old():
    buffer = Recording()
    with StepServer(buffer) as server:
        old = StepSender(HOST, server.port, 0, max_bytes=1)
        old.collect([9, 9], 0, 0, False, True)
        old.collect([9, 9], 0, 0, False)  # returns once the server has the first
        while server._service._rollouts._rollouts[0].expected < 2:
            old._thread.join(0.001)
        with StepSender(HOST, server.port, 0) as new:
            count_up(new, range(3), 2)
        old.collect([9, 9], 0, 0, True)
        with pytest.raises(SendError, match="newer sender") as caught:
            old.stop()
    assert isinstance(caught.value.__cause__, RefusedError) and len(buffer) == 3
    assert_counted(buffer, 0, 3)


def test_bad_arguments_are_named(silent_port):
    for arguments, name in [
        ((HOST, 0, 0), "port"),
        ((HOST, silent_port, -1), "rollout_id"),
        ((f"{HOST}:1", 1, 0), "host"),
    ]:
        with pytest.raises(ValueError, match=name):
            StepSender(*arguments)
    with pytest.raises(TypeError, match="buffer"):
        StepServer([])
    with StepSender(HOST, silent_port, 0) as sender, pytest.raises(TypeError, match="observation"):
        sender.collect({"name": "text"}, 0, 0, False)
    with pytest.raises(ClosedError):
        sender.collect([0, 0], 0, 0, False)


def test_a_port_is_one_servers_until_it_stops():
    with contextlib.closing(StepServer(Recording())) as server, pytest.raises(OSError, match="port is taken"):
        StepServer(Recording(), port=server.port)
    with StepServer(Recording(), port=server.port) as again:
        assert again.port == server.port


def test_workers_can_be_forked_beside_a_server():
    buffer = Recording()
    with StepServer(buffer) as server, StepSender(HOST, server.port, 0) as sender:
        count_up(sender, range(5), None)
        assert buffer.entered.wait(WAIT)
        with MultiEpisodeRunner(Counting) as runner:
            assert runner.rollout(cycle, 4).obs.shape == (4, 2, 4)
            count_up(sender, range(5, 10), 9)
    assert_counted(buffer, 0, 10)


HELLO = protocol.serialized(wire.pack(["hello", 1, 0, bytes(16), False, 0]))
ONE_STEP = [bytes(8), bytes(8), bytes(8), b"\1", b"\1"]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([b"\xff"], "protobuf"),
        ([protocol.serialized(wire.pack(["hello", 2]))], "version 1"),
        ([protocol.serialized(wire.pack(["hello", 1, -1, bytes(16), False, 0]))], "rollout_id"),
        ([HELLO, protocol.serialized(wire.pack(["steps", 0, 1 << 40], *ONE_STEP))], "1 to 8192 steps"),
        ([HELLO, protocol.serialized(wire.pack(["steps", 0, 2], *ONE_STEP))], "expected 16 bytes"),
        ([HELLO, protocol.serialized(wire.pack(["steps", 5, 1], *ONE_STEP))], "expected step 0"),
        ([HELLO, bytes(5 << 20)], "larger than max"),
    ],
)
def test_a_bad_stream_is_refused_with_its_reason_and_harms_nobody(messages, reason):
    buffer = Recording()
    with StepServer(buffer) as server, StepSender(HOST, server.port, 1) as sender:
        count_up(sender, range(2), None)
        with grpc.insecure_channel(f"{HOST}:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:  # noqa: SIM117
            with pytest.raises(grpc.RpcError, match=reason):
                list(channel.stream_stream(protos.STREAM)(iter(messages), timeout=WAIT))
        count_up(sender, range(2, 4), 3)
    assert len(buffer) == 4
    assert_counted(buffer, 1, 4)
