"""Recurrent state: its forms, and that keeping it in the policy's own arrays changes no value."""

import gc
import itertools

import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, SpaceMismatch
from mprunner.jobs import checkpoint
from mprunner.multi import collector_of
from mprunner.serialize import pickling
from tests.envs import Counting
from tests.reference import assert_same

LAYOUTS = [{}, {"n_workers": 1}, {"inference": "central"}, {"inference": "central", "batch": False}]


class Counter(torch.nn.Module):
    """Its state is 7 plus the episode's steps, batched on the second axis. `how` says where it puts the new one."""

    def __init__(self, how, size):
        super().__init__()
        self.how, self.size, self.rooms, self.turn = how, size, {}, 0
        self.register_buffer("constant", torch.full((2, 2, size), 7.0))
        self.register_buffer("wide_constant", torch.full((2, 4, size), 7.0))

    def initial_state(self, count):
        return [torch.full((2, count, self.size), 7.0), torch.zeros(2, count, self.size)]

    def forward(self, obs, state):
        own, other = state
        assert own.is_contiguous() and own.dtype == torch.float32
        seen = {"least": own.amin((0, 2)), "most": own.amax((0, 2)), "other": other[0, :, 0].clone()}
        if self.how == "in place":
            own += 1
        elif self.how == "scratch":
            self.turn += 1
            new = own + 1
            own = self.rooms.setdefault(self.turn % 2, torch.empty_like(own)).copy_(new)
        elif self.how == "strided":
            own = (own + 1).transpose(0, 1).contiguous().transpose(0, 1)
        else:
            own = (own + 1).double() if self.how == "double" else own + 1
        constant = self.constant if len(obs) == 2 else self.wide_constant
        return {"action": torch.zeros(len(obs)), "state": [own, own if self.how == "twice" else constant], **seen}


@pytest.mark.filterwarnings("ignore:the policy Counter changes '(turn|rooms)")
@pytest.mark.parametrize("options", LAYOUTS)
@pytest.mark.parametrize("size", [1, 4096])
@pytest.mark.parametrize("how", ["new", "in place", "scratch", "strided", "double", "twice"])
def test_the_state_is_right_wherever_the_policy_puts_it(how, size, options):
    policy = Counter(how, size)
    with MultiEpisodeRunner(Counting, envs_per_runner=2, **options) as runner:
        batches = [runner.rollout(policy, steps) for steps in (1, 9, 1, 12, 2)]
        episodes = list(runner.episodes(policy, 5))
    for result in batches + episodes:
        t = result.obs[: len(result.action), ..., 2]
        assert_same(result.extras, {"least": 7 + t, "most": 7 + t, "other": (t > 0) * (7 + t * (how == "twice"))})
    for batch, following in itertools.pairwise(batches):
        assert type(batch.final_state) is list
        assert_same(batch.final_state[0][1, :, -1], 7 + batch.next_obs[-1, :, 2])
        assert_same(following.initial_state[0][1, :, -1], 7 + following.obs[0, :, 2])
    assert (policy.constant == 7).all() and (policy.wide_constant == 7).all()


def test_between_steps_the_state_stays_in_the_policys_arrays():
    class Cache:
        def initial_state(self, count):
            return {"cache": np.zeros((count, 10_000)), "address": np.zeros(count, np.int64)}

        def __call__(self, obs, state):
            cache = state["cache"] + 1
            new = {"cache": cache, "address": np.full(len(obs), cache.ctypes.data)}
            return {"action": [0, 0], "state": new, "same": state["address"] == state["cache"].ctypes.data}

    with MultiEpisodeRunner(Counting, envs_per_runner=2) as runner:
        batch = runner.rollout(Cache(), 20)
    assert_same(batch.extras["same"], ~batch.first)


def test_large_initial_states_may_differ_between_envs():
    class Numbered:
        def initial_state(self, count):
            return np.repeat(np.arange(count)[:, None] // 2, 5000, 1)

        def __call__(self, obs, state):
            return {"action": [0] * 3, "state": state + 0, "seen": state[:, 0]}

    with MultiEpisodeRunner(Counting, n_runners=1, envs_per_runner=3) as runner:
        assert runner.rollout(Numbered(), 20).extras["seen"].tolist() == [[0, 0, 1]] * 20


class Layers:
    def __init__(self, widths):
        self.widths = widths

    def initial_state(self, count):
        return [{"layers": [np.zeros((count, width), np.float32) for width in self.widths]}, [0] * count]

    def __call__(self, obs, state):
        layers, steps = state[0]["layers"], state[1]
        assert type(layers) is list
        new = ({"layers": [layer + np.float64(1) for layer in layers]}, steps + 1)
        return {"action": [0] * len(obs), "state": new, "seen": layers[1][:, 0] + steps}


def test_lists_are_containers_unless_they_are_the_batch():
    with MultiEpisodeRunner(Counting) as runner:
        batch = runner.rollout(Layers((4, 8)), 9)
    assert_same(batch.extras["seen"], 2.0 * batch.obs[..., 2].astype(float))
    assert [tuple(layer.shape) for layer in batch.torch().final_state[0]["layers"]] == [(2, 4), (2, 8)]


def test_a_checkpoint_in_which_a_list_was_stacked_still_has_its_state():
    policy = Layers((4, 4))
    with MultiEpisodeRunner(lambda: Counting(99), n_runners=1) as runner:
        runner.rollout(policy, 3)
        state = runner.state_dict()
        saved = pickling.loads(state["runners"][0])
        saved["memory"] = ({"layers": 1}, 0), [np.full((1, 2, 4), 3, np.float32), np.array([3])]
        state["runners"] = [pickling.dumps(saved)]
        runner.load_state_dict(state | {"digest": checkpoint._digest(state)})
        assert runner.rollout(policy, 1).extras["seen"].item() == 6


class Narrow(torch.nn.GRUCell):
    def initial_state(self, count):
        return torch.zeros(count, 4, dtype=torch.bfloat16), torch.zeros(count)

    def forward(self, obs, state):
        hidden = super().forward(obs, state[0])
        return {"action": hidden[:, :3].argmax(1), "state": (hidden, state[1].bfloat16() + 1), "hidden": hidden}


@pytest.mark.parametrize("options", [{}, {"inference": "central"}])
def test_bfloat16_survives(options):
    policy = Narrow(4, 4).bfloat16()
    with MultiEpisodeRunner(lambda: Counting(99), n_runners=1, **options) as runner:
        runner.rollout(policy, 2)
        runner.load_state_dict(runner.state_dict())
        batch = runner.rollout(policy, 3).torch()
    state = batch.initial_state
    assert [leaf.dtype for leaf in state] == [torch.bfloat16, torch.float32] and state[1] == 2
    for obs in batch.obs:
        state = policy(obs.bfloat16(), state)["state"]
    assert torch.equal(state[0], batch.final_state[0])


@pytest.mark.parametrize(
    ("initial", "new", "message"),
    [
        (lambda n: np.zeros(n, int), lambda s: s + 0.5, "values that int64 can hold, found 0.5"),
        (lambda n: np.zeros((n, 1)), lambda s: np.hstack([s, s]), r"expected shape \(1, 1\), found shape \(1, 2\)"),
        (lambda n: [np.zeros(n)] * 2, lambda s: s[:1], "expected initial_state's nesting"),
        (lambda n: np.zeros(n), lambda s: None, 'expected a dict with "action" and "state"'),
        (lambda n: object(), lambda s: s, "expected arrays or tensors in tuples, lists and dicts"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(initial, new, message):
    def policy(obs, state):
        return {"action": [0], "state": new(state)}

    policy.initial_state = initial
    with MultiEpisodeRunner(Counting) as runner, pytest.raises(SpaceMismatch, match=message):
        runner.rollout(policy, 1)


@pytest.mark.parametrize("inference", ["local", "central"])
def test_a_dropped_result_with_a_large_state_is_freed_without_the_collector(inference):
    class Large:
        def initial_state(self, count):
            return [np.zeros((count, 1 << 15), np.float32)]

        def __call__(self, obs, state):
            return {"action": np.zeros(len(obs), int), "state": state}

    with MultiEpisodeRunner("CartPole-v1", inference=inference) as runner:
        gc.disable()
        try:
            for _ in range(6):
                runner.rollout(Large(), 3).torch()
                assert not collector_of(runner).ring.owners()
        finally:
            gc.enable()
