"""The columns of each kind of result, and the fields that a result presents on them."""

from __future__ import annotations

import enum
import functools
import math
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from mprunner import tree
from mprunner.envs import inputs
from mprunner.envs.agents import agents_in, by_agent
from mprunner.infos.columns import present_infos
from mprunner.results import History
from mprunner.shm import Columns, Key
from mprunner.shm.layout import Specs
from mprunner.spaces.codec import Codec

REWARD, TERMINATED, TRUNCATED = ("reward",), ("terminated",), ("truncated",)
DONE, FIRST, VALID = ("done",), ("first",), ("valid",)


class Kind(enum.IntEnum):
    ROLLOUT = 0
    LEAN_ROLLOUT = 1  # without next_obs
    HISTORY = 2
    EPISODE = 3


INFOS = ("info", "reset_info")
STATES = ("initial_state", "final_state")
_OPTIONAL = ("extras", inputs.INPUTS, *INFOS)
_FLAGS = {TERMINATED: bool, TRUNCATED: bool, FIRST: bool}
_SCALARS: dict[Kind, dict[Key, Any]] = {
    Kind.ROLLOUT: {REWARD: np.float32, **_FLAGS, DONE: bool, VALID: bool},
    Kind.LEAN_ROLLOUT: {REWARD: np.float32, **_FLAGS, DONE: bool, VALID: bool},
    Kind.HISTORY: {REWARD: np.float64, **_FLAGS, DONE: np.int64},
    Kind.EPISODE: {REWARD: np.float64, **_FLAGS},
}
_SCALAR_FIELDS = {
    kind: [(key[0], key) for key in keys if key != FIRST or kind != Kind.EPISODE] for kind, keys in _SCALARS.items()
}
WITH_NEXT_OBS = (Kind.ROLLOUT, Kind.HISTORY)


@dataclass(frozen=True)
class Schema:
    """One env's spaces, and the columns that follow from them."""

    observations: Codec
    actions: Codec
    info_paths: tuple[Key, ...] = ()

    @property
    def fixed(self) -> bool:
        return self.observations.fixed and self.actions.fixed

    @property
    def observation_space(self) -> gymnasium.Space[Any]:
        space = self.observations.space
        return space if self.agents is None else space["obs"]  # type: ignore[index]

    @functools.cached_property
    def agents(self) -> tuple[Any, ...] | None:
        """None unless the env has several."""
        return agents_in(self.observations.space)

    @property
    def action_space(self) -> gymnasium.Space[Any]:
        return self.actions.space

    def specs(self, kind: Kind, lead: tuple[int, ...]) -> Specs:
        """The columns whose sizes are known beforehand."""
        specs = self.observations.specs(("obs",), lead) | self.actions.specs(("action",), lead)
        if kind in WITH_NEXT_OBS:
            specs |= self.observations.specs(("next_obs",), lead)
        return specs | {key: (lead, dtype) for key, dtype in _SCALARS[kind].items()}

    def row_bytes(self, kind: Kind) -> int:
        """Of one env's step, without what has a variable size."""
        return self._row_bytes[kind]

    @functools.cached_property
    def _row_bytes(self) -> dict[Kind, int]:
        specs = {kind: self.specs(kind, ()).values() for kind in Kind}
        return {kind: sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in specs[kind]) for kind in Kind}

    def pack(self, obs: list[np.ndarray], action: list[np.ndarray], next_obs: list[np.ndarray]) -> Columns:
        packed = self.observations.pack(("obs",), obs) | self.actions.pack(("action",), action)
        return packed | self.observations.pack(("next_obs",), next_obs) if next_obs else packed

    def fields(self, kind: Kind, columns: Columns, lead: tuple[int, ...]) -> dict[str, Any]:
        """A result's fields by name. An episode's `obs` has one more row than `lead` says, and its `reset_info` one."""
        fields: dict[str, Any] = {name: columns[key] for name, key in _SCALAR_FIELDS[kind]}
        fields["obs"] = self.observations.view(("obs",), columns, (lead[0] + 1,) if kind == Kind.EPISODE else lead)
        fields["action"] = self.actions.view(("action",), columns, lead)
        if kind in WITH_NEXT_OBS:
            fields["next_obs"] = self.observations.view(("next_obs",), columns, lead)
        fields |= self.optional_fields(columns, lead, (1,) if kind == Kind.EPISODE else lead)
        return fields if self.agents is None else by_agent(fields, self.agents)

    def optional_fields(self, columns: Columns, lead: tuple[int, ...], resets: tuple[int, ...]) -> dict[str, Any]:
        """`resets` are the rows of `reset_info`."""
        fields = {"extras": tree.from_paths(_below("extras", columns)), "inputs": self._inputs(columns), "alive": None}
        for name, rows in zip(INFOS, (lead, resets), strict=True):
            fields[name] = present_infos(_below(name, columns), self.info_paths, rows) if self.info_paths else {}
        return fields

    def _inputs(self, columns: Columns) -> dict[Any, Any]:
        if self.agents is None:
            return inputs.nested(columns, (inputs.INPUTS,), self.actions)
        asking = dict.fromkeys(key[0] for key, _ in _below(inputs.INPUTS, columns))
        codecs = {agent: Codec(self.action_space[agent], "action") for agent in asking}  # type: ignore[index]
        return {agent: inputs.nested(columns, (inputs.INPUTS, agent), codec) for agent, codec in codecs.items()}

    def history(self, columns: Columns) -> History:
        """A `History` on columns `[rows, ...]`."""
        fields = self.fields(Kind.HISTORY, columns, columns[REWARD].shape)
        for (name,) in (*_SCALARS[Kind.HISTORY], ("alive",)):
            fields[name] = tree.apply(lambda column: column[:, None], fields[name])
        leaves = zip(self.actions.leaves, self.actions.split(fields["action"]), strict=True)
        fields["action"] = self.actions.join([column[:, None] if leaf.discrete else column for leaf, column in leaves])
        return History(**fields)


def _below(name: str, columns: Columns) -> list[tuple[Key, np.ndarray]]:
    return [(key[1:], column) for key, column in columns.items() if key[0] == name]


def is_optional(key: Key) -> bool:
    return key[0] in _OPTIONAL


def is_guessed(key: Key) -> bool:
    """Whether the parent leases this column in advance only because the last call had it."""
    return key[0] in _OPTIONAL or key[0] in STATES
