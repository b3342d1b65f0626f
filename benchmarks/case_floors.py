"""The floors for `limits`: the least code that collects one of its cases with a graph.

They work as `graph_floor.py` does. `rollout` knows a bare array, a Dict of arrays, infos that are numbers, a mask in
the info, and a state of one tensor.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from benchmarks import graph_floor
from benchmarks.bare import Work
from benchmarks.cases import Case
from benchmarks.floors import Crew, shared
from benchmarks.workloads import CORES, nudge
from mprunner.acceleration import sessions
from mprunner.policy.structure import SerializedPolicy
from mprunner.serialize.detector import ChangeDetector

MASK, STATE, NOISE = "action_mask", "state", "noise"


class _Acting(nn.Module):
    """A case's agent, which takes the arrays `names` and samples with the noise among them."""

    def __init__(self, agent: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.agent, self.names = agent, names

    def forward(self, *arrays: torch.Tensor) -> tuple[torch.Tensor, ...]:
        given, agent = dict(zip(self.names, arrays, strict=True)), copy.copy(self.agent)
        noise, others = given.pop(NOISE), [given.pop(name) for name in (MASK, STATE) if name in given]
        agent.sample = lambda logits: dict(enumerate(graph_floor.sampled(logits, noise)))
        return tuple(agent(given.get("obs", given), *others).values())


class _Graph:
    """The agent of a case as a model for `width` envs, with its weights in shared memory."""

    def __init__(self, case: Case, width: int) -> None:
        env, self.agent = case.make_env(), case.make_agent()
        space = env.observation_space
        self.parts = dict(space.items()) if isinstance(space, spaces.Dict) else {"obs": space}
        self.inputs = {name: np.zeros((width, *part.shape), part.dtype) for name, part in self.parts.items()}
        self.inputs[NOISE] = np.zeros((width, env.action_space.n), np.float32)
        if case.inputs:
            self.inputs[MASK] = np.ones((width, env.action_space.n), bool)
        if hasattr(self.agent, "initial_state"):
            self.inputs[STATE] = self.agent.initial_state(width).numpy()
        self.network = _Acting(self.agent, list(self.inputs)).eval()
        example = tuple(map(torch.from_numpy, self.inputs.values()))
        self.answer = [one.detach().numpy() for one in self.network(*example)]
        self._model = graph_floor.exported(self.network, dict(zip(self.inputs, example, strict=True)), False)
        self._parameters = {name: tensor.detach().numpy() for name, tensor in self.network.named_parameters()}
        self._weights = {name: shared(array.shape, array.dtype) for name, array in self._parameters.items()}

    @functools.cached_property
    def _detector(self) -> ChangeDetector:
        return ChangeDetector(self.agent, SerializedPolicy(self.agent).weights.arrays)

    def publish(self) -> None:
        nudge(self.agent)
        assert self._detector.unchanged()
        for name, array in self._parameters.items():
            self._weights[name][...] = array

    def bind(self) -> Callable[[], None]:
        """In a process of the crew, return what turns `inputs` into `answer`."""
        for name, parameter in self.network.named_parameters():
            parameter.data = torch.from_numpy(self._weights[name])
        return graph_floor.bound(sessions.session_of(self._model, {}), self._weights | self.inputs, self.answer)


def _stepping(case: Case, graph: _Graph, core: int, own: dict[Any, np.ndarray]) -> Callable[[int], None]:
    """Return what steps a process's envs with the actions of a row, and stores the rest of that row."""
    action, reward, terminated, truncated, episodes = map(own.get, (0, "reward", "terminated", "truncated", "episodes"))
    envs = [case.make_env() for _ in range(action.shape[1])]
    slots = [(at, env.step) for at, env in enumerate(envs)]
    parts = [(name, graph.inputs[name], part.dtype, part.shape) for name, part in graph.parts.items()]
    following = [(own["next", name], graph.inputs[name]) for name in graph.parts]
    (_, latest, dtype, shape), is_dict = parts[0], "obs" not in graph.parts
    legal, state, numbers = graph.inputs.get(MASK), graph.inputs.get(STATE), [(key, []) for key in case.info_keys]
    masks = None if legal is None else legal.view(np.int8)
    returns, lengths = [0.0] * len(envs), [0] * len(envs)

    def reset(at: int, seed: int | None = None) -> None:
        seen, info = envs[at].reset(seed=seed)
        for name, rows, _, _ in parts:
            rows[at] = seen[name] if is_dict else seen
        if masks is not None:
            masks[at] = info[MASK]
        if state is not None:
            state[at] = graph.agent.initial_state(len(envs)).numpy()[at]

    def step(t: int) -> None:
        actions, rewards, ends = action[t], [], []
        for at, env_step in slots:
            seen, gain, ended, cut, info = env_step(actions[at])
            if is_dict:
                assert type(seen) is dict and len(seen) == len(parts)
                for name, rows, its_dtype, its_shape in parts:
                    part = seen[name]
                    assert type(part) is np.ndarray and part.dtype is its_dtype and part.shape == its_shape
                    rows[at] = part
            else:
                assert type(seen) is np.ndarray and seen.dtype is dtype and seen.shape == shape
                latest[at] = seen
            if masks is not None:
                mask = info[MASK]
                assert type(mask) is np.ndarray and mask.dtype is masks.dtype and mask.shape == (2,)
                masks[at] = mask
            if numbers:
                for key, values in numbers:
                    value = info[key]
                    assert type(value) is float or type(value) is int
                    values.append(value)
            assert type(gain) is float
            rewards.append(gain)
            returns[at] += gain
            lengths[at] += 1
            if ended or cut:
                terminated[t, at], truncated[t, at], episodes[t, at] = ended, cut, (returns[at], lengths[at])
                returns[at], lengths[at] = 0.0, 0
                ends.append(at)
        reward[t] = rewards
        for column, rows in following:
            column[t] = rows
        for at in ends:
            reset(at)
        if masks is not None:
            assert not masks.tobytes().strip(b"\0\1")
        if t == len(action) - 1:
            for key, values in numbers:
                own[key].flat = values
                values.clear()

    for at in range(len(envs)):
        reset(at, core * len(envs) + at)
    return step


@contextlib.contextmanager
def rollout(case: Case, n_envs: int, steps: int) -> Iterator[Work]:
    width, rows = n_envs // CORES, (steps, n_envs)
    graph = _Graph(case, width)
    stored = {name: array for name, array in graph.inputs.items() if name not in (NOISE, STATE)}
    decided = dict(enumerate(graph.answer[:2]))
    like = stored | decided | {("next", name): stored[name] for name in graph.parts}
    columns = {key: shared(rows + array.shape[1:], array.dtype) for key, array in like.items()}
    columns |= {key: shared(rows, np.float64) for key in case.info_keys} | {"reward": shared(rows, np.float32)}
    columns |= {key: shared(rows, bool) for key in ("terminated", "truncated")}
    columns["episodes"] = shared((*rows, 2), np.float64)

    def prepare(core: int) -> Callable[[], None]:
        own = {key: column[:, core * width : (core + 1) * width] for key, column in columns.items()}
        run, step, rng = graph.bind(), _stepping(case, graph, core, own), np.random.default_rng(core)
        copies = [(own[key], array) for key, array in (stored | decided).items()]
        noise, state, logprob = graph.inputs[NOISE], graph.inputs.get(STATE), graph.answer[1]

        def play() -> None:
            noises = rng.gumbel(size=(steps, *noise.shape))
            own["terminated"][...] = own["truncated"][...] = False
            for t in range(steps):
                noise[...] = noises[t]
                run()
                if t == 0:
                    graph_floor.compare(graph.network, list(graph.inputs.values()), graph.answer)
                for column, array in copies:
                    column[t] = array
                if state is not None:
                    state[...] = graph.answer[2]
                step(t)
            assert not np.isnan(logprob).any()

        return play

    def work() -> float:
        graph.publish()
        crew.run()
        done = columns["terminated"] | columns["truncated"]
        result = {"done": done, "first": np.roll(done, 1, 0), "episodes": columns["episodes"][done]}
        return result["done"].size

    with contextlib.closing(Crew(prepare)) as crew:
        yield work


def _playing(case: Case, graph: _Graph) -> Callable[[int], list[list[np.ndarray]]]:
    """Return what plays a block of episodes from their seeds, and gives views of each one's columns."""
    run, latest, noise = graph.bind(), graph.inputs["obs"], graph.inputs[NOISE]
    envs, dtype, shape = [case.make_env() for _ in latest], latest.dtype, latest.shape[1:]
    rows = envs[0].spec.max_episode_steps + 1, len(envs)
    obs, action, logprob = (np.empty(rows + like.shape[1:], like.dtype) for like in (latest, *graph.answer))

    def play(first: int) -> list[list[np.ndarray]]:
        np.random.seed(first)
        random.seed(first)
        torch.default_generator.manual_seed(first)
        rng, going, played, t = np.random.default_rng(first), [], [], 0
        for at, env in enumerate(envs):
            env.action_space.seed(first + at + 2**32)
            latest[at] = env.reset(seed=first + at)[0]
            going.append((at, env.step, []))
        while going:
            obs[t], noise[...] = latest, rng.gumbel(size=noise.shape)
            run()
            action[t], logprob[t] = actions, _ = graph.answer
            t += 1
            for slot in going.copy():
                at, env_step, rewards = slot
                seen, gain, ended, cut, _ = env_step(actions[at])
                assert type(seen) is np.ndarray and seen.dtype is dtype and seen.shape == shape and type(gain) is float
                latest[at] = seen
                rewards.append(gain)
                if ended or cut:
                    going.remove(slot)
                    obs[t, at], flags = seen, np.zeros((2, t), bool)
                    flags[:, -1] = ended, cut
                    played.append([obs[: t + 1, at], action[:t, at], logprob[:t, at], np.array(rewards), *flags])
        return played

    return play


@contextlib.contextmanager
def episodes(case: Case, n_envs: int, count: int) -> Iterator[Work]:
    """For a bare array. Each process plays every other block, and lays its episodes end to end."""
    width, room = n_envs // CORES, count * 501
    graph, lengths, calls = _Graph(case, width), shared((CORES, count // CORES), np.int64), shared((1,), np.int64)
    kinds = [(graph.inputs["obs"].shape[1:], np.float32), ((), np.int64), ((), np.float32), ((), np.float64)]
    columns = [[shared((room, *shape), dtype) for shape, dtype in [*kinds, ((), bool), ((), bool)]] for _ in lengths]

    def prepare(core: int) -> Callable[[], None]:
        play = _playing(case, graph)

        def work() -> None:
            start, found = 0, []
            for first in range(core * width, count, n_envs):
                for parts in play(int(calls[0]) * count + first):
                    for column, part in zip(columns[core], parts, strict=True):
                        column[start : start + len(part)] = part
                    start += len(parts[0])
                    found.append(len(parts[1]))
            lengths[core] = found

        return work

    def work() -> float:
        graph.publish()
        calls[0] += 1
        crew.run()
        result = []
        for (obs, *others), own in zip(columns, lengths.tolist(), strict=True):
            start = 0
            for length in own:
                result.append([obs[start : start + length + 1], *(one[start : start + length] for one in others)])
                start += length + 1
        return sum(len(episode[1]) for episode in result)

    with contextlib.closing(Crew(prepare)) as crew:
        yield work
