"""What users store, and what they expect of it later. `write` makes the files with these."""

import functools

import numpy as np
from gymnasium.vector import AutoresetMode

from mprunner import MultiEpisodeRunner, datasets
from mprunner.replay import ReplayBuffer
from mprunner.vector import ShmVectorEnv
from tests.released import zoo
from tests.released.seeded import CENTRAL, INFOS, UNBATCHED


def in_mid_episode(runner, policy):
    runner.set_attr("level", 2)
    runner.rollout(policy, 6)


def with_ended_episodes(runner, policy):
    runner.collect(policy, 4)


def after_evaluate(runner, policy):
    runner.evaluate(policy, 3)


NATIVE = functools.partial(zoo.native, mode=AutoresetMode.NEXT_STEP)
CHECKPOINTS = {
    "noisy": (zoo.monitored, zoo.Noisy, {}, in_mid_episode),
    "recurrent": (zoo.Dice, zoo.Recurrent, {}, in_mid_episode),
    "variable": (zoo.Mixed, lambda: "random", {}, in_mid_episode),
    "agents": (zoo.Pair, lambda: "random", {}, in_mid_episode),
    "central": (zoo.Dice, zoo.Recurrent, CENTRAL, in_mid_episode),
    "unbatched": (zoo.Dice, zoo.Recurrent, UNBATCHED, in_mid_episode),
    "native": (NATIVE, zoo.Noisy, {"native": True}, in_mid_episode),
    "old": (zoo.Old, lambda: "random", {}, in_mid_episode),
    "thread": (zoo.on_a_thread, lambda: "random", {}, with_ended_episodes),
    "ended": (zoo.Dice, zoo.Noisy, {}, with_ended_episodes),
    "evaluated": (zoo.Dice, zoo.Noisy, {}, after_evaluate),
    "unsaveable": (zoo.Unsaveable, zoo.Noisy, {}, lambda runner, policy: runner.rollout(policy, 6)),
}
"""An env, a function that makes the policy, the runner's options, and what happened before saving."""


def runner_for(case, **more):
    env, _, options, _ = CHECKPOINTS[case]
    return MultiEpisodeRunner(env, envs_per_runner=2, **options, **more)


def going_on(case, state, **more):
    """What a new runner collects after loading `state`."""
    with runner_for(case, base_seed=99, **more) as runner:
        runner.load_state_dict(state)
        return runner.rollout(CHECKPOINTS[case][1](), 12)


def pendulums():
    return MultiEpisodeRunner("InvertedPendulum-v5", n_runners=1)


def results():
    """One of every kind of result."""
    found = {}
    with MultiEpisodeRunner(zoo.Dice, info_keys=INFOS) as runner:
        found["rollout"] = runner.rollout(zoo.Recurrent(), 5)
        found["lean"] = runner.rollout(zoo.Noisy(), 9, next_obs=False)
        found["tensors"] = runner.rollout(zoo.Noisy(), 2).torch()
        buffer = ReplayBuffer(99, runner.observation_space, runner.action_space)
        found["stats"], found["sample"] = runner.fill(buffer, "random", 12), buffer.sample(4)
        found["histories"] = runner.collect(zoo.Noisy(), store=True)
        found["episodes"] = list(runner.episodes(zoo.Noisy(), 2))
        found["evaluation"] = runner.evaluate("random", 4)
        found["comparison"] = runner.evaluate({"noisy": zoo.Noisy(), "random": "random"}, 4)
    for name, env in (("variable", zoo.Mixed), ("agents", zoo.Pair)):
        with MultiEpisodeRunner(env) as runner:
            found[name] = [runner.rollout("random", 3), *runner.episodes("random", 1)]
    with ShmVectorEnv([zoo.Mixed] * 2) as envs:
        found["items"] = envs.reset(seed=0)[0]
    return found


def filling(state, buffer):
    """What a runner and its buffer hold once both have been loaded and have gone on."""
    with MultiEpisodeRunner(zoo.Dice) as runner:
        runner.load_state_dict(state)
        before = buffer.sample(50)
        runner.fill(buffer, zoo.Noisy(), 3)
    return [len(buffer), before, buffer.sample(200)]


def recording(root, episodes):
    with MultiEpisodeRunner(zoo.Dice, envs_per_runner=2, info_keys=["t"]) as runner:
        return datasets.record(runner, zoo.Recurrent(), "dice-v0", episodes=episodes, root=root, resume=True)


def send_steps(collect):
    """Give `collect` the steps of a short episode and a half."""
    for t in range(7):
        collect(np.arange(t, t + 6, dtype=np.float32), t % 3, t / 2, t == 3)
