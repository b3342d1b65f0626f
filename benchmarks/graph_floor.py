"""The floor for `accelerate`, on ordinary and on native envs.

The network is written for export, with its noise as an input. The parent looks whether more than its weights has
changed, with mprunner's own watch. A process compares a batch's first answer with torch's, steps, makes the checks of
`floors.py`, and stores what a `Rollout` holds. For a CNN it makes a session for each batch, with the new weights as
constants. A small network reads its weights from shared memory, since a session would cost it more than constants gain.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from benchmarks.bare import Work
from benchmarks.contenders import Task
from benchmarks.floors import Crew, shared
from benchmarks.workloads import Greedy, nudge
from mprunner.acceleration import sessions
from mprunner.policy.structure import SerializedPolicy
from mprunner.serialize.detector import ChangeDetector

Step = Callable[[int], None]
"""Steps a process's envs with the actions of a row, and stores the rest of that row."""


class _Acting(nn.Module):
    """A `Greedy` or an `Agent`."""

    def __init__(self, agent: Any) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, obs: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, ...]:
        agent = self.agent
        if isinstance(agent, Greedy):
            return (agent(obs),)
        hidden = obs.float() if agent.torso is None else agent.torso(obs)
        out, value = agent.actor(hidden), agent.critic(hidden)[:, 0]
        if agent.log_std is not None:
            logprob = (-0.5 * noise * noise - agent.log_std - 0.5 * math.log(2 * math.pi)).sum(1)
            return (out + noise * agent.log_std.exp()).clamp(-1, 1), logprob, value
        return *sampled(out, noise), value


def sampled(logits: torch.Tensor, noise: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return actions, drawn by Gumbel's trick, and their log-probabilities."""
    logits = logits.log_softmax(1)
    action = (logits + noise).argmax(1, keepdim=True)
    return action[:, 0], logits.gather(1, action)[:, 0]


def exported(network: nn.Module, example: dict[str, torch.Tensor], bakes: bool) -> bytes:
    """A model whose parameters keep their names. They are external initialisers if it `bakes`, and else inputs."""
    program = torch.onnx.export(
        network, tuple(example.values()), input_names=list(example), dynamo=True, optimize=bakes, verbose=False
    )
    assert program is not None
    model, names = program.model_proto, dict(network.named_parameters())
    for tensor in [one for one in model.graph.initializer if one.name in names]:
        if bakes:
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=tensor.name)
        else:
            model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            model.graph.initializer.remove(tensor)
    return bytes(model.SerializeToString())


def bound(session: Any, inputs: dict[str, np.ndarray], outputs: list[np.ndarray]) -> Callable[[], None]:
    binding = session.io_binding()
    for one in session.get_inputs():
        sessions.bind(binding.bind_input, one.name, inputs[one.name])
    for one, array in zip(session.get_outputs(), outputs, strict=True):
        sessions.bind(binding.bind_output, one.name, array)
    return sessions.runner_of(session, binding)


@torch.no_grad()
def compare(network: nn.Module, inputs: list[np.ndarray], answer: list[np.ndarray]) -> None:
    """Only the last output, of which a tie may turn one action."""
    expected = network(*map(torch.from_numpy, inputs))[-1].numpy()
    assert np.count_nonzero(np.abs(answer[-1] - expected) > 1e-2) <= 1


def _stepping(task: Task, native: bool, core: int, columns: list[np.ndarray]) -> tuple[np.ndarray, Step]:
    """The array that always holds a process's latest observations, and what steps its envs."""
    action, next_obs, reward, terminated, truncated, episodes = columns
    if native:
        assert task.workload.make_native is not None
        vector = task.workload.make_native(task.width)
        latest = vector.reset(seed=core)[0].copy()

        def step_natively(t: int) -> None:
            latest[...], reward[t], terminated[t], truncated[t], _ = vector.step(action[t])
            next_obs[t] = latest

        return latest, step_natively
    envs = [task.workload.make_env() for _ in range(task.width)]
    latest = np.stack([env.reset(seed=core * task.width + at)[0] for at, env in enumerate(envs)])
    slots, dtype, shape = [(at, env.step) for at, env in enumerate(envs)], latest.dtype, latest.shape[1:]
    returns, lengths = [0.0] * len(envs), [0] * len(envs)

    def step(t: int) -> None:
        actions, rewards, ends = action[t], [], []
        for at, env_step in slots:
            seen, gain, ended, cut, _ = env_step(actions[at])
            assert type(seen) is np.ndarray and seen.dtype is dtype and seen.shape == shape
            assert type(gain) is float or type(gain) is np.float64
            latest[at] = seen
            rewards.append(gain)
            returns[at] += gain
            lengths[at] += 1
            if ended or cut:
                terminated[t, at], truncated[t, at], episodes[t, at] = ended, cut, (returns[at], lengths[at])
                returns[at], lengths[at] = 0.0, 0
                ends.append(at)
        next_obs[t], reward[t] = latest, rewards
        for at in ends:
            latest[at] = envs[at].reset()[0]

    return latest, step


@contextlib.contextmanager
def rollout(task: Task, native: bool = False) -> Iterator[Work]:
    network, env, rows = _Acting(task.policy).eval(), task.workload.make_env(), (task.steps, task.n_envs)
    space, is_discrete = env.observation_space, hasattr(env.action_space, "n")
    noise_shape = (task.width, int(env.action_space.n) if is_discrete else env.action_space.shape[0])
    example = torch.from_numpy(np.zeros((task.width, *space.shape), space.dtype)), torch.zeros(noise_shape)
    bakes = any(isinstance(module, nn.Conv2d) for module in network.modules())
    model = exported(network, {"obs": example[0], "noise": example[1]}, bakes)
    answer = [one.detach().numpy() for one in network(*example)]
    parameters = {name: tensor.detach().numpy() for name, tensor in network.named_parameters()}
    weights = {name: shared(array.shape, array.dtype) for name, array in parameters.items()}
    columns = [shared(rows + space.shape, space.dtype) for _ in ("obs", "next_obs")]
    columns += [shared(rows, dtype) for dtype in (np.float32, bool, bool)] + [shared((*rows, 2), np.float64)]
    columns += [shared(rows + one.shape[1:], one.dtype) for one in answer]

    watch = functools.cache(
        lambda: ChangeDetector(task.policy, SerializedPolicy(task.policy).weights.arrays)
    )  # after every export

    def prepare(core: int) -> Callable[[], None]:
        own = [column[:, core * task.width : (core + 1) * task.width] for column in columns]
        obs, next_obs, reward, terminated, truncated, episodes, *decided = own
        latest, step = _stepping(task, native, core, [decided[0], next_obs, reward, terminated, truncated, episodes])
        rng, noise, pairs = np.random.default_rng(core), example[1].numpy(), list(zip(decided, answer, strict=True))
        draw, inputs = rng.gumbel if is_discrete else rng.standard_normal, weights | {"obs": latest, "noise": noise}
        for name, parameter in network.named_parameters():
            parameter.data = torch.from_numpy(weights[name])
        lasting = None if bakes else sessions.session_of(model, {})
        lasting_run = lasting and bound(lasting, inputs, answer)

        def play() -> None:
            run = lasting_run or bound(sessions.session_of(model, weights), inputs, answer)
            noises = draw(size=(task.steps, *noise_shape)) if len(answer) > 1 else None
            terminated[...] = truncated[...] = False
            for t in range(task.steps):
                obs[t] = latest
                if noises is not None:
                    noise[...] = noises[t]
                run()
                if t == 0:
                    compare(network, [latest, noise], answer)
                for column, array in pairs:
                    column[t] = array
                step(t)

        return play

    def work() -> float:
        nudge(task.policy)
        assert watch().unchanged()
        for name, array in parameters.items():
            weights[name][...] = array
        crew.run()
        done = columns[3] | columns[4]
        result = {"done": done, "first": np.roll(done, 1, 0), "episodes": columns[5][done]}
        return result["done"].size

    with contextlib.closing(Crew(prepare)) as crew:
        yield work
