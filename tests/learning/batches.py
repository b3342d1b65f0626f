"""Rollouts written out as literals, and real ones."""

import numpy as np

from mprunner import MultiEpisodeRunner, Rollout


def one_env(reward, **given):
    """A rollout of one env. Each flag is given as the steps at which it is set."""
    flags = {
        name: np.isin(np.arange(len(reward)), given.get(name, []))[:, None]
        for name in ("terminated", "truncated", "first", "invalid")
    }
    obs = np.arange(len(reward), dtype=np.float32).reshape(-1, 1, 1)
    return Rollout(
        obs=obs,
        action=np.zeros((len(reward), 1), np.int64),
        reward=np.array(reward, np.float32)[:, None],
        _next_obs=obs + 100,
        done=flags["terminated"] | flags["truncated"],
        valid=~flags.pop("invalid"),
        extras={},
        info={},
        version=0,
        **flags,
        **{f"episode_{name}": np.empty(0) for name in ("returns", "lengths", "envs", "steps")},
    )


def collected(env, steps, count=1, next_obs=True, **options):
    """`count` batches of six envs that act at random."""
    with MultiEpisodeRunner(env, n_runners=2, envs_per_runner=3, n_workers=0, **options) as runner:
        return [runner.rollout("random", steps, next_obs=next_obs) for _ in range(count)]
