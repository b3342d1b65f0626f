"""Every public name, with the parameters of whatever can be called."""

import importlib
import inspect

MODULES = "mprunner mprunner.datasets mprunner.remote mprunner.replay mprunner.vector mprunner.vector.sb3"


def _taking(names):
    return [f"positional_or_keyword {name}" for name in names.split()]


def _within(owner, members):
    return {f"{owner}.{name}": parameters for names, parameters in members.items() for name in names.split()}


_SEQUENCES = "obs action reward next_obs terminated truncated done first valid extras index"
_STATS = "episode_returns episode_lengths episode_envs episode_steps"
_TO_TORCH = _taking("dtype=None")
_WRITING = ["keyword_only root=None", "keyword_only metadata=None", "keyword_only compression='auto'"]
_SELF, _STATE = "positional_or_keyword self", "positional_or_keyword state"
ADDED = {
    **{f"mprunner.{name}.reset_info": None for name in ("Episode", "History", "Rollout")},
    **{f"mprunner.{name}.__setstate__": [_SELF, _STATE] for name in ("Episode", "Evaluation", "Rollout")},
    **{f"mprunner.{name}.inputs": None for name in ("Episode", "History", "Policy", "Rollout")},
    "mprunner.Evaluation.info": None,
    "mprunner.Rollout.final_state": None,
    "mprunner.Policy.with_inputs": [_SELF, "var_positional *sources", "var_keyword **keywords"],
    "mprunner.vector.sb3.ShmVecEnv.step": [_SELF, "positional_or_keyword actions"],  # as SB3's
    "mprunner.vector.sb3.ShmVecEnv.waiting": None,
    **_within(
        "mprunner.datasets",
        {
            "Dataset.origins Dataset.total_steps Windows": None,
            "Dataset.__setstate__": [_SELF, _STATE],
            "Dataset.windows": [*_taking("self length"), "keyword_only lazy=False"],
            "Transitions.__getitems__ Windows.__getitems__": _taking("self indices"),
            "Windows.__bases__": ["object"],
            "Windows.__getitem__": _taking("self index"),
            "Windows.__init__": _taking("self steps length"),
            "Windows.__len__ Windows.__repr__": [_SELF],
            "combine": _taking("datasets dataset_id") + _WRITING,
            "from_episodes": _taking("source episodes dataset_id") + _WRITING,
        },
    ),
    **_within(
        "mprunner.replay",
        {
            "ReplayBuffer.alpha ReplayBuffer.extras Sample.extras Sample.weight Sequences": None,
            "ReplayBuffer.future": _taking("self index rng=None"),
            "ReplayBuffer.gather": _taking("self index"),
            "ReplayBuffer.sample_sequences": [
                *_taking("self batch_size length rng=None"),
                "keyword_only within_episode=False",
            ],
            "ReplayBuffer.update_priorities": _taking("self sample priorities"),
            "Sample.__replace__": ["positional_only self", "var_keyword **fields"],
            "Sequences.__bases__": ["Generic", "object"],
            "Sequences.__init__": _taking(f"self {_SEQUENCES}"),
            "Sequences.__repr__ Sequences.copy": [_SELF],
            "Sequences.torch": _taking("self device=None") + _TO_TORCH,
        },
    ),
    "mprunner.EpisodeStats": None,
    **_within(
        "mprunner.EpisodeStats",
        {
            f"{_STATS} index": None,
            "__bases__": ["object"],
            "__init__": _taking(f"self {_STATS}"),
            "__hash__ __reduce__ __repr__": [_SELF],
            "__delattr__": _taking("self name"),
            "__setattr__": _taking("self name value"),
            "__eq__": _taking("self other"),
        },
    ),
    **_within("mprunner.replay.Sequences", {_SEQUENCES: None}),
}
"""The names that commit 867291a lacks, or only inherits."""

_WITH_WRAPPER = ("mprunner.MultiEpisodeRunner", "mprunner.vector.ShmVectorEnv", "mprunner.vector.sb3.ShmVecEnv")
_LATER_FIELDS = ["positional_or_keyword reset_info=<factory>", "positional_or_keyword inputs=<factory>"]
APPENDED = {
    **{
        f"{owner}.{name}": ["keyword_only wrapper=None"] for owner in _WITH_WRAPPER for name in ("get_attr", "set_attr")
    },
    **{f"{owner}.__init__": ["keyword_only worker_init=None"] for owner in _WITH_WRAPPER[1:]},
    "mprunner.MultiEpisodeRunner.__init__": ["keyword_only cohorts=1", "keyword_only worker_init=None"],
    **{
        f"mprunner.{name}": ["positional_or_keyword timeout=None"]
        for name in (
            "MultiProcWrapper.stop",
            "MultiProcWrapper.close",
            "MultiEpisodeRunner.stop",
            "MultiEpisodeRunner.close",
            "vector.sb3.ShmVecEnv.close",
        )
    },
    **_within("mprunner", {"Episode.torch History.torch Rollout.torch replay.Sample.torch": _TO_TORCH}),
    "mprunner.datasets.Dataset.transitions": ["keyword_only lazy=False"],
    "mprunner.replay.ReplayBuffer.__init__": ["keyword_only extras=()", "keyword_only alpha=None"],
    "mprunner.replay.ReplayBuffer.sample": ["keyword_only beta=None"],
    "mprunner.Episode.__init__": _LATER_FIELDS,
    "mprunner.Rollout.__init__": [
        *_LATER_FIELDS,
        "positional_or_keyword final_state=None",
        "positional_or_keyword _is_bfloat16=None",
    ],
    "mprunner.Evaluation.__init__": ["positional_or_keyword info=<factory>"],
    "mprunner.MultiEpisodeRunner.evaluate": ["keyword_only info=()"],
}
"""Optional parameters that follow the released ones."""

WIDENED = {
    **_within("mprunner", {"Episode.__bases__ Rollout.__bases__": ["Generic", "object"]}),
    **_within("mprunner", {"History.__bases__ replay.Sample.__bases__": ["tuple", "Generic", "object"]}),
    "mprunner.vector.make_vec": [
        "positional_or_keyword id",
        "positional_or_keyword num_envs=1",
        "positional_or_keyword vectorization_mode=None",
        "positional_or_keyword vector_kwargs=None",
        "positional_or_keyword wrappers=None",
        "keyword_only n_workers=None",
        "keyword_only worker_init=None",
        "var_keyword **kwargs",
    ],
    "mprunner.datasets.from_histories": [*_taking("runner histories dataset_id"), *_WRITING, "keyword_only join=False"],
    "mprunner.datasets.record": [
        *_taking("runner policy dataset_id"),
        *(f"keyword_only {name}=None" for name in ("episodes", "steps", "seed", "options", "root")),
        "keyword_only resume=False",
        *_WRITING[1:],
        "keyword_only append=False",
    ],
}
"""Generic classes, and functions that take by position what they took only by keyword, or compress by default."""


def surface():
    """For each dotted name its parameters as text, its base classes, or None if it has neither."""
    found = {}
    for module in map(importlib.import_module, MODULES.split()):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                found |= {f"{module.__name__}.{name}.{member}": text for member, text in members(value).items()}
    return found


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("mprunner")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    found = {"__bases__": [base.__name__ for base in cls.__mro__[1:] if is_public(base)]}
    for name in sorted(names):
        value = getattr(cls, name, None)
        is_function = inspect.isfunction(value) or inspect.ismethod(value)
        if not name.startswith("_") or (
            name.endswith("__") and is_function and name not in ("__del__", "__class_getitem__")
        ):
            found[name] = parameters(value) if is_function else None
    return found


def is_public(cls):
    return not cls.__module__.startswith("mprunner") or cls.__name__ in importlib.import_module("mprunner").__all__


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [f"{one.kind.name.lower()} {one.replace(annotation=one.empty)}" for one in listed]
