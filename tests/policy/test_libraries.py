"""Models of Stable-Baselines3, sb3-contrib and TorchRL act as their own libraries' loops make them act."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, Policy
from tests.reference import assert_same

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LAYOUTS = [{}, {"n_workers": 1}, {"inference": "central"}, {"inference": "central", "batch": False}]


def short_pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=7)


@pytest.mark.parametrize("options", LAYOUTS)
@pytest.mark.parametrize("form", ["model", "predict", "compiled"])
def test_an_lstms_state_is_carried(options, form):
    from sb3_contrib import RecurrentPPO

    model = RecurrentPPO("MlpLstmPolicy", "Pendulum-v1", policy_kwargs={"lstm_hidden_size": 8, "n_lstm_layers": 2})
    model.policy.action_net.weight.data.mul_(100)
    if form == "compiled":
        model.policy = torch.compile(model.policy, backend="eager")
    policy, state = Policy(model.predict if form == "predict" else model, deterministic=True), None
    with MultiEpisodeRunner(short_pendulum, envs_per_runner=2, **options) as runner:
        for batch in [runner.rollout(policy, 5) for _ in range(3)]:
            for t in range(5):
                action, state = model.predict(batch.obs[t], state, batch.first[t], deterministic=True)
                np.testing.assert_allclose(batch.action[t], action, atol=1e-5)
            np.testing.assert_allclose(batch.final_state, state, atol=1e-5)


class Alternating(gym.Wrapper):
    """Allows only the push against the pole's lean."""

    def action_masks(self):
        return np.arange(2) == (self.unwrapped.state[2] > 0)


@pytest.mark.parametrize("options", LAYOUTS)
def test_a_maskable_model_gets_masks(options):
    from sb3_contrib import MaskablePPO

    model = MaskablePPO("MlpPolicy", Alternating(gym.make("CartPole-v1")))
    with MultiEpisodeRunner(lambda: Alternating(gym.make("CartPole-v1")), envs_per_runner=2, **options) as runner:
        for policy in (model, model.policy, Policy(model, "forward", outputs=("action", "value", "logprob"))):
            batch = runner.rollout(policy, 50)
            assert_same(batch.action, (batch.obs[..., 2] > 0).astype(np.int64))
        assert not runner.rollout(
            Policy(model, action_masks=np.array([[1, 0]] * (4 if options == LAYOUTS[2] else 2))), 9
        ).action.any()
    with MultiEpisodeRunner("CartPole-v1", **options) as runner, pytest.warns(RuntimeWarning, match="no action mask"):
        assert 0 < runner.rollout(model, 50).action.mean() < 1


class Still(gym.Env):
    """With one observation for ever, a gSDE policy's action changes only with its noise."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (3,)), gym.spaces.Box(-100, 100, (1,))

    def reset(self, **_):
        return np.full(3, 0.1, np.float32), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


@pytest.mark.parametrize("options", LAYOUTS)
@pytest.mark.parametrize(("name", "period"), [("PPO", 4), ("SAC", 3), ("PPO", -1)])
def test_gsde_draws_noise_for_each_env_on_its_schedule(options, name, period):
    import stable_baselines3

    model = getattr(stable_baselines3, name)("MlpPolicy", Still(), use_sde=True, sde_sample_freq=period)
    before = model.predict(Still().reset()[0])[0]
    with MultiEpisodeRunner(Still, envs_per_runner=2, **options) as runner:
        action = np.concatenate([runner.rollout(model, 12).action for _ in range(2)])
        greedy = runner.rollout(Policy(model, deterministic=True), 12).action
    assert (greedy == greedy[0]).all()
    stretches = action.reshape(-1, period if period > 0 else 12, 4)
    assert (stretches == stretches[:, :1]).all() and len(np.unique(action)) == stretches[:, 0].size
    assert_same(model.predict(Still().reset()[0])[0], before)


@pytest.mark.parametrize("options", [{}, {"inference": "central"}])
def test_vecnormalize_gets_one_warning_whose_line_applies_it(options):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    envs = VecNormalize(make_vec_env("Pendulum-v1"))
    model = PPO("MlpPolicy", envs, n_steps=64, n_epochs=1).learn(64)
    with MultiEpisodeRunner("Pendulum-v1", **options) as runner:
        runner.rollout(Policy(model, vec_normalize=False), 1)
        with pytest.warns(RuntimeWarning, match="VecNormalize") as warned:
            for _ in range(3):
                runner.rollout(model, 1)
        assert (len(warned), warned[0].filename) == (1, __file__)
        names = {"Policy": Policy, "model": model}
        exec(str(warned[0].message).splitlines()[1].strip(), names)
        for _ in range(2):
            batch = runner.rollout(Policy(names["policy"], deterministic=True), 5).flat()
            expected = model.predict(envs.normalize_obs(batch.obs), deterministic=True)[0]
            np.testing.assert_allclose(batch.action, expected, atol=1e-6)
            model.learn(64)


def test_dqn_stays_greedy():
    from stable_baselines3 import DQN

    model = DQN("MlpPolicy", "CartPole-v1")
    model.exploration_rate = 1.0
    with MultiEpisodeRunner("CartPole-v1") as runner:
        batch = runner.rollout(model, 30).flat()
    assert_same(batch.action, model.predict(batch.obs, deterministic=True)[0])


def probabilistic_actor():
    from tensordict.nn import NormalParamExtractor, TensorDictModule
    from torchrl.modules import ProbabilisticActor, TanhNormal

    net = torch.nn.Sequential(torch.nn.Linear(3, 2), NormalParamExtractor())
    module = TensorDictModule(net, in_keys=["observation"], out_keys=["loc", "scale"])
    return ProbabilisticActor(module, in_keys=["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True)


@pytest.mark.parametrize("options", [{}, {"n_workers": 0}, {"inference": "central"}])
def test_a_probabilistic_actor_explores_unless_told_otherwise(options):
    from tensordict import TensorDict
    from torchrl.envs.utils import ExplorationType, set_exploration_type

    actor = probabilistic_actor()

    def wrapped(obs):
        return actor(TensorDict(observation=torch.from_numpy(obs), batch_size=[len(obs)]))

    def explores(policy):
        batch = runner.rollout(policy, 5)
        return not np.allclose(batch.action, np.tanh(batch.extras["loc"]), atol=1e-4)

    with MultiEpisodeRunner("Pendulum-v1", envs_per_runner=2, **options) as runner:
        named = Policy(actor, outputs=("loc", None, "action", None))
        for policy in (actor, wrapped, named):
            assert all(explores(policy) for _ in range(4))
            with set_exploration_type(ExplorationType.DETERMINISTIC):
                assert not explores(policy)
        assert not explores(Policy(actor, deterministic=True))
        assert runner.rollout(actor, 2).extras["action_log_prob"].shape == (2, 4)
        assert runner.evaluate(actor, 1, deterministic=True).mean < 0


def test_a_torchrl_module_gets_its_other_keys_from_inputs_or_says_which_it_lacks():
    from tensordict.nn import TensorDictModule

    module = TensorDictModule(lambda obs, first: first.long(), in_keys=["observation", "is_init"], out_keys=["action"])
    with MultiEpisodeRunner("CartPole-v1") as runner:
        with pytest.raises(TypeError, match=r"in_keys have \['is_init'\]"):
            runner.rollout(module, 1)
        batch = runner.rollout(Policy(module).with_inputs(is_init="first"), 30)
    assert_same(batch.action, batch.first.astype(np.int64))


def test_noise_that_torchrl_carries_between_steps_gets_a_warning():
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl.data import Bounded
    from torchrl.modules import OrnsteinUhlenbeckProcessModule

    network = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    actor = TensorDictSequential(network, OrnsteinUhlenbeckProcessModule(spec=Bounded(-2, 2, (1,))))
    with MultiEpisodeRunner("Pendulum-v1") as runner, pytest.warns(RuntimeWarning, match="explores far less"):
        runner.rollout(Policy(actor).with_inputs(is_init="first"), 2)
