"""Random sequences of a runner's calls, on awkward envs, against a plain model and across worker counts.

It is seeded. For a longer run: `MPRUNNER_PROGRAMS=2000 pytest tests/test_any_calls.py`.
"""

import contextlib
import copy
import os
import pickle
import signal

import numpy as np
import pytest

from mprunner import EpisodeEnded, MultiEpisodeRunner, datasets
from mprunner.replay import ReplayBuffer
from tests.awkward import ZOO, Walk
from tests.model import Model, policy
from tests.vector.envs import assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(remembers|SIGKILL|cannot be rebuilt|had the info)"),
    pytest.mark.filterwarnings("error:state_dict"),
]

FIELDS = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "first", "info", "reset_info")
CALLS = """
    rollout rollout rollout collect stream fill episodes evaluate record
    reset reset_one set_attr look save load kill fail
"""


def failing(obs):
    raise KeyError("a bug")


def assert_has_info(shown, index, info):
    odd, expected = shown.get("odd"), info.get("odd")
    if not shown["_odd"][index]:
        assert expected is None
    elif isinstance(odd, dict):
        assert {key: odd[key][index] for key in odd if key[0] != "_" and odd[f"_{key}"][index]} == expected
    else:
        np.testing.assert_equal(odd[index], info["odd"])


def assert_rows(result, env, rows):
    """`env` is a column of a rollout, or `...` for a history."""
    for step, row in enumerate(rows):
        index = step if env is ... else (step, env)
        for name in FIELDS[:7]:
            found = getattr(result, name)[index]
            np.testing.assert_array_equal(found, np.asarray(getattr(row, name)).astype(found.dtype), name)
        if result.info:
            assert_has_info(result.info, index, row.info)
            assert_has_info(result.reset_info, index, row.reset_info if row.first else {})


class Program:
    """Makes each call on a runner and on the model. All its choices come from `seed`, and none from `place`."""

    def __init__(self, seed, place, folder):
        self.rng, self.folder, self.place = np.random.default_rng(seed), folder, place
        self.entry = list(ZOO.values())[seed % len(ZOO)]
        self.layout = {"n_runners": self.draw(1, 3), "envs_per_runner": self.draw(1, 3), "max_steps": self.pick(5, 999)}
        self.options = {"info_keys": self.pick([], ["odd"]), "inference": self.pick("local", "local", "central")}
        self.model = Model(self.entry, **self.layout)
        self.runner = self.start()
        self.saved = None
        self.held, self.seen = [], []
        self.save()

    def draw(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def pick(self, *choices):
        return choices[self.draw(0, len(choices) - 1)]

    def start(self):
        n_workers = min(self.place["n_workers"], self.layout["n_runners"])
        place = self.place | {"n_workers": n_workers, "max_restarts": 99 if n_workers else 0}
        return MultiEpisodeRunner(self.entry.make, **self.layout, **self.options, **place)

    def keep(self, result):
        own = {name: getattr(result, name) for name in FIELDS if hasattr(result, name)}
        self.seen.append(copy.deepcopy(own))
        self.held.append((own, self.seen[-1]))
        if self.draw(0, 1):
            assert_same(*self.held.pop(self.draw(0, len(self.held) - 1)))

    def check(self, batch):
        """The model plays the batch's actions."""
        rows, scores = self.model.do("rollout", batch.action.copy())
        for env, own in enumerate(rows):
            assert_rows(batch, env, own)
        stats = batch.episode_steps, batch.episode_envs, batch.episode_returns, batch.episode_lengths
        assert list(zip(*stats, strict=True)) == scores
        self.keep(batch)

    def rollout(self):
        steps, given, lean = self.pick(1, 2, 9), self.pick("random", policy), self.draw(0, 3) == 0
        given = self.runner.publish(given) if given is policy and self.options["inference"] == "local" else given
        for _ in range(self.pick(1, 7)):
            batch = self.runner.rollout(given, steps, next_obs=not lean)
            assert given == "random" or batch.action.tolist() == [policy(obs).tolist() for obs in batch.obs]
            self.check(batch)

    def collect(self):
        steps = self.pick(None, 3)
        if any(self.model.is_done()):
            with pytest.raises(EpisodeEnded):
                self.runner.collect(policy, steps)
            return
        for history, rows in zip(
            self.runner.collect(policy, steps, store=True), self.model.do("collect", steps), strict=True
        ):
            assert len(history.reward) == len(rows)
            assert_rows(history, ..., rows)
            self.keep(history)

    def stream(self):
        lag, count = self.draw(0, 2), self.draw(1, 3)
        with contextlib.closing(self.runner.stream(policy, 3, lag)) as stream:
            for _ in range(count):
                self.check(next(stream))
            self.model.do("rollout", 3 * lag)
            if self.draw(0, 1):
                self.save()
        self.model.do("spend")

    def fill(self):
        buffer = ReplayBuffer(999, self.runner.observation_space, self.runner.action_space)
        stats, (rows, scores) = self.runner.fill(buffer, policy, 8), self.model.do("rollout", 8)
        assert stats.episode_returns.tolist() == [score[2] for score in scores]
        known = {row.obs.tobytes() + row.next_obs.tobytes() for own in rows for row in own}
        sample = buffer.sample(20)
        assert {
            obs.tobytes() + after.tobytes() for obs, after in zip(sample.obs, sample.next_obs, strict=True)
        } <= known

    def seeds(self):
        """Whole batches, since what spare envs play is not promised."""
        return [self.draw(0, 99) for _ in range(self.layout["envs_per_runner"] * self.draw(1, 4))]

    def episodes(self, play=None):
        seeds = self.seeds()
        found = play(seeds) if play else self.runner.episodes(policy, len(seeds), seed=seeds)
        for episode, rows in zip(found, self.model.do("episodes", seeds), strict=True):
            assert_same(episode.obs, np.stack([rows[0].obs, *(row.next_obs for row in rows)]))
            assert episode.reward.tolist() == [row.reward for row in rows]
            if episode.info:
                assert_has_info(episode.reset_info, 0, rows[0].reset_info)
                for step, row in enumerate(rows):
                    assert_has_info(episode.info, step, row.info)
            self.keep(episode)

    def record(self):
        if not self.entry.remembers:  # `record` steps an env to check
            name = f"recorded-v{len(self.seen)}"
            self.episodes(
                lambda seeds: datasets.record(
                    self.runner, policy, name, episodes=len(seeds), seed=seeds, root=self.folder
                )
            )

    def evaluate(self):
        seeds = self.seeds()
        found = self.runner.evaluate(policy, len(seeds), seed=seeds)
        assert list(zip(found.returns, found.lengths, strict=True)) == self.model.do("evaluate", seeds)

    def reset(self):
        seed = self.pick(None, self.draw(0, 99))
        self.runner.reset(seed=seed)
        self.model.do("reset", seed)

    def reset_one(self):
        env, seed = self.draw(0, self.runner.n_envs - 1), self.pick(None, self.draw(0, 99))
        self.runner.reset(env, seed=seed)
        self.model.do("reset_one", env, seed)

    def set_attr(self):
        env, gain = self.draw(0, self.runner.n_envs - 1), self.draw(1, 4)
        self.runner.set_attr("gain", gain, env, wrapper=self.pick(None, Walk))
        self.model.do("set_gain", env, gain)

    def look(self):
        gains = [env.unwrapped.gain for env in self.model.envs]
        assert self.runner.get_attr("gain") == self.runner.call("get_wrapper_attr", "gain") == gains
        assert self.runner.is_done() == self.model.is_done()
        assert len(self.runner.get_stats()) == len(gains)

    def save(self):
        self.saved = pickle.dumps(self.runner.state_dict()), list(self.model.log)

    def load(self):
        if self.draw(0, 2) == 0:
            self.runner.close()
            self.runner = self.start()
        self.runner.load_state_dict(pickle.loads(self.saved[0]))
        self.model = Model(self.entry, **self.layout, log=self.saved[1])

    def kill(self):
        """What a replacement collects depends on the workers. Its episodes do not, and neither does a checkpoint."""
        victim, plays = self.draw(0, 9), self.draw(0, 1) and not self.entry.remembers
        if pids := self.runner.pids if self.place["n_workers"] else []:
            os.kill(pids[victim % len(pids)], signal.SIGKILL)
        if plays:
            self.episodes()
        self.load()

    def fail(self):
        with pytest.raises(KeyError, match="a bug"):
            self.runner.rollout(failing, 2)
        self.load()


def run(seed, place, folder):
    program = Program(seed, place, folder)
    try:
        for _ in range(25):
            getattr(program, program.pick(*CALLS.split()))()
    finally:
        program.runner.close()
    for own, copied in program.held:
        assert_same(own, copied)
    return program.seen


@pytest.mark.parametrize("seed", range(int(os.environ.get("MPRUNNER_PROGRAMS", "24"))))
def test_any_sequence_of_calls(seed, tmp_path):
    places = [{"n_workers": seed % 2}, {"n_workers": 3, "start_method": "spawn" if seed % 23 == 22 else "fork"}]
    assert_same(*(run(seed, place, tmp_path / str(at)) for at, place in enumerate(places)))
