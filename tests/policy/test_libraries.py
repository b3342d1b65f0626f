"""Models of Stable-Baselines3, sb3-contrib and TorchRL act as their own libraries' loops make them act."""

import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch

from mprunner import MultiEpisodeRunner, Policy, accelerate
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
    with MultiEpisodeRunner("CartPole-v1", **options) as runner:
        with pytest.raises(ValueError, match=r"expected an action mask.*action_masks=None"):
            runner.rollout(model, 1)
        assert 0 < runner.rollout(Policy(model, action_masks=None), 50).action.mean() < 1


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


def normalised_model(name="PPO", frames=1, env="Pendulum-v1", **options):
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

    envs = VecNormalize(make_vec_env(env, seed=0), **options)
    small = {"n_steps": 64, "n_epochs": 1} if name == "PPO" else {"learning_starts": 62, "batch_size": 4}
    stacked = VecFrameStack(envs, frames) if frames > 1 else envs
    return getattr(stable_baselines3, name)("MlpPolicy", stacked, seed=0, **small).learn(64), envs


def reloaded(model):
    model.save(file := io.BytesIO())
    file.seek(0)
    return type(model).load(file)


@pytest.mark.parametrize("options", [{}, {"inference": "central"}])
@pytest.mark.parametrize("wrap", [Policy, accelerate])
def test_a_model_acts_with_the_vecnormalize_that_it_holds_or_is_given(options, wrap):
    model, envs = normalised_model()
    held = wrap(Policy(model, deterministic=True))
    with MultiEpisodeRunner("Pendulum-v1", **options) as runner:
        for _ in range(2):
            given = wrap(Policy(reloaded(model), deterministic=True, vec_normalize=pickle.loads(pickle.dumps(envs))))
            for policy, normalize in [(held, True), (given, True), (Policy(held, vec_normalize=False), False)]:
                batch = runner.rollout(policy, 5).flat()
                expected = model.predict(envs.normalize_obs(batch.obs) if normalize else batch.obs, deterministic=True)
                np.testing.assert_allclose(batch.action, expected[0], atol=1e-6)
            model.learn(64)


def test_a_loaded_model_is_refused_only_if_it_provably_lacks_its_statistics():
    from stable_baselines3 import SAC

    outside, _ = normalised_model("SAC")
    outside._last_obs[0, 0] = 1.5  # a cosine, as normalising often leaves it
    plain = SAC("MlpPolicy", "Pendulum-v1", learning_starts=62).learn(64)
    with MultiEpisodeRunner("Pendulum-v1", 5) as runner:
        for model in (normalised_model()[0], outside):
            with pytest.raises(ValueError, match="trained under VecNormalize"):
                runner.evaluate(reloaded(model), 1)
        assert runner.evaluate(reloaded(plain), 1).mean < 0


@pytest.mark.parametrize("padding", ["zero", "reset"])
@pytest.mark.parametrize("wrap", [Policy, accelerate])
def test_under_a_frame_stack_it_acts_as_in_its_own_envs(padding, wrap):
    model, envs = normalised_model(frames=3, env=short_pendulum)
    envs.training, stacked, expected = False, model.get_env(), []
    stacked.seed(1)
    obs = stacked.reset()
    for _ in range(16):
        expected.append(model.predict(obs, deterministic=True)[0])
        obs = stacked.step(expected[-1])[0]

    def make():
        return gym.wrappers.FlattenObservation(
            gym.wrappers.FrameStackObservation(short_pendulum(), 3, padding_type=padding)
        )

    policy = wrap(Policy(model, deterministic=True))
    with MultiEpisodeRunner(make, n_runners=1) as runner:
        np.testing.assert_allclose(runner.rollout(policy, 16).action, expected, atol=1e-6)
    with MultiEpisodeRunner(short_pendulum) as runner, pytest.raises(ValueError, match="a stack of 3 frames"):
        runner.rollout(policy, 1)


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

    module = TensorDictModule(lambda obs, first: first.long(), in_keys=["observation", "fresh"], out_keys=["action"])
    with MultiEpisodeRunner("CartPole-v1") as runner:
        with pytest.raises(TypeError, match=r"in_keys have \[.*'fresh'\]"):
            runner.rollout(module, 1)
        batch = runner.rollout(Policy(module).with_inputs(fresh="first"), 30)
    assert_same(batch.action, batch.first.astype(np.int64))


class AlwaysAlike(gym.Wrapper):
    def __init__(self):
        super().__init__(short_pendulum())

    def reset(self, **_):
        return super().reset(seed=1)


def carrying_actor(name):
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl import modules
    from torchrl.data import Bounded

    if name == "noise":  # which drifts by itself, so that no random stream matters
        noise = modules.OrnsteinUhlenbeckProcessModule(Bounded(-2, 2, (1,)), mu=5.0, sigma=0.0, safe=False)
        return TensorDictSequential(TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"]), noise)
    recurrent = getattr(modules, name)(3, 4, num_layers=2, in_key="observation", out_key="hidden")
    return TensorDictSequential(recurrent, TensorDictModule(torch.nn.Linear(4, 1), ["hidden"], ["action"]))


@pytest.mark.parametrize("options", [{}, {"inference": "central"}])
@pytest.mark.parametrize("name", ["noise", "LSTMModule", "GRUModule"])
@pytest.mark.parametrize("wrap", [Policy, accelerate])
def test_torchrls_modules_carry_what_they_carry_in_torchrl(name, options, wrap):
    from torchrl.envs import GymWrapper, InitTracker, TransformedEnv
    from torchrl.envs.utils import ExplorationType, set_exploration_type

    actor, env = carrying_actor(name), TransformedEnv(GymWrapper(AlwaysAlike()), InitTracker())
    if name != "noise":
        env.append_transform(actor[0].make_tensordict_primer())
    with set_exploration_type(ExplorationType.RANDOM), torch.no_grad():
        expected = env.rollout(7, actor)["action"]
    policy = wrap(actor)
    with MultiEpisodeRunner(AlwaysAlike, n_runners=1, **options) as runner:
        for _ in range(2):
            found = np.concatenate([runner.rollout(policy, steps).action[:, 0] for steps in (1, 2, 4)])
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_dropouts_mask_resumes_in_an_actor_that_is_built_anew():
    from tensordict.nn import TensorDictModule, TensorDictSequential
    from torchrl.modules import ConsistentDropoutModule

    network = TensorDictModule(torch.nn.Linear(3, 1), ["observation"], ["action"])
    actors = [
        TensorDictSequential(ConsistentDropoutModule(0.5, "observation", input_shape=(3,)), network) for _ in "ab"
    ]
    with MultiEpisodeRunner("Pendulum-v1", envs_per_runner=4) as runner:
        runner.rollout(actors[0], 2)
        state, expected = runner.state_dict(), runner.rollout(actors[0], 3).action
        runner.load_state_dict(state)
        assert_same(runner.rollout(actors[1], 3).action, expected)
