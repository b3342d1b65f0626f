import numpy as np
import pettingzoo
import pytest
from gymnasium import spaces
from pettingzoo import ParallelEnv

from mprunner import EpisodeRunner, MultiEpisodeRunner
from tests.reference import assert_same, pick, stack


def speaker_listener():
    from mpe2 import simple_speaker_listener_v4

    return simple_speaker_listener_v4.parallel_env(max_cycles=7)


def knights():
    return pettingzoo.make("parallel", "butterfly/knights_archers_zombies-v11", spawn_delay=2, max_zombies=20)


def tictactoe():
    return pettingzoo.make("aec", "classic/tictactoe-v3")


class Shifts(ParallelEnv):
    """One agent works steps 0 to 1 and the other steps 1 to 3. Masks come in the info, and allow one action."""

    possible_agents = ("early", "late")

    def observation_space(self, agent):
        return spaces.Discrete(9)

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["early"]
        return self.report(self.agents)

    def report(self, agents):
        return dict.fromkeys(agents, self.t), {
            agent: {"action_mask": np.eye(5, dtype=np.int8)[self.t]} for agent in agents
        }

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        seen = ["early", "late"] if self.t <= 2 else ["late"]
        ended = {"early": self.t == 2, "late": False}, {"early": False, "late": self.t == 4}
        terminated, truncated = ({agent: flags[agent] for agent in seen} for flags in ended)
        self.agents = [agent for agent in seen if not (terminated[agent] or truncated[agent])]
        obs, infos = self.report(seen)
        return obs, {agent: float(action) for agent, action in actions.items()}, terminated, truncated, infos


def by_sum(modulus):
    return lambda obs: (np.abs(obs).reshape(len(obs), -1).sum(1) * 1000).astype(np.int64) % modulus


@pytest.mark.parametrize(
    ("make", "policy", "steps"),
    [(speaker_listener, {"speaker_0": by_sum(3), "listener_0": by_sum(5)}, 20), (knights, by_sum(6), 170)],
)
def test_equals_a_plain_parallel_loop(make, policy, steps):
    with MultiEpisodeRunner(make, n_runners=1, envs_per_runner=2) as runner:
        batch = runner.rollout(policy, steps)
    env = make()
    assert dict(runner.observation_space) == {agent: env.observation_space(agent) for agent in env.possible_agents}
    obs, ends = env.reset(seed=2)[0], 0
    for step in range(steps):
        assert [agent for agent in env.possible_agents if batch.alive[agent][step, 1]] == sorted(
            env.agents, key=env.possible_agents.index
        )
        actions = {a: (policy[a] if isinstance(policy, dict) else policy)(obs[a][None])[0] for a in env.agents}
        following, rewards, terminated, truncated, _ = env.step(actions)
        for agent in actions:
            found = [
                getattr(batch.agent(agent), name)[step, 1]
                for name in ("obs", "action", "next_obs", "reward", "terminated", "truncated")
            ]
            expected = [
                obs[agent],
                actions[agent],
                following[agent],
                np.float32(rewards[agent]),
                terminated[agent],
                truncated[agent],
            ]
            assert_same(found, expected)
        obs, ends = (following, ends) if env.agents else (env.reset()[0], ends + 1)
    assert ends == (batch.episode_envs == 1).sum() > 0


def test_equals_a_plain_loop_of_turns():
    def last_free(obs):
        return (obs["action_mask"] * (np.arange(9) * 4 % 9 + 1)).argmax(1)

    with MultiEpisodeRunner(tictactoe) as runner:
        episode = next(runner.episodes(last_free, 1))
        batch = runner.rollout("random", 60)
    env = tictactoe()
    env.reset(seed=episode.seed)
    for step in range(len(episode)):
        agent = env.agent_selection
        assert [name for name in env.agents if episode.alive[name][step]] == [agent]
        assert_same(pick(episode.obs[agent], step), env.observe(agent))
        env.step(last_free(stack(env.observation_space(agent), [env.observe(agent)]))[0])
        assert {name: episode.reward[name][step] for name in env.agents} == env.rewards
        assert {name: episode.terminated[name][step] for name in env.agents} == env.terminations
    assert all(env.terminations.values())
    for name, alive in batch.alive.items():
        assert np.take_along_axis(batch.obs[name]["action_mask"], batch.action[name][..., None], -1)[alive].all()


class Recurrent:
    def initial_state(self, count):
        return np.zeros((2, count))

    def __call__(self, obs, state):
        sizes = np.full(len(obs["observation"]), len(obs["observation"]))
        return {"action": obs["action_mask"].argmax(1), "acted": state[0], "batch": sizes, "state": state + 1}


@pytest.mark.parametrize("inference", ["local", "central"])
def test_agents_join_late_and_leave_early(inference):
    with MultiEpisodeRunner(Shifts, n_runners=1, envs_per_runner=3, inference=inference) as runner:
        batch = runner.rollout(Recurrent(), 5)
        runner.reset()
        mixed = runner.rollout({"early": Recurrent(), "late": "random"}, 4)

    def rows(field):
        return [field[agent][:, 0].astype(int).tolist() for agent in ("early", "late")]

    assert rows(batch.alive) == rows(batch.valid) == [[1, 1, 0, 0, 1], [0, 1, 1, 1, 0]]
    assert rows(batch.first) == [[1, 0, 0, 0, 1], [0, 1, 0, 0, 0]]
    assert rows(batch.terminated) == [[0, 1, 0, 0, 0], [0] * 5]
    assert rows(batch.truncated) == [[0] * 5, [0, 0, 0, 1, 0]]
    assert rows(batch.reward) == [[0, 1, 0, 0, 0], [0, 1, 2, 3, 0]]
    assert rows(mixed.reward) == [[0, 1, 0, 0], [0, 1, 2, 3]]
    assert rows({agent: extras["acted"] for agent, extras in batch.extras.items()}) == [
        [0, 1, 0, 0, 0],
        [0, 0, 1, 2, 0],
    ]
    assert batch.agent("late").extras["batch"][:, 0].tolist() == [0, 6, 3, 3, 0]
    assert batch.episode_returns.tolist() == [7] * 3


def test_collect_merge_and_evaluate_by_agent():
    with MultiEpisodeRunner(Shifts, max_steps=3) as runner:
        histories = runner.collect("random", store=True)
        assert runner.evaluate({"early": "random", "late": Recurrent()}, 2).mean == 4
        with pytest.raises(ValueError, match=r"each of the agents \['early', 'late'\]"):
            runner.rollout({"early": "random"}, 1)
    for sources in (histories, histories[::-1]):
        merged = EpisodeRunner.merge_histories(runner.observation_space, runner.action_space, *sources)
        assert merged.truncated["late"].tolist() == [[False], [False], [True]] * 2
        assert merged.done["early"].tolist() == [[0], [1], [0]] * 2
        assert merged.action["late"].shape == merged.alive["late"].shape == (6, 1)
