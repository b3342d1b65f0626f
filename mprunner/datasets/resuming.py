"""Makes sure that a resumed recording goes on as the first one would have.

Settings that can be written down are compared. Code cannot be, so the last stored episode is also
run again.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any, NamedTuple

import numpy as np

from mprunner import arguments, interrupts, tree
from mprunner.datasets import encoding, objects
from mprunner.datasets.columns import differing_rows
from mprunner.jobs.plan import Order, Plan, made_alike
from mprunner.multi import MultiEpisodeRunner, collector_of, play_episodes
from mprunner.policy.calling import Mixture, Policy, Snapshot, contents_of, is_by_agent, is_by_runner, is_named
from mprunner.policy.publisher import header_of, read
from mprunner.policy.structure import SerializedPolicy
from mprunner.results import Episode

_DIGEST_PADDING = 64
_FIX = "Resume with the settings of the first run, or choose another id"


def settings_of(runner: MultiEpisodeRunner, policy: Any, plan: Plan, compression: str | None) -> dict[str, Any]:
    """Return what the episodes depend on, by the names that a user knows, as JSON would give it back."""
    config, central = collector_of(runner).config, collector_of(runner).central
    local, cohorts = central is None, 1 if central is None else central.division.lanes
    # Envs may differ in ways that do not show here. Running the last episode again is the check for that.
    alike = made_alike(config) and not is_by_runner(policy) and local
    if _depends_on_timing(runner, plan):
        inference = "local, ordered=False"
    else:
        inference = "local" if local else "central" if cohorts == 1 else f"central, cohorts={cohorts}"
    settings = {
        "max_steps": runner.max_steps,
        "envs_per_runner": config.envs_per_runner,
        "inference": inference,
        "n_runners": "any" if alike else config.n_runners,
        "info_keys": sorted([str(key) for key in path] for path in config.rules.info_paths),
        "compression": compression,
        "seed": _digest(repr((plan.root, plan.seeds)).encode()),
        "options": None if plan.options is None else _digest(_sorted(objects.dumps(plan.options, "options"))),
        "policy": weights_digest(policy),
    }
    if plan.repeats > 1:
        settings["repeats"] = plan.repeats
    if plan.policy_seed is not None:
        settings["policy_seed"] = plan.policy_seed
    return dict(json.loads(json.dumps(settings)))


def _depends_on_timing(runner: MultiEpisodeRunner, plan: Plan) -> bool:
    """Tell whether timing decides which episodes share a batch, and with it the policy's noise."""
    return plan.order is not Order.FIXED and runner.n_envs > runner.n_procs


def _sorted(text: str) -> bytes:
    return json.dumps(json.loads(text), sort_keys=True).encode()


def _digest(data: Any) -> str:
    return "digest " + hashlib.blake2b(data, digest_size=8).hexdigest()


def weights_digest(policy: Any) -> Any:
    """Return the digest by which a stored dataset knows its policy, or None for a policy that cannot be pickled.

    The digest is BLAKE2b, of 8 bytes, over the policy's numpy arrays and torch tensors in the order in which pickle
    meets them. Each is followed by zeros up to a multiple of 64 bytes. A contiguous array counts as it lies in memory,
    and any other in C order. A tensor counts as the memory from its first element to its last. JAX's arrays do not
    count, and neither does the rest of the pickle, which differs from process to process.
    """
    if is_by_runner(policy):
        return [weights_digest(one) for one in policy]
    if is_by_agent(policy):
        return {str(agent): weights_digest(one) for agent, one in policy.items()}
    if is_named(policy):
        return policy
    if isinstance(policy, Mixture):
        return {"members": weights_digest(list(policy.policies)), "weights": policy.checked_weights()}
    if isinstance(policy, Snapshot):
        columns = contents_of(policy).lease.columns
        return _digest_of_arrays(read(columns)[0].values, header_of(columns).own_spans)
    policy = Policy(policy)
    with interrupts.held(but_ctrl_c=True):
        try:
            serialized = SerializedPolicy(policy)
        except Exception:  # central inference needs no pickle, and local inference explains the failure itself
            return None
    return _digest_of_arrays(serialized.weights.read(), serialized.own_spans)


def _digest_of_arrays(weights: np.ndarray, spans: list[slice]) -> str:
    arrays = (weights[span].tobytes() for span in spans)
    return _digest(b"".join(array + bytes(-len(array) % _DIGEST_PADDING) for array in arrays))


def recording_of(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the `root` seed and the `settings` of a stored dataset that `record` can go on with."""
    own = stored.get("mprunner")
    if not isinstance(own, dict) or "recording" not in own:
        raise ValueError(f"resume: {stored.get('dataset_id')!r} was not made by record(); choose another id")
    if own["format"] != encoding.FORMAT:
        raise ValueError(f"resume: expected a dataset of format {encoding.FORMAT}, found {own['format']!r}")
    return dict(own["recording"])


def n_runners_of(stored: dict[str, Any], n_envs: int) -> int | None:
    """Return the number of runners over which a recording would spread `n_envs` envs, or None if they do not fit it."""
    width = recording_of(stored)["settings"]["envs_per_runner"]
    widths = width if isinstance(width, list) else [width] * (n_envs // width)
    return len(widths) if sum(widths) == n_envs else None


def require_same_settings(stored: dict[str, Any], fresh: dict[str, Any]) -> None:
    """Raise a `ValueError` that names each setting in which two datasets' metadata differ."""
    if found := changes(stored, fresh):
        raise ValueError(f"resume: {stored['dataset_id']!r} was recorded with another {', '.join(found)}. {_FIX}")


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Describe each entry of `now` that differs from that of `before`."""
    return [
        f"{name} (expected {before.get(name)!r:.80}, found {value!r:.80})"
        for name, value in now.items()
        if json.dumps(before.get(name), sort_keys=True) != json.dumps(value, sort_keys=True)
    ]


def changes(stored: dict[str, Any], fresh: dict[str, Any]) -> list[str]:
    """Describe how two recordings differ. An env spec or a number that the stored one lacks is no difference."""
    before, now = recording_of(stored), recording_of(fresh)
    env = (spec_of(fresh) if "env_spec" in stored else {}) | _spaces_of(fresh)
    constants = {name: value for name, value in now["constants"].items() if name in before.get("constants", ())}
    usual = {"repeats": 1, "policy_seed": None}  # which are not written down
    known = usual | before["settings"] | spec_of(stored) | _spaces_of(stored) | before.get("constants", {})
    return differences(known, usual | now["settings"] | env | constants)


def spec_of(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of a dataset's env spec on which its episodes depend."""
    spec = json.loads(metadata.get("env_spec") or "{}")
    return {f"env {key}": spec.get(key) for key in ("id", "kwargs", "max_episode_steps", "additional_wrappers")}


def _spaces_of(metadata: dict[str, Any]) -> dict[str, Any]:
    return {name: metadata[name] for name in ("observation_space", "action_space")}


def require_same_episode(runner: MultiEpisodeRunner, policy: Any, plan: Plan, last: Episode) -> None:
    """Run `last`, the stored episode before `plan.start`, again. Refuse a difference that repeats."""
    if _depends_on_timing(runner, plan):
        return

    # The episodes that could share a batch with this one keep their seeds and options. Later ones are left out.
    full = min(plan.stop, -(-plan.start // runner.n_envs) * runner.n_envs)

    def again(stop: int = full) -> Episode:
        episodes: list[Episode] = list(
            play_episodes(runner, policy, dataclasses.replace(plan, start=plan.start - 1, stop=stop))
        )
        return episodes[0]

    difference = _first_difference(last, rerun := again())
    if difference is None:
        return
    if any(_first_difference(last, again(stop)) is None for stop in _earlier_stops(runner, plan)):
        return
    culprit = "policy" if difference.field == "action" else "env"
    finding = f"episode {plan.start - 1} now has another {difference.field} at step {difference.row}"
    if not difference.slight and _first_difference(rerun, again()) is None:
        raise ValueError(f"resume: the dataset was recorded with another {culprit}: {finding}. {_FIX}")
    arguments.warn(
        f"resume: the {culprit} does not repeat itself exactly ({finding}), so the data will differ from that of "
        "an unbroken run"
    )


def _earlier_stops(runner: MultiEpisodeRunner, plan: Plan) -> list[int]:
    """Return where the first run may have ended its last batch, if the noise of several cohorts depends on that."""
    central, first = collector_of(runner).central, (plan.start - 1) // runner.n_envs * runner.n_envs
    if central is None or central.division.lanes == 1:
        return []
    ends = (first + span.stop for span in collector_of(runner).config.spans)
    return [min(end, plan.stop) for end in ends if end >= plan.start]


class _Difference(NamedTuple):
    """Says that `field` first differs in `row`. `slight` means by no more than another CPU's rounding."""

    row: int
    field: str
    slight: bool


def _first_difference(one: Episode, other: Episode) -> _Difference | None:
    """Return the earliest difference in the order of cause and effect, or None if there is none."""
    found = []
    for field in ("obs", "action", "reward", "terminated", "truncated"):
        differences = tree.apply(_differing_row, getattr(one, field), getattr(other, field))
        found += [_Difference(row, field, slight) for rows in tree.leaves(differences) for row, slight in rows]
    return min(found, key=lambda difference: difference.row, default=None)


def _differing_row(one: Any, other: Any) -> list[tuple[int, bool]]:
    count = min(len(one), len(other))
    rows = np.flatnonzero(differing_rows(one[:count], other[:count]))
    if not len(rows):
        return [] if len(one) == len(other) else [(count, False)]
    row = int(rows[0])
    floats = isinstance(one, np.ndarray) and one.dtype.kind == "f"
    return [(row, floats and np.allclose(one[row], other[row], rtol=1e-4, atol=1e-6, equal_nan=True))]
