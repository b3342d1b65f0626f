"""Pins a release: `python -m tests.released.write FOLDER`, with that release of mprunner installed.

The folder is named after the release, which needs an entry in `digests.FIELDS`.

The folder of a release is never written again. A test that disagrees with it has found a break.
"""

import contextlib
import json
import pickle
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from mprunner import MultiEpisodeRunner, Policy, RewardNorm, accelerate, datasets
from mprunner.replay import ReplayBuffer
from tests.released import conversations, seeded, stored, zoo
from tests.released.digests import digest
from tests.released.surface import surface


def write_checkpoints(folder):
    expected = {}
    for case, (_, make_policy, _, before) in stored.CHECKPOINTS.items():
        with stored.runner_for(case) as runner, warnings.catch_warnings(action="ignore"):
            before(runner, make_policy())
            state = runner.state_dict()
        torch.save(state, folder / f"checkpoint-{case}.pt")
        expected[case] = digest(stored.going_on(case, state))
    with stored.pendulums() as runner:
        runner.set_attr("fullpath", "inverted_pendulum.xml")  # or the file would name a folder of this machine
        runner.rollout("random", 4)
        torch.save(runner.state_dict(), folder / "checkpoint-mujoco.pt")
        expected["mujoco"] = runner.rollout("random", 12).next_obs.tolist()
    return expected


def write_results(folder):
    results = stored.results()
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
    return {name: digest(result) for name, result in results.items()}


def write_replay(folder):
    with MultiEpisodeRunner(zoo.Dice) as runner:
        buffer = ReplayBuffer(40, runner.observation_space, runner.action_space, n_step=3, gamma=0.5)
        buffer.add(runner.rollout(zoo.Noisy(), 9))
        runner.fill(buffer, zoo.Noisy(), 14)
        buffer.save(folder / "replay.npz")
        torch.save(runner.state_dict(), folder / "checkpoint-replay.pt")
        return digest(stored.filling(runner.state_dict(), ReplayBuffer.load(folder / "replay.npz")))


def write_prioritised_replay(folder):
    with MultiEpisodeRunner(zoo.Maze) as runner:
        stored.prioritised(runner).save(folder / "prioritised.npz")
        state = runner.state_dict()
    torch.save(state, folder / "checkpoint-prioritised.pt")
    return digest(stored.filling_by_priority(state, ReplayBuffer.load(folder / "prioritised.npz")))


def write_recordings(folder):
    expected = {}
    for dataset_id in stored.RECORDINGS:
        stored.recording_of(dataset_id, folder, 2)
        with tempfile.TemporaryDirectory() as unbroken:
            expected[dataset_id] = [digest(episode) for episode in stored.recording_of(dataset_id, unbroken, 5)]
    return expected


def write_readers(folder):
    """Pickle a view of a combined dataset, and what it gives for a `DataLoader`."""
    datasets.combine(["torch-v0", "numpy-v0"], "combined-v0", root=folder)
    with contextlib.chdir(folder):
        view = datasets.Dataset(Path("combined-v0"))[1:]  # with a relative path, which holds on any machine
        readers = (view, view.transitions(), view.windows(3, lazy=True))
        Path("readers.pickle").write_bytes(pickle.dumps(readers))
        return digest(stored.readings(*readers))


def write_policies(folder):
    envs = VecNormalize(DummyVecEnv([zoo.Still]))
    model = PPO(
        "MlpPolicy", envs, use_sde=True, sde_sample_freq=4, policy_kwargs={"net_arch": [2]}, device="cpu", seed=0
    )
    norm = RewardNorm(0.5)
    with MultiEpisodeRunner(zoo.Dice) as runner:
        norm.update(runner.rollout("random", 9))
    saved = {
        "inputs": zoo.remembering(),
        "fast inputs": accelerate(zoo.remembering()),
        "by agent": Policy({"short": zoo.counting(), "long": "random"}),
        "sb3": Policy(model),
        "reward norm": norm,
        "reward norm state": norm.state_dict(),
        "running norm state": zoo.Normed().state_dict(),
    }
    torch.save(saved, folder / "policies.pt")
    return {name: digest(result) for name, result in stored.acting(saved).items()}


def write_dataset(folder):
    stored.recording(folder, 3)
    with tempfile.TemporaryDirectory() as unbroken:
        return [digest(episode) for episode in stored.recording(unbroken, 8)]


def write_modules(folder):
    normed, learner = zoo.Normed(), zoo.Learner()
    normed.norm.update(torch.arange(12.0).reshape(2, 6) * 50)
    learner.net.bias.backward()
    learner.optimizer.step()
    modules = {"normed": normed, "policy": Policy(normed, "forward"), "fast": accelerate(normed), "learner": learner}
    torch.save(modules, folder / "modules.pt")
    learner.save(folder / "learner.pt")


def write_messages(folder):
    messages, episodes = conversations.tap_envs()
    requests, replies, buffer = conversations.tap_steps()
    in_hex = {
        "envs": [(who, [frame.hex() for frame in frames]) for who, frames in messages],
        "requests": [request.hex() for request in requests],
        "replies": [reply.hex() for reply in replies],
    }
    (folder / "messages.json").write_text(json.dumps(in_hex) + "\n")
    return {"episodes": digest(episodes), "buffer": digest(buffer.sample(40))}


def main(folder):
    folder.mkdir(parents=True)
    write_modules(folder)
    expected = {
        "checkpoints": write_checkpoints(folder),
        "results": write_results(folder),
        "replay": write_replay(folder),
        "prioritised": write_prioritised_replay(folder),
        "recordings": write_recordings(folder),
        "readers": write_readers(folder),
        "policies": write_policies(folder),
        "messages": write_messages(folder),
        "dataset": write_dataset(folder),
        "seeded": {
            name: {label: digest(result) for label, result in program(2)} for name, program in seeded.PROGRAMS.items()
        },
    }
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items())
    (folder / "surface.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
