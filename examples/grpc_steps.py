"""Two robots that own their loops send steps over gRPC, while the learner samples its replay buffer.

    python examples/grpc_steps.py

The robots are processes here. On other machines they would differ only in `host` and `credentials`.
"""

import argparse
import multiprocessing

import gymnasium

from mprunner.remote import StepSender, StepServer
from mprunner.replay import ReplayBuffer


def robot(port: int, rollout_id: int, episodes: int) -> None:
    with gymnasium.make("CartPole-v1") as env, StepSender("127.0.0.1", port, rollout_id) as sender:
        env.action_space.seed(rollout_id)
        for episode in range(episodes):
            obs, _ = env.reset(seed=1000 * rollout_id + episode)
            terminated = truncated = False
            while not (terminated or truncated):
                action = env.action_space.sample()
                next_obs, reward, terminated, truncated, _ = env.step(action)
                sender.collect(obs, action, reward, terminated, timeout=terminated or truncated)
                obs = next_obs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=500, help="for each robot")
    episodes = parser.parse_args().episodes

    with gymnasium.make("CartPole-v1") as env:
        buffer = ReplayBuffer(100_000, env.observation_space, env.action_space)
    with StepServer(buffer) as server:
        start = multiprocessing.get_context("spawn")  # gRPC does not work in a fork of a process that uses it
        robots = [start.Process(target=robot, args=(server.port, number, episodes)) for number in range(2)]
        for process in robots:
            process.start()
        for process in robots:
            while process.is_alive():
                process.join(0.2)
                if len(buffer):  # a learner would update here
                    batch = buffer.sample(256)
                    print(f"{len(buffer)} transitions so far; {batch.terminated.mean():.0%} of a sample are terminal")
            if process.exitcode:
                raise SystemExit("a robot failed")
    print(f"stored {len(buffer)} transitions")


if __name__ == "__main__":
    main()
