"""What users store, and what they expect of it later. `write` makes the files with these."""

import functools
import inspect

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import RecordEpisodeStatistics

import mprunner.remote
from mprunner import MultiEpisodeRunner, SpaceMismatch, TimeStep, WorkerDied, accelerate
from mprunner.replay import ReplayBuffer
from mprunner.vector import ShmVectorEnv
from tests.released import zoo
from tests.released.seeded import CENTRAL, COHORTS, INFOS, MAZE_INFOS, UNBATCHED


def in_mid_episode(runner, policy):
    runner.set_attr("level", 2)
    runner.rollout(policy, 6)


def with_ended_episodes(runner, policy):
    runner.collect(policy, 4)


def after_evaluate(runner, policy):
    runner.evaluate(policy, 3)


def after_rollout(runner, policy):
    runner.rollout(policy, 6)


def with_a_wrappers_attribute(runner, policy):
    runner.set_attr("level", 3, wrapper=zoo.Unsaveable)
    runner.set_attr("level", [5], envs=[1])
    runner.rollout(policy, 6)


def unsaveable_inside():
    return RecordEpisodeStatistics(zoo.Unsaveable())


NATIVE_MAZES = functools.partial(zoo.native_mazes, mode=AutoresetMode.SAME_STEP)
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
    "unsaveable": (zoo.Unsaveable, zoo.Noisy, {}, after_rollout),
    "inputs": (zoo.Maze, zoo.informed, {"info_keys": MAZE_INFOS}, in_mid_episode),
    "lists": (zoo.Maze, zoo.remembering, {}, in_mid_episode),
    "legal": (zoo.Masked, lambda: "legal", {}, in_mid_episode),
    "turns": (zoo.in_turns, zoo.counting, {}, after_rollout),
    "cohorts": (zoo.Maze, zoo.remembering, COHORTS, in_mid_episode),
    "native-inputs": (NATIVE_MAZES, zoo.informed, {"native": True, "info_keys": MAZE_INFOS}, in_mid_episode),
    "scaled": (zoo.scaled, zoo.Noisy, {}, after_rollout),
    "sb3-monitor": (zoo.sb3_monitored, zoo.Noisy, {}, after_rollout),
    "attributes": (unsaveable_inside, zoo.Noisy, {}, with_a_wrappers_attribute),
    "atari": (zoo.breakout, lambda: "random", {"n_runners": 1}, after_rollout),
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
    with MultiEpisodeRunner(zoo.Maze, info_keys=MAZE_INFOS) as runner:
        found["inputs"] = [runner.rollout(zoo.remembering(), 5), *runner.episodes(zoo.informed(), 1)]
        runner.reset()
        found["informed histories"] = runner.collect(zoo.informed(), store=True)
        found["infos evaluated"] = runner.evaluate({"one": zoo.informed(), "two": "legal"}, 4, info=["t"])
        buffer = prioritised(runner)
        found["weighted"], found["sequences"] = buffer.sample(4, beta=1), buffer.sample_sequences(2, 3)
    kinds = (TimeStep, mprunner.remote.StepData, mprunner.remote.RemoteStep)
    found["steps"] = [kind(*range(len(inspect.signature(kind).parameters))) for kind in kinds]
    found["errors"] = [SpaceMismatch("a text"), WorkerDied("another")]
    return found


def filling(state, buffer):
    """What a runner and its buffer hold once both have been loaded and have gone on."""
    with MultiEpisodeRunner(zoo.Dice) as runner:
        runner.load_state_dict(state)
        before = buffer.sample(50)
        runner.fill(buffer, zoo.Noisy(), 3)
    return [len(buffer), before, buffer.sample(200)]


def prioritised(runner):
    """A buffer of mazes that has wrapped around, with extras, a stream, and priorities whose sums are exact."""
    extras = ("key", "inputs.action_mask")
    buffer = ReplayBuffer(
        30, runner.observation_space, runner.action_space, n_step=2, gamma=0.5, extras=extras, alpha=1
    )
    runner.reset()
    buffer.add(runner.rollout(zoo.informed(), 7), stream="named")
    runner.fill(buffer, zoo.informed(), 11)
    buffer.update_priorities(buffer.gather(np.arange(12)), 2.0 ** (np.arange(12) % 4))
    return buffer


def filling_by_priority(state, buffer):
    """As `filling`, for the buffer of `prioritised`."""
    with MultiEpisodeRunner(zoo.Maze) as runner:
        runner.load_state_dict(state)
        before = [buffer.sample(50, beta=1), buffer.sample_sequences(9, 4)]
        runner.fill(buffer, zoo.informed(), 3)
    return [len(buffer), before, buffer.sample(99, beta=1), buffer.sample_sequences(9, 4), buffer.future(np.arange(9))]


RECORDINGS = {
    "torch-v0": (zoo.Dice, lambda runner: zoo.Layers()),
    "numpy-v0": (zoo.Dice, lambda runner: zoo.Table()),
    "published-v0": (zoo.Dice, lambda runner: runner.publish(zoo.Layers())),
    "accelerated-v0": (zoo.Dice, lambda runner: accelerate(zoo.Coin())),
    "listed-v0": (zoo.Dice, lambda runner: [zoo.Table(), "random"]),
    "inputs-v0": (zoo.Maze, lambda runner: zoo.informed()),
}
"""For each dataset its env, and a function that makes its policy. Resuming compares a digest of the weights."""


def recording_of(dataset_id, root, episodes):
    env, make_policy = RECORDINGS[dataset_id]
    with MultiEpisodeRunner(env, envs_per_runner=2, n_workers=1, info_keys=MAZE_INFOS[:2] + MAZE_INFOS[3:4]) as runner:
        policy = make_policy(runner)
        return mprunner.datasets.record(
            runner, policy, dataset_id, episodes=episodes, options={"start": 1}, root=root, resume=True
        )


def readings(dataset, transitions, windows):
    """What a dataset and two map-style datasets give."""
    return [list(dataset), dataset.origins, transitions[np.arange(3)], windows[np.arange(3)]]


def recording(root, episodes):
    with MultiEpisodeRunner(zoo.Dice, envs_per_runner=2, info_keys=["t"]) as runner:
        return mprunner.datasets.record(runner, zoo.Recurrent(), "dice-v0", episodes=episodes, root=root, resume=True)


def send_steps(collect):
    """Give `collect` the steps of a short episode and a half."""
    for t in range(7):
        collect(np.arange(t, t + 6, dtype=np.float32), t % 3, t / 2, t == 3)


def acting(saved):
    """A rollout of each of the saved policies whose bits do not depend on the CPU type."""
    found = {}
    for name, env in (("inputs", zoo.Maze), ("fast inputs", zoo.Maze), ("by agent", zoo.Pair)):
        with MultiEpisodeRunner(env, n_runners=1) as runner:
            found[name] = runner.rollout(saved[name], 12)
    return found
