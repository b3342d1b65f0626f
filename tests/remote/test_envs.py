import collections
import concurrent.futures
import dataclasses
import datetime
import enum
import linecache
import os
import signal
import subprocess
import sys
import threading
import types
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import zmq

from mprunner import ClosedError, MultiEpisodeRunner, SpaceMismatch, WorkerError
from mprunner.remote import RefusedError, RemoteEnvClient, RemoteEnvServer, carrier, wire
from tests.envs import Counting, cycle
from tests.policy import test_inputs
from tests.remote.spaces import EVERY, Echo

WAIT = 60


def gather(server, count):
    answers = {}
    while len(answers) < count:
        arrived = server.collect_async(WAIT)
        assert arrived
        answers |= arrived
    return answers


class Closing(Counting):
    closed = 0

    def close(self):
        self.closed += 1


class Finishing(Closing):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def step(self, action):
        self.left -= 1
        return super().step(action)

    def is_finish(self):
        return self.left <= 0


class Held(Counting):
    """Steps only once it is let go."""

    def __init__(self):
        super().__init__()
        self.go = threading.Event()

    def step(self, action):
        assert self.go.wait(WAIT)
        return super().step(action)


def test_a_client_resets_unasked_and_then_answers_commands(server, dial):
    env = Closing(length=1)
    client = dial(server, env, seed=7)
    first = gather(server, 1)[0]
    assert (first.obs.tolist(), first.first, first.state) == ([7, 0, 0, 0], True, "running")
    assert (server.observation_space, server.action_space) == (env.observation_space, env.action_space)
    server.step_async({0: 2})
    step = gather(server, 1)[0]
    assert step.obs.tolist() == [7, 0, 1, 2] and step.obs.flags.writeable
    assert step[1:] == (1 + 0.1 * 7, True, False, {"t": 1}, False, "running")
    server.reset_async(0, seed=9)
    assert gather(server, 1)[0].obs.tolist() == [9, 0, 0, 0]
    server.close_async(0)
    last = gather(server, 1)[0]
    assert (last.obs, last.state) == (None, "closed")
    client.ended.result(WAIT)
    assert (env.closed, server.idle_clients) == (1, [])


@pytest.mark.parametrize("name", EVERY)
def test_every_kind_of_space_crosses_unchanged(server, dial, name):
    space = EVERY[name]
    space.seed(0)
    dial(server, Echo(space))
    gather(server, 1)
    assert server.action_space == space
    for _ in range(5):
        action = space.sample()
        server.step_async({0: action})
        np.testing.assert_equal(gather(server, 1)[0].obs, action)
    (episode,) = server.episodes("random", 1, timeout=WAIT)
    rows = server._router.carriers[0].codec.split
    for obs, action in zip(rows(episode.obs), rows(episode.action), strict=True):
        np.testing.assert_equal(list(obs)[1:], list(action))


def test_a_policy_gets_its_other_inputs(server, dial):
    for _ in range(2):
        dial(server, test_inputs.Informing())
    for episode in server.episodes(test_inputs.ECHO, 5, seed=0, timeout=WAIT):
        steps = np.arange(len(episode))
        np.testing.assert_array_equal(episode.inputs["episode_step"], steps)
        np.testing.assert_array_equal(episode.inputs["prev_action"], [0, *episode.action[:-1]])
        np.testing.assert_array_equal(episode.inputs["prev_reward"], np.float32([0, *episode.reward[:-1]]))
        np.testing.assert_array_equal(episode.inputs["info.task.goal"], episode.obs[:-1, 1:3])
        np.testing.assert_array_equal(episode.extras["seen"]["action_mask"], test_inputs.mask_at(steps))
    for episode in server.episodes("legal", 9, timeout=WAIT):
        assert (episode.action != np.arange(len(episode)) % 3).all()


def test_options_and_infos_carry_arrays(server, dial):
    dial(server, Echo(EVERY["discrete"]))
    gather(server, 1)
    options = {"goal": np.arange(6, dtype=np.int16).reshape(2, 3).T, 3: [None, "\udc80", b"x", np.float32(0.5)]}
    server.reset_async(0, seed=1, options=options)
    info = gather(server, 1)[0].info
    np.testing.assert_equal(info, {"seed": 1, "options": options})
    assert info["options"]["goal"].dtype == np.int16
    with pytest.raises(TypeError, match=r"options.*object"):
        server.reset_async(0, options={"x": object()})


class Reporting(Counting):
    """Gives `info` on each reset."""

    def __init__(self, info):
        super().__init__()
        self.info = info

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.info


class Outcome(enum.Enum):
    CRASHED = "crashed"


@dataclasses.dataclass
class Contact:
    force: np.ndarray
    outcome: Outcome


def test_what_envs_commonly_report_arrives_as_plain_data(server, dial):
    sent_and_arrived = {
        "set": ({"kettle"}, ["kettle"]),
        "deque": (collections.deque([1, 2]), [1, 2]),
        "dataclass": (Contact(np.ones(2), Outcome.CRASHED), {"force": np.ones(2), "outcome": "crashed"}),
        "namespace": (types.SimpleNamespace(lane=range(2)), {"lane": [0, 1]}),
        "texts": (np.array([["a", "bc"]]), [["a", "bc"]]),
        "objects": (np.array([None, {"a": 1}]), [None, {"a": 1}]),
        "time": (datetime.datetime(2020, 1, 2, 3, 4), "2020-01-02T03:04:00"),
        "day": (np.datetime64("2020-01-02"), "2020-01-02"),
        "days": (np.array(["2020-01-02"], "M8[D]"), ["2020-01-02"]),
        "path": (Path("maps/town"), "maps/town"),
        "keys": ({0.5: 1, None: 2, Outcome.CRASHED: 3}, {0.5: 1, None: 2, "crashed": 3}),
    }
    dial(server, Reporting({key: pair[0] for key, pair in sent_and_arrived.items()}))
    np.testing.assert_equal(gather(server, 1)[0].info, {key: pair[1] for key, pair in sent_and_arrived.items()})


@pytest.mark.needs_extras
def test_a_tensor_in_an_info_arrives_as_an_array(server, dial):
    import torch

    dial(server, Reporting({"cost": torch.tensor([0.5, 2.0], requires_grad=True)}))
    cost = gather(server, 1)[0].info["cost"]
    assert (cost.dtype, cost.tolist()) == (np.float32, [0.5, 2.0])


def _containing_itself():
    info = {}
    info["all"] = info
    return info


@pytest.mark.parametrize(
    ("info", "words"),
    [
        ({"kept": 1, "sim": {"handles": [object()]}}, r"info\['sim'\]\['handles'\]\[...\]: .*found <object"),
        ({"visits": {(0, 1): 2}}, r"info\['visits'\]: .*as keys"),
        ({"same": {Outcome.CRASHED: 1, "crashed": 2}}, r"info\['same'\]: "),
        ({"seed": 1 << 64}, r"info\['seed'\]: .*64 bits"),
        ({"spectrum": np.array([1j])}, r"info\['spectrum'\]: "),
        (_containing_itself(), r"info\['all'\]\['all'\].*deep"),
        ([1], "info: expected a dict"),
    ],
)
def test_an_info_that_cannot_be_sent_is_an_error_on_both_ends(server, dial, info, words):
    client = dial(server, Reporting(info))
    with pytest.raises(TypeError, match=f"{words}.*wrapper"):
        gather(server, 1)
    with pytest.raises(TypeError, match=words):
        client.ended.result(WAIT)


def test_a_custom_space_is_refused_by_name(silent_port):
    class Molecules(gym.Space):
        pass

    with pytest.raises(TypeError, match=r"obs\['m'\].*Molecules"):
        RemoteEnvClient(Echo(gym.spaces.Dict({"m": Molecules()})), "127.0.0.1", silent_port)


def test_a_multi_agent_env_is_refused(silent_port):
    from mpe2 import simple_v3

    with pytest.raises(TypeError, match="multi-agent"):
        RemoteEnvClient(simple_v3.parallel_env, "127.0.0.1", silent_port)


def test_resolve_command_needs_no_server(silent_port):
    with RemoteEnvClient(Closing, "127.0.0.1", silent_port) as client:
        assert client.resolve_command("reset", {"seed": 3}).obs.tolist() == [3, 0, 0, 0]
        assert client.resolve_command("step", 1).state == "running"
        with pytest.raises(ValueError, match=r"command.*'dance'"):
            client.resolve_command("dance")
        assert client.resolve_command("close").state == "closed"
    assert client.env.closed == 1


def test_is_finish_ends_a_client_with_its_last_step(server, dial):
    client = dial(server, gym.Wrapper(Finishing(after=1)))
    gather(server, 1)
    server.step_async({0: 1})
    last = gather(server, 1)[0]
    assert (last.obs.tolist(), last.state) == ([0, 0, 1, 1], "closed")
    client.ended.result(WAIT)


def test_collect_returns_whoever_is_ready_and_a_busy_client_is_not_lost(dial):
    with RemoteEnvServer(heartbeat=0.1) as server:
        slow = Held()
        dial(server, slow)
        gather(server, 1)
        dial(server, Counting())
        gather(server, 1)
        server.step_async({0: 0, 1: 0})
        assert list(server.collect_async(WAIT)) == [1]
        assert server.collect_async(0) == server.collect_async(0.8) == {}
        slow.go.set()
        assert server.collect_async(WAIT)[0].state == "running"


def test_bad_commands_send_nothing(server, dial):
    dial(server, Counting())
    dial(server, Counting())
    gather(server, 2)
    with pytest.raises(SpaceMismatch, match="remote env 1: action"):
        server.step_async({0: 1, 1: 0.5})
    with pytest.raises(ValueError, match="5, which is not connected"):
        server.step_async({0: 1, 5: 1})
    with pytest.raises(TypeError, match="dict from client"):
        server.step_async([1, 1])
    assert server.idle_clients == [0, 1]
    server.step_async({0: 1})
    with pytest.raises(ValueError, match="owes an answer"):
        server.reset_async(0)


class Odd(Exception):
    pass


@pytest.mark.parametrize(("raised", "seen"), [(ZeroDivisionError, ZeroDivisionError), (Odd, WorkerError)])
def test_an_exception_reaches_the_server_and_spares_the_others(server, dial, raised, seen):
    class Broken(Counting):
        def step(self, action):
            raise raised("the gearbox")

    broken = dial(server, Broken())
    gather(server, 1)
    dial(server, Counting())
    gather(server, 1)
    server.step_async({0: 0})
    with pytest.raises(seen, match="the gearbox") as caught:
        server.collect_async(WAIT)
    assert "in step" in str(caught.value.__cause__) and caught.value.__notes__ == ["in remote env 0"]
    assert isinstance(broken.ended.exception(WAIT), raised)
    server.step_async({0: 0, 1: 0})
    assert {client: answer.state for client, answer in gather(server, 2).items()} == {0: "closed", 1: "running"}


def test_closing_the_server_ends_its_clients(server, dial):
    clients = [dial(server, Closing()) for _ in range(2)]
    gather(server, 2)
    server.close()
    assert [(client.ended.result(WAIT), client.env.closed) for client in clients] == [(None, 1)] * 2
    with pytest.raises(ClosedError):
        server.collect_async(0)


def test_close_from_another_thread_ends_a_wait(server, dial):
    client = dial(server, Counting())
    gather(server, 1)
    client.close()
    client.ended.result(WAIT)
    assert gather(server, 1)[0].state == "closed"
    with concurrent.futures.ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.collect_async)
        server.close()
        assert isinstance(waiting.exception(WAIT), ClosedError)


def test_connect_gives_up_without_a_server(silent_port):
    with RemoteEnvClient(Counting(), "127.0.0.1", silent_port, timeout=0.05) as client:  # noqa: SIM117
        with pytest.raises(TimeoutError, match="no server"):
            client.connect()


def test_a_taken_port_is_an_error(server):
    with pytest.raises(OSError, match="cannot listen"):
        RemoteEnvServer(*server.get_address_port())


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_server_finds_a_dead_client(server, how):
    address = "{}:{}".format(*server.get_address_port())
    with subprocess.Popen([sys.executable, "-m", "mprunner", "connect", "CartPole-v1", address]) as process:
        try:
            assert gather(server, 1)[0].first
            os.kill(process.pid, how)
            assert gather(server, 1)[0].state == "closed"
        finally:
            process.kill()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_client_finds_a_dead_server(how):
    code = "import mprunner.remote as r; s = r.RemoteEnvServer(); print(s.get_address_port()[1], flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            client = RemoteEnvClient(Closing(), "127.0.0.1", int(process.stdout.readline()), heartbeat=0.1)
            client.connect()
            os.kill(process.pid, how)
            with pytest.raises(ConnectionError, match="lost the server"):
                client.run()
            assert client.env.closed == 1
        finally:
            process.kill()


def test_a_client_with_other_spaces_is_told_so(dial):
    with RemoteEnvServer(observation_space=Counting().observation_space) as server:
        wrong = dial(server, Echo(EVERY["box"]))
        while not wrong.ended.done():
            assert server.collect_async(0.01) == {}
        with pytest.raises(RefusedError, match=r"obs: expected the space Box.*\(4,\).*found Box.*\(2, 3\)"):
            wrong.ended.result()
        assert server.action_space is None


HELLO = carrier.hello(*(carrier.Carrier(s, "") for s in (Counting().observation_space, Counting().action_space)))


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([[b"\xc1"]], "msgpack"),
        ([wire.pack(["step"])], "'hello' first"),
        ([wire.pack(["hello", 99])], "version 1"),
        ([[bytes(wire.MAX_HEADER_BYTES + 1)]], "header of at most"),
        ([[b""] * (wire.MAX_FRAMES + 1)], "frames"),
        ([HELLO, wire.pack(["reset", "running", {}], bytes(15))], "expected 16 bytes"),
        ([HELLO, wire.pack(["reset", "running", {}], bytes(16), b"")], "end of the message"),
        ([HELLO, wire.pack(["reset", "asleep", {}], bytes(16))], "state"),
        ([HELLO, wire.pack(["step", "running", 0.0, False, False, {}], bytes(16))], "answer to 'reset'"),
    ],
)
def test_a_bad_message_is_refused_with_its_reason_and_harms_nobody(server, dial, messages, reason):
    dial(server, Counting())
    gather(server, 1)
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect("tcp://{}:{}".format(*server.get_address_port()))
        for message in messages:
            socket.send_multipart(message)
        kind = "ping"
        while kind == "ping":
            assert server.collect_async(0.01) == {}
            if socket.poll(0):
                kind, fields, _ = wire.unpack(socket.recv_multipart())
    assert kind == "refused" and reason in fields[0]
    server.step_async({0: 1})
    assert gather(server, 1)[0].obs.tolist() == [0, 0, 1, 1]


class Summing:
    """A recurrent policy that adds up its episode's step numbers."""

    def initial_state(self, count):
        return np.ones((1, count))

    def __call__(self, obs, state):
        state = state + obs[:, 2] + obs[:, 0]
        return {"action": state[0].astype(np.int64) % 3, "state": state, "sum": state[0]}


def same_episodes(found, expected):
    np.testing.assert_equal(list(map(vars, found)), list(map(vars, expected)))
    for name in ("obs", "action", "reward", "terminated", "truncated"):
        assert getattr(found[0], name).dtype == getattr(expected[0], name).dtype


def local_episodes(policy, n, seed):
    with MultiEpisodeRunner(Counting, n_runners=1, n_workers=0) as runner:
        return list(runner.episodes(policy, n, seed=seed))


@pytest.mark.parametrize("policy", [cycle, Summing(), "random"], ids=["plain", "recurrent", "random"])
def test_episodes_equal_those_of_a_local_runner(server, dial, policy):
    for _ in range(3):
        dial(server, Counting())
    same_episodes(list(server.episodes(policy, 20, seed=5, timeout=WAIT)), local_episodes(policy, 20, 5))


def test_an_episode_whose_client_leaves_is_played_by_another(server, dial):
    dial(server, Finishing(after=2))
    gather(server, 1)
    dial(server, Counting())
    same_episodes(list(server.episodes(cycle, 4, seed=1, timeout=WAIT)), local_episodes(cycle, 4, 1))


def test_ready_clients_share_a_policy_call_and_keep_their_first_reset(server, dial):
    sizes = []

    def policy(obs):
        sizes.append(len(obs))
        return cycle(obs)

    for seed in (1, 2, 3):
        dial(server, Counting(), seed=seed)
    gather(server, 3)
    episodes = list(server.episodes(policy, 3, timeout=WAIT))
    assert sizes[0] == 3 and sum(sizes) == sum(map(len, episodes))
    assert sorted(episode.obs[0, :2].tolist() for episode in episodes) == [[1, 0], [2, 0], [3, 0]]


def test_a_new_iteration_takes_over_from_an_abandoned_one(server, dial):
    for _ in range(2):
        dial(server, Counting())
    old = server.episodes(cycle, 50, timeout=WAIT)
    next(old)
    same_episodes(list(server.episodes(cycle, 5, seed=2, timeout=WAIT)), local_episodes(cycle, 5, 2))
    with pytest.raises(ClosedError, match="another command"):
        next(old)


class Interrupt(BaseException):
    pass


def test_the_server_works_again_wherever_an_interrupt_lands(dial):
    def interrupt_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            if os.path.basename(frame.f_code.co_filename) not in ("router.py", "sockets.py"):
                return None
            # A signal cannot land on the line that only leaves a `with` block.
            if event == "line" and "with " not in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
                lines -= 1
                if not lines:
                    raise Interrupt
            return trace

        return trace

    expected, before = local_episodes(cycle, 2, 3), sys.gettrace()
    with RemoteEnvServer() as server:
        client = dial(server, Counting())
        gather(server, 1)
        for lines in range(1, 200):
            with pytest.raises(Interrupt):
                sys.settrace(interrupt_after(lines))
                list(server.episodes(cycle, 2, timeout=WAIT))
            sys.settrace(before)
            same_episodes(list(server.episodes(cycle, 2, seed=3, timeout=10)), expected)
        assert not client.ended.done()


def test_episodes_time_out_without_clients(server):
    with pytest.raises(TimeoutError, match="0 connected clients"):
        next(server.episodes(cycle, 1, timeout=0.01))
