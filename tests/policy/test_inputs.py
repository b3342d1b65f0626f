"""What a policy gets beside the observation, in every call and wherever it runs."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from mprunner import EpisodeRunner, MultiEpisodeRunner, Policy, SpaceMismatch, datasets, tree
from tests.envs import Counting
from tests.reference import assert_same
from tests.workers.watching import kill

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:.*cannot be rebuilt from its spec")

LAYOUTS = {
    "two workers": {"n_workers": 2},
    "one worker": {"n_workers": 1},
    "in-process": {"n_workers": 0},
    "forkserver": {"start_method": "forkserver"},
    "central": {"inference": "central"},
    "central in-process": {"inference": "central", "n_workers": 0},
    "central, each": {"inference": "central", "batch": False, "n_workers": 1},
}


def mask_at(t):
    return (np.arange(3) != np.asarray(t)[..., None] % 3).astype(np.int8)


class Informing(Counting):
    """Its mask and goal follow from its observation. It overwrites one info, as thrifty envs do."""

    def __init__(self, length=None):
        super().__init__(length)
        self.info = {"action_mask": np.zeros(3, np.int8), "task": {"goal": np.zeros(2)}}

    def inform(self):
        self.info["action_mask"][:], self.info["task"]["goal"][:] = mask_at(self.t), (self.episode, self.t)
        self.info["word"] = f"t{self.t}"
        return self.info

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self.inform()

    def step(self, action):
        return *super().step(action)[:4], self.inform()


def echo(obs, prev_action, prev_reward, done, env_id, episode_step, mask, goal, word):
    seen = {"prev_action": prev_action, "prev_reward": prev_reward, "first": done, "env_id": env_id}
    seen |= {"episode_step": episode_step, "action_mask": mask, "info.task.goal": goal}
    assert word == tuple(f"t{t:.0f}" for t in obs[:, 2]) or not all(word)
    return {"action": (mask * np.arange(1, 4)).argmax(1), "seen": seen}


ECHO = (
    Policy(echo)
    .with_inputs("prev_action", "prev_reward", "env_id", "episode_step", "info.word", done="first", mask="action_mask")
    .with_inputs(goal="info.task.goal")
)


def check(result, obs):
    """`base_seed=0` gives env i the tag i + 1."""
    tag, _, t, action = np.moveaxis(obs.astype(np.float64), -1, 0)
    expected = {
        "prev_action": action.astype(np.int64),
        "prev_reward": np.where(t > 0, t + 0.1 * tag, 0).astype(np.float32),
        "first": t == 0,
        "episode_step": t.astype(np.int64),
        "action_mask": mask_at(t.astype(int)).astype(bool),
        "info.task.goal": obs[..., 1:3].astype(np.float64),
    }
    assert_same({name: result.inputs[name] for name in expected}, expected)
    assert result.inputs["info.word"].ravel().tolist() == [f"t{one:.0f}" for one in t.ravel()]
    assert_same(result.extras["seen"], {name: result.inputs[name] for name in result.extras["seen"]})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_source_arrives_in_every_call(layout):
    with MultiEpisodeRunner(Informing, n_runners=2, envs_per_runner=2, base_seed=0, **LAYOUTS[layout]) as runner:
        for other in ("random", lambda obs: np.ones(len(obs), int), ECHO):
            for steps in [1] * 6 + [11]:
                runner.rollout(other, 2)
                batch = runner.rollout(ECHO, steps, next_obs=steps == 1)
                check(batch, batch.obs)
                assert_same(batch.inputs["env_id"], np.tile(np.arange(4), (steps, 1)))
        for _, batch in zip(range(3), runner.stream(ECHO, 5), strict=False):
            check(batch.flat(), batch.flat().obs)
        histories = runner.collect(ECHO, store=True)
        merged = EpisodeRunner.merge_histories(runner.observation_space, runner.action_space, *histories[::-1])
        check(merged, merged.obs)
        for k, episode in enumerate(runner.episodes(ECHO, 7, seed=1)):
            check(episode, episode.obs[:-1])
            assert set(episode.inputs["env_id"]) == {k % 4}
        assert runner.evaluate(ECHO, 3).returns.shape == (3,)


def test_inputs_go_on_after_a_checkpoint_and_in_a_long_episode():
    with MultiEpisodeRunner(lambda: Informing(150), base_seed=0) as runner:
        runner.rollout("random", 3)
        state = runner.state_dict()
        runner.reset()
        runner.load_state_dict(state)
        history = runner.collect(ECHO, store=True)[0]
    assert len(history.obs) == 147
    check(history, history.obs)


@pytest.mark.parametrize("inference", ["local", "central"])
def test_inputs_start_over_with_a_restarted_workers_episodes(inference):
    with MultiEpisodeRunner(lambda: Informing(150), max_restarts=1, inference=inference) as runner:
        runner.rollout(ECHO, 3)
        kill(runner.pids[1])
        with pytest.warns(RuntimeWarning, match="restart 1 of 1"):
            batch = runner.rollout(ECHO, 2)
    assert batch.inputs["episode_step"].tolist() == [[3, 0], [4, 1]]
    assert (batch.inputs["prev_reward"] > 0).tolist() == [[True, False], [True, True]]
    assert_same(batch.inputs["action_mask"], mask_at(batch.inputs["episode_step"]).astype(bool))


def test_a_single_runner_gives_them_too():
    with EpisodeRunner(Informing(), seed=1) as runner:
        runner.collect(ECHO, 2)
        action, history = runner.act(ECHO), runner.collect(ECHO, store=True)
    check(history, history.obs)
    assert action == history.action[0, 0]


def test_a_policy_that_asks_for_nothing_gets_nothing_stored():
    with MultiEpisodeRunner(Informing) as runner:
        runner.rollout(ECHO, 2)
        assert runner.rollout("random", 2).inputs == runner.rollout(lambda obs: [0], 2).inputs == {}


class Tensors(torch.nn.Linear):
    def forward(self, obs, prev_action, prev_reward, first, action_mask, goal):
        kinds = [one.dtype for one in (prev_action, prev_reward, first, action_mask, goal)]
        assert kinds == [torch.int64, torch.float32, torch.bool, torch.bool, torch.float32]
        action = super().forward(obs).masked_fill(~action_mask, -torch.inf).argmax(1)
        action_mask.zero_()  # its own copy
        return action


def test_a_module_gets_tensors_of_its_own():
    sources = "prev_action", "prev_reward", "first", "action_mask"
    with MultiEpisodeRunner(Informing, envs_per_runner=2) as runner:
        batch = runner.rollout(Policy(Tensors(4, 3)).with_inputs(*sources, goal="info.task.goal"), 9).flat().torch()
    assert batch.inputs["action_mask"].gather(1, batch.action[:, None]).all()


class InObservation(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(Counting())
        self.observation_space = spaces.Dict(x=self.env.observation_space, action_mask=spaces.MultiBinary(3))

    def observation(self, obs):
        return {"x": obs, "action_mask": mask_at(int(obs[2]))}


class ByMethod(Counting):
    def action_masks(self):
        return mask_at(self.t).astype(bool).tolist()


@pytest.mark.parametrize("env", [Informing, InObservation, lambda: gym.wrappers.TimeLimit(ByMethod(), 99)])
@pytest.mark.parametrize("options", [{}, {"inference": "central"}])
def test_legal_samples_among_the_legal_actions_wherever_the_mask_is(env, options):
    with MultiEpisodeRunner(env, envs_per_runner=2, base_seed=0, **options) as runner:
        batch = runner.rollout("legal", 60)
        runner.reset(seed=0)
        assert_same(runner.rollout("legal", 60).action, batch.action)
        assert len(list(runner.episodes("legal", 5))) == 5
    t = (batch.obs["x"] if isinstance(batch.obs, dict) else batch.obs)[..., 2].astype(int)
    assert {*zip(t.ravel() % 3, batch.action.ravel(), strict=True)} == {(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)}
    assert_same(batch.inputs["action_mask"], mask_at(t).astype(bool))


def test_legal_is_what_gymnasium_samples_under_taxis_mask():
    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    with MultiEpisodeRunner(taxi, n_runners=1, base_seed=0) as runner:
        batch = runner.rollout("legal", 50)
    env = gym.make(taxi)
    env.action_space.seed(1 + 2**32)
    _, info = env.reset(seed=1)
    for action in batch.action[:, 0]:
        assert action == env.action_space.sample(info["action_mask"])
        info = env.step(action)[4]


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_a_native_env_gives_them_in_each_autoreset_mode(mode):
    def make(count):
        return gym.vector.SyncVectorEnv([Informing] * count, autoreset_mode=mode)

    policy = Policy(lambda obs, mask, goal, first: mask.argmax(1))
    with MultiEpisodeRunner(make, native=True, envs_per_runner=3) as runner:
        batch = runner.rollout(policy.with_inputs("first", mask="action_mask", goal="info.task.goal"), 30)
        legal = runner.rollout("legal", 30)
    assert_same(batch.inputs["info.task.goal"][batch.valid], batch.obs[batch.valid][:, 1:3].astype(float))
    assert_same(batch.inputs["first"], batch.first)
    for one in (batch, legal):
        assert (one.action != one.obs[..., 2] % 3)[one.valid].all()


class Composite(gym.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, space, mask):
        self.action_space, self.mask = space, mask

    def reset(self, **_):
        return 0, {"action_mask": self.mask}

    def step(self, action):
        return 0, 0.0, False, False, {"action_mask": self.mask}


ONE, TWO = np.array([0, 1], np.int8), np.array([0, 0, 1], np.int8)
COMPOSITES = {
    "flat": (spaces.MultiDiscrete([2, 3]), np.concatenate([ONE, TWO]), [1, 2]),
    "parts": (spaces.MultiDiscrete([2, 3]), (ONE, TWO), [1, 2]),
    "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3, start=5)]), (ONE, TWO), [1, 7]),
    "dict": (spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(3)), {"a": ONE, "b": TWO}, [1, 2]),
    "bits": (spaces.MultiBinary(2), ONE, [0, 1]),
}


@pytest.mark.parametrize("case", COMPOSITES)
def test_masks_and_previous_actions_of_composite_spaces(case, tmp_path):
    space, mask, only = COMPOSITES[case]

    def repeat(obs, prev_action):
        return tree.apply(np.copy, prev_action)

    with MultiEpisodeRunner(lambda: Composite(space, mask), n_runners=1, max_steps=9) as runner:
        batch, policy = runner.rollout("legal", 5), Policy(repeat).with_inputs("prev_action")
        assert_same(runner.rollout(policy, 2).action, tree.apply(lambda column: column[:2], batch.action))
        if case != "tuple":  # whose zeros are no action
            (played,) = runner.episodes(policy, 1, seed=0)
            (stored,) = datasets.record(runner, policy, "test/inputs-v0", episodes=1, seed=0, root=tmp_path).episodes()
            assert_same(stored.inputs, played.inputs)
    assert np.column_stack([leaf[:, 0] for leaf in tree.leaves(batch.action)]).tolist() == [only] * 5


def test_a_dataset_keeps_them(tmp_path):
    with MultiEpisodeRunner(Informing) as runner:
        dataset = datasets.record(runner, ECHO, "test/inputs-v0", episodes=3, seed=0, root=tmp_path)
    for episode in dataset.episodes():
        check(episode, episode.obs[:-1])
        assert episode.info == {}
    step = dataset.transitions()[1]
    assert_same(step["inputs"]["action_mask"], mask_at(1).astype(bool))
    assert_same(dataset.arrays()["inputs/first"], dataset.arrays()["observations"][:, 2] == 0)


@pytest.mark.parametrize("options", [{}, {"inference": "central"}])
def test_each_agent_gets_its_own(options):
    from pettingzoo.classic import tictactoe_v3

    def lowest(obs, mask, prev_action, first):
        assert mask.any(1).all()
        return {"action": mask.argmax(1), "previous": prev_action}

    policy = Policy({"player_1": lowest, "player_2": "legal"}).with_inputs("prev_action", "first", mask="action_mask")
    with MultiEpisodeRunner(tictactoe_v3.env, envs_per_runner=2, **options) as runner:
        batch = runner.rollout(policy, 30)
    own, acts = batch.agent("player_1"), batch.alive["player_1"][:, 0]
    assert_same(own.inputs["action_mask"][acts, 0], own.obs["action_mask"][acts, 0].astype(bool))
    action, first = own.action[acts, 0], own.inputs["first"][acts, 0]
    assert 1 < first.sum() < len(first)
    assert_same(own.extras["previous"][acts, 0], np.where(first, 0, np.roll(action, 1)))
    assert batch.agent("player_2").inputs == {}


def test_mistakes_are_named():
    policy = Policy(lambda obs, goal=None, mask=None: np.zeros(len(obs), int))
    with pytest.raises(ValueError, match=r"expected one of first, prev_action.*'previous_action'"):
        policy.with_inputs("previous_action")
    with pytest.raises(TypeError, match=r"parameters \['obs', 'goal', 'mask'\], found 'action_mask'"):
        policy.with_inputs("action_mask")
    with pytest.raises(ValueError, match="the keyword 'goal' is taken"):
        Policy(policy, goal=1).with_inputs("info.goal")
    with MultiEpisodeRunner(Counting) as runner:
        with pytest.raises(SpaceMismatch, match=r"env \d: .* the info of the env's reset has no 't'"):
            runner.rollout(policy.with_inputs(goal="info.t"), 1)
        with pytest.raises(SpaceMismatch, match=r"env \d: expected an action mask in info"):
            runner.rollout("legal", 1)
        assert runner.rollout(policy, 1).inputs == {}
    none = lambda: Composite(spaces.Discrete(2), np.zeros(2, np.int8))  # noqa: E731
    with MultiEpisodeRunner(none) as runner, pytest.raises(SpaceMismatch, match="at least one legal action"):
        runner.rollout("legal", 1)


class TurnsIntoDict(gym.Wrapper):
    def __init__(self, turns=True):
        super().__init__(gym.make("CartPole-v1"))
        self.turns = turns

    def reset(self, **options):
        return self.env.reset(**options)[0], {"v": np.ones(2)}

    def step(self, action):
        return *self.env.step(action)[:4], {"v": {"a": 1} if self.turns else np.ones(2)}


@pytest.mark.parametrize("inference", ["local", "central"])
@pytest.mark.parametrize(("all_turn", "words"), [(True, "a dict on all steps or on none"), (False, "one form")])
def test_an_input_that_turns_into_a_dict_is_named(inference, all_turn, words):
    envs = [lambda: TurnsIntoDict(all_turn), TurnsIntoDict]
    policy = Policy(lambda obs, v: np.zeros(len(obs), int)).with_inputs(v="info.v")
    with (
        MultiEpisodeRunner(envs, n_runners=1, envs_per_runner=2, n_workers=0, inference=inference) as runner,
        pytest.raises(SpaceMismatch, match=rf"info\.v.*{words}"),
    ):
        runner.rollout(policy, 3)
