"""The floor for `accelerate` with a CNN, on ordinary and on native envs.

The network is written for export, with its noise as an input, and nothing compares it with torch. For each batch a
process makes a session with the new weights as constants. Then it steps, and stores what a `Rollout` holds.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from benchmarks.bare import Work
from benchmarks.contenders import Task
from benchmarks.floors import Crew, shared
from benchmarks.workloads import nudge
from mprunner.policy.graphs import sessions

Step = Callable[[np.ndarray], tuple[Any, ...]]
"""Steps a process's envs. Gives the observations, rewards and both flags."""


class _Sampling(nn.Module):
    """An `Agent` with discrete actions, which samples by Gumbel's trick."""

    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, obs: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, ...]:
        hidden = self.agent.torso(obs)
        logits = self.agent.actor(hidden).log_softmax(1)
        action = (logits + noise).argmax(1, keepdim=True)
        return action[:, 0], logits.gather(1, action)[:, 0], self.agent.critic(hidden)[:, 0]


def _exported(network: nn.Module, example: tuple[torch.Tensor, ...]) -> bytes:
    """A model whose parameters are external initialisers, under their names."""
    program = torch.onnx.export(network, example, input_names=["obs", "noise"], dynamo=True, verbose=False)
    assert program is not None
    model, names = program.model_proto, dict(network.named_parameters())
    for tensor in (one for one in model.graph.initializer if one.name in names):
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=tensor.name)
    return bytes(model.SerializeToString())


def _envs(task: Task, native: bool, core: int) -> tuple[np.ndarray, Step]:
    if native:
        assert task.workload.make_native is not None
        vector = task.workload.make_native(task.width)
        return vector.reset(seed=core)[0], lambda actions: vector.step(actions)[:4]
    envs = [task.workload.make_env() for _ in range(task.width)]
    obs = np.stack([env.reset(seed=core * task.width + at)[0] for at, env in enumerate(envs)])
    reward, terminated, truncated = np.zeros(task.width), np.zeros(task.width, bool), np.zeros(task.width, bool)

    def step(actions: np.ndarray) -> tuple[Any, ...]:
        for at, env in enumerate(envs):
            obs[at], reward[at], terminated[at], truncated[at], _ = env.step(actions[at])
            if terminated[at] or truncated[at]:
                obs[at] = env.reset()[0]
        return obs, reward, terminated, truncated

    return obs, step


@contextlib.contextmanager
def rollout(task: Task, native: bool = False) -> Iterator[Work]:
    network, env = _Sampling(task.policy).eval(), task.workload.make_env()
    space, choices, rows = env.observation_space, (task.width, int(env.action_space.n)), (task.steps, task.n_envs)
    model = _exported(network, (torch.zeros(task.width, *space.shape, dtype=torch.uint8), torch.zeros(choices)))
    parameters = {name: tensor.detach().numpy() for name, tensor in network.named_parameters()}
    weights = {name: shared(array.shape, array.dtype) for name, array in parameters.items()}
    columns = [shared(rows + space.shape, space.dtype) for _ in ("obs", "next_obs")]
    columns += [shared(rows, dtype) for dtype in (np.int64, np.float32, np.float32, np.float32, bool, bool)]

    def prepare(core: int) -> Callable[[], None]:
        obs, next_obs, action, logprob, value, reward, terminated, truncated = (
            column[:, core * task.width : (core + 1) * task.width] for column in columns
        )
        (latest, step), rng = _envs(task, native, core), np.random.default_rng(core)

        def play() -> None:
            nonlocal latest
            session = sessions.session_of(model, weights)
            for t in range(task.steps):
                obs[t], noise = latest, rng.gumbel(size=choices).astype(np.float32)
                action[t], logprob[t], value[t] = session.run(None, {"obs": latest, "noise": noise})
                latest, reward[t], terminated[t], truncated[t] = step(action[t])
                next_obs[t] = latest

        return play

    def work() -> float:
        nudge(task.policy)
        for name, array in parameters.items():
            weights[name][...] = array
        crew.run()
        return task.steps * task.n_envs

    with contextlib.closing(Crew(prepare)) as crew:
        yield work
