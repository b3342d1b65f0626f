"""How a call of `record` begins: with a new dataset, where the last recording stopped, or after it."""

from __future__ import annotations

import dataclasses
from typing import Any

from mprunner import arguments, seeds
from mprunner.datasets import description, origins, resuming
from mprunner.datasets.compression import AUTO
from mprunner.datasets.dataset import Dataset
from mprunner.jobs.plan import Plan
from mprunner.multi import MultiEpisodeRunner

_PROGRESS = ("total_episodes", "total_steps", "dataset_size", "mprunner")


@dataclasses.dataclass(frozen=True)
class RecordingStart:
    """Each way gives the episodes to play, and the metadata to go on from. `stored` is what the dataset has now."""

    runner: MultiEpisodeRunner
    policy: Any
    plan: Plan
    has_seed: bool
    compression: str | None
    fresh: dict[str, Any]  # the metadata of an empty dataset
    users_entries: dict[str, Any]  # of that

    def first(self, append: bool) -> tuple[Plan, dict[str, Any]]:
        return self.plan, self._with(self.fresh, self._recording(self.plan, {}) | ({"first": 0} if append else {}))

    def is_under_way(self, stored: dict[str, Any]) -> bool:
        """Whether the last recording is that of an earlier try of this call with `append`."""
        if "first" not in stored.get("mprunner", {}).get("recording", {}):
            return False
        return not stored["mprunner"]["complete"] or resuming.has_same_settings(stored, self._as_resumed(stored)[1])

    def resumed(self, stored: dict[str, Any]) -> tuple[Plan, dict[str, Any]]:
        plan, fresh = self._as_resumed(stored)
        resuming.require_same_settings(stored, fresh)
        first = resuming.recording_of(stored).get("first", 0)
        merged = stored if first else stored | fresh | {key: stored[key] for key in _PROGRESS}
        return dataclasses.replace(plan, start=stored["total_episodes"] - first), merged

    def _as_resumed(self, stored: dict[str, Any]) -> tuple[Plan, dict[str, Any]]:
        root = resuming.recording_of(stored)["root"]
        plan = self.plan if self.has_seed else dataclasses.replace(self.plan, root=root)
        return plan, self._with(self.fresh, self._recording(plan, stored))

    def appended(
        self, stored: dict[str, Any], dataset: Dataset, described: description.EnvDescription
    ) -> tuple[Plan, dict[str, Any]]:
        self._require_room(stored, dataset, described)
        plan, earlier = self.plan, origins.recordings(stored)
        if not self.has_seed:  # a new runner would otherwise play the first recording's episodes again
            plan = dataclasses.replace(plan, root=seeds.derive(plan.root, "append", stored["total_episodes"]))
        recording = self._recording(plan, stored)
        if any(
            one["settings"] | {"compression": None} == recording["settings"] | {"compression": None} for one in earlier
        ):
            arguments.warn(
                f"append: {dataset.id!r} has a recording with this seed and these weights, so the same episodes may be "
                "stored again. Pass another seed, or none"
            )
        recording |= {"first": stored["total_episodes"], "first_step": stored["total_steps"]}
        recording |= {"dataset": self.fresh["dataset_id"], "metadata": self.users_entries}
        merged = self._with(stored, recording)
        merged["mprunner"]["earlier_recordings"] = earlier
        return plan, merged

    def _require_room(self, stored: dict[str, Any], dataset: Dataset, described: description.EnvDescription) -> None:
        if "mprunner" not in stored:
            raise ValueError(
                f"append: mprunner did not write {dataset.id!r}, and cannot add to its files safely. "
                f"Append to a copy: datasets.combine([{dataset.id!r}], new_id)"
            )
        description.require_same_spaces(dataset, described.observation_space, described.action_space, "the runner's")
        before, now = resuming.env_of(stored), resuming.env_of(self.fresh)
        changes = resuming.differences(before, {name: value for name, value in now.items() if name.startswith("env")})
        if changes and stored.get("env_spec"):
            raise ValueError(
                f"append: {dataset.id!r} has another {', '.join(changes)}. Record under another id, and combine the two"
            )

    def _recording(self, plan: Plan, stored: dict[str, Any]) -> dict[str, Any]:
        compression = self.compression
        if compression == AUTO and (earlier := origins.recordings(stored)):
            compression = earlier[-1]["settings"]["compression"]
        return {"root": plan.root, "settings": resuming.settings_of(self.runner, self.policy, plan, compression)}

    def _with(self, metadata: dict[str, Any], recording: dict[str, Any]) -> dict[str, Any]:
        return metadata | {"mprunner": metadata["mprunner"] | {"recording": recording}}
