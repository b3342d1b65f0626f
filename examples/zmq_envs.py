"""Simulators dial in over ZeroMQ, and one policy on the server plays them all.

    python examples/zmq_envs.py

Each simulator is `mprunner connect CartPole-v1 HOST:PORT`, which could as well run on another machine.
"""

import argparse
import subprocess
import sys

import numpy as np

from mprunner.remote import RemoteEnvServer


def balance(obs: np.ndarray) -> np.ndarray:
    """Pushes each cart towards where its pole is falling. `obs` is `[ready simulators, 4]`."""
    return (obs @ np.array([0.1, 0.5, 10.0, 2.0]) > 0).astype(np.int64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulators", type=int, default=2)
    parser.add_argument("--episodes", type=int, default=10)
    args = parser.parse_args()

    with RemoteEnvServer() as server:
        host, port = server.get_address_port()
        command = [sys.executable, "-m", "mprunner", "connect", "CartPole-v1", f"{host}:{port}"]
        simulators = [subprocess.Popen(command) for _ in range(args.simulators)]
        while len(server.idle_clients) < args.simulators:  # optional, since they may join at any time
            if not server.collect_async(timeout=60):
                raise SystemExit("a simulator did not connect")
        for episode in server.episodes(balance, args.episodes, seed=0, timeout=60):
            print(f"seed {episode.seed}: return {episode.total_reward:g}")
    print("the simulators ended with", [simulator.wait() for simulator in simulators])


if __name__ == "__main__":
    main()
