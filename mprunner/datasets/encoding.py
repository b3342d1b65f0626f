"""An `Episode` as the arrays and attributes that Minari keeps, and back.

Minari's infos have L + 1 rows, the first for the reset. That row has what of `reset_info` fits the steps'
columns, and an attribute has all of it.
A policy's extras and other inputs lie among the infos, since Minari's reader shows nothing else.
"""

from __future__ import annotations

import json
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any

import numpy as np

from mprunner import tree
from mprunner.datasets import objects
from mprunner.ragged import Ragged
from mprunner.results import Episode

FORMAT = 1
EXTRAS, INPUTS = "policy_extras", "policy_inputs"
_HAS_INPUTS = "has_policy_inputs"  # without this attribute, `INPUTS` is an info of the env's
_OPTIONS, _JSON_INFOS, _RESET_INFO = "options_json", "json_infos", "reset_info_json"
_UNSAFE_TEXT = re.compile("[\0\ud800-\udfff]")
_UNSAFE_IN_NAMES = re.compile("[%/\0\ud800-\udfff]|^\\.$")


def encode(episode: Episode) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays and the attributes of an episode's group."""
    reward, as_json = episode.reward, list[list[str]]()
    if episode.inputs and INPUTS in episode.info:
        raise ValueError(f"info_keys: a dataset keeps the policy's inputs as {INPUTS!r}; rename that key")
    of_policy = {EXTRAS: episode.extras, INPUTS: _without_tuples(episode.inputs)}
    infos = episode.info | {name: columns for name, columns in of_policy.items() if columns}
    arrays = {
        "observations": _of_space(episode.obs, "obs"),
        "actions": _of_space(episode.action, "action"),
        "rewards": reward,
        "terminations": episode.terminated,
        "truncations": episode.truncated,
        "infos": _infos(infos, episode.reset_info, [], as_json),
    }
    attributes = {"total_steps": len(reward), "total_reward": float(episode.total_reward), **_statistics(reward)}
    if episode.seed is not None:
        attributes["seed"] = episode.seed if episode.seed.bit_length() <= 64 else str(episode.seed)
    if episode.options is not None:
        attributes |= {_OPTIONS: objects.dumps(episode.options, "options"), **_flat(episode.options, "options")}
    if episode.reset_info:
        attributes[_RESET_INFO] = objects.dumps(tree.apply(_only_row, episode.reset_info), "info_keys")
    if episode.inputs:
        attributes[_HAS_INPUTS] = True
    if as_json:
        attributes[_JSON_INFOS] = json.dumps(as_json)
    return arrays, attributes


def _without_tuples(node: Any) -> Any:
    """The previous action is arranged as the actions are, and gets the names that Minari gives to those."""
    if isinstance(node, tuple):
        node = {f"_index_{at}": part for at, part in enumerate(node)}
    return {key: _without_tuples(part) for key, part in node.items()} if isinstance(node, dict) else node


def _with_tuples(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    places = [f"_index_{at}" for at in range(len(node))]
    if node and node.keys() == set(places):
        return tuple(_with_tuples(node[place]) for place in places)
    return {key: _with_tuples(part) for key, part in node.items()}


def _statistics(reward: np.ndarray) -> dict[str, Any]:
    """What Minari's own collector notes of each episode."""
    with np.errstate(all="ignore"):
        total = float(np.add.reduce(reward))
        spread = reward - total / len(reward)
        return {
            "rewards_sum": total,
            "rewards_mean": total / len(reward),
            "rewards_std": float(np.add.reduce(spread * spread) / len(reward)) ** 0.5,
            "rewards_min": float(np.minimum.reduce(reward)),
            "rewards_max": float(np.maximum.reduce(reward)),
        }


def _of_space(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _of_space(part, f"{name}[{key!r}]") for key, part in value.items()}
    if isinstance(value, tuple):
        return {f"_index_{at}": _of_space(part, f"{name}[{at}]") for at, part in enumerate(value)}
    if not isinstance(value, Ragged) and value.dtype.kind != "O":
        return value
    texts = list(value)
    if not any(map(_UNSAFE_TEXT.search, texts)):
        return np.array([text.encode() for text in texts], object)
    if lost := [text for text in texts if re.search("[\ud800-\udfff]|\0\\Z", text)]:
        raise ValueError(f"{name}: Minari cannot hold text that ends in NUL or has a lone surrogate: {lost[0]!r:.80}")
    return np.array([text.encode() for text in texts])  # only strings of a fixed width can hold NUL


def _only_row(column: np.ndarray) -> Any:
    return [column[0]] if column.dtype == object else column


def _one_row(stored: Any) -> np.ndarray:
    return np.fromiter(stored, object) if isinstance(stored, list) else stored


def _infos(node: dict[Any, Any], at_reset: Any, path: list[str], as_json: list[list[str]]) -> dict[str, Any]:
    stored: dict[str, Any] = {}
    at_reset = _fitting(at_reset, node)
    for key, value in node.items():
        here = [*path, str(key)]
        if isinstance(value, dict):
            stored[_escaped(key)] = _infos(value, at_reset.get(key), here, as_json)
        elif value.dtype.kind != "O":
            stored[_escaped(key)] = np.concatenate(
                [at_reset.get(key, np.zeros((1, *value.shape[1:]), value.dtype)), value]
            )
        else:
            present = node.get(f"_{key}", np.ones(len(value), bool)).reshape(-1)
            if all(type(item) is str and not _UNSAFE_TEXT.search(item) for item in value[present]):
                texts = [item if there else "" for item, there in zip(value, present, strict=True)]
            else:
                texts = [objects.dumps(item, f"info_keys: {'/'.join(here)!r}") for item in value]
                as_json.append(here)
            stored[_escaped(key)] = np.array([b"", *(text.encode() for text in texts)], object)
    return stored


def _fitting(at_reset: Any, steps: dict[Any, Any]) -> dict[Any, Any]:
    """The entries of a reset's info, with their masks, that are dicts or numbers of the same kind as the steps'."""
    fitting: dict[Any, Any] = {}
    for key, first in at_reset.items() if isinstance(at_reset, dict) else ():
        later = steps.get(key)
        if isinstance(first, np.ndarray) and isinstance(later, np.ndarray):
            fits = first.dtype == later.dtype != object and first.shape[1:] == later.shape[1:]
        else:
            fits = isinstance(first, dict) and isinstance(later, dict)
        if fits and f"_{key}" in at_reset:
            fitting |= {key: first, f"_{key}": at_reset[f"_{key}"]}
    return fitting


def _escaped(key: Any) -> str:
    """A key as a name in HDF5, where "/" would nest."""
    escape = _UNSAFE_IN_NAMES.sub
    return escape(lambda m: "".join(f"%{b:02X}" for b in m[0].encode(errors="surrogatepass")), str(key)) or "%"


def _flat(options: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """The options that HDF5 attributes can hold, where Minari's reader looks for them."""
    flat: dict[str, Any] = {}
    for key, value in options.items():
        name = f"{prefix}/{_escaped(key)}"
        if isinstance(value, Mapping):
            flat |= _flat(value, name)
        elif isinstance(value, str):
            flat |= {} if _UNSAFE_TEXT.search(value) else {name: str(value)}
        else:
            try:
                array = np.asarray(value)
            except ValueError:  # ragged
                continue
            flat |= {name: array} if array.dtype.kind in "biuf" else {}
    return flat


def decode(stored: dict[str, Any], attributes: dict[str, Any], ours: bool) -> Episode:
    """An episode from what Minari's reader gives. `ours` says whether mprunner wrote it."""
    reward, info = np.asarray(stored["rewards"], np.float64), stored.get("infos") or {}
    if ours:
        info = _restored(info, [], json.loads(attributes.get(_JSON_INFOS, "[]")), len(reward))
    else:
        info = tree.apply(lambda rows: _steps(rows, len(reward)), info)
    return Episode(
        tree.apply(_as_array, stored["observations"]),
        tree.apply(_as_array, stored["actions"]),
        reward,
        np.asarray(stored["terminations"], bool),
        np.asarray(stored["truncations"], bool),
        seed=None if attributes.get("seed") is None else int(attributes["seed"]),
        options=objects.loads(attributes[_OPTIONS]) if _OPTIONS in attributes else attributes.get("options"),
        total_reward=float(attributes.get("total_reward", reward.sum())),
        extras=info.pop(EXTRAS, {}) if ours else {},
        inputs=_with_tuples(info.pop(INPUTS)) if ours and _HAS_INPUTS in attributes else {},
        info=info,
        reset_info=tree.apply(_one_row, objects.loads(attributes[_RESET_INFO])) if _RESET_INFO in attributes else {},
    )


def _as_array(rows: Any) -> Any:
    return np.array(rows, object) if isinstance(rows, list) and rows and isinstance(rows[0], str) else np.asarray(rows)


def _steps(rows: Any, steps: int) -> Any:
    """Without the reset's row, if there is one."""
    return rows[1:] if (isinstance(rows, list) or np.ndim(rows)) and len(rows) == steps + 1 else rows


def _restored(node: dict[str, Any], path: list[str], as_json: list[list[str]], steps: int) -> dict[str, Any]:
    info: dict[str, Any] = {}
    for name, value in node.items():
        key = "" if name == "%" else urllib.parse.unquote(name, errors="surrogatepass")
        if isinstance(value, dict):
            info[key] = _restored(value, [*path, key], as_json, steps)
        elif value.dtype.kind != "O":
            info[key] = _steps(value, steps)
        else:
            read = objects.loads if [*path, key] in as_json else bytes.decode
            info[key] = np.fromiter(map(read, _steps(value, steps)), object)
    for key, value in info.items():
        if not isinstance(value, dict) and value.dtype.kind == "O" and f"_{key}" in info:
            value[~info[f"_{key}"].reshape(-1)] = None
    return info
