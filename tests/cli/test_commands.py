import gc
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import h5py
import imageio_ffmpeg
import minari
import numpy as np
import pytest
from PIL import Image

import mprunner
from mprunner import cli, datasets

COLLECT = "collect CartPole-v1 --dataset cartpole/random-v0"
USER_ENV = """
import os
import gymnasium as gym
import numpy as np

class Chatty(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    observation_space = gym.spaces.Dict(image=gym.spaces.Box(0, 255, (33, 35, 3), np.uint8), text=gym.spaces.Text(9))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=3, reward=1.0, render_mode=None):
        print("hello")
        os.write(1, b"hello from C")
        self.length, self.reward, self.render_mode = length, float(reward), render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {"t": 0}

    def step(self, action):
        self.t += 1
        return self.observe(), self.reward, self.t == self.length, False, {"t": self.t}

    def observe(self):
        return {"image": self.np_random.integers(256, size=(33, 35, 3), dtype=np.uint8), "text": f"step{self.t}"}

    def render(self):
        return np.full((33, 35, 3), 60 * self.t, np.uint8)

gym.registry.pop("Chatty-v0", None)
gym.register("Chatty-v0", "user_env:Chatty", disable_env_checker=True)
"""


@pytest.fixture
def user_env(run):
    Path("user_env.py").write_text(USER_ENV)
    yield "user_env:Chatty-v0"
    gym.registry.pop("Chatty-v0", None)


def test_public_names():
    assert cli.__all__ == ["main"]


def test_help_imports_nothing_heavy():
    script = """
import sys
from mprunner.cli import main
for command in ("", "collect", "eval", "info", "replay", "bench", "connect", "keygen"):
    assert main([*command.split(), "--help"]) == 0
assert not {"numpy", "gymnasium", "torch", "minari"} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).count(b"Usage: mprunner") == 8


def test_without_click_the_install_command_is_given(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "click", None)
    code, _, err = run("--help")
    assert code == 1 and 'pip install ".[cli]"' in err


def test_version(run):
    assert run("--version").out == f"mprunner {mprunner.__version__}\n"


def test_collect_stores_what_the_library_would_and_resumes(run):
    assert "cartpole/random-v0: 3 episodes" in run(f"{COLLECT} --episodes 3 --seed 4 --metadata author=Lab").out
    data = run(f"{COLLECT} --episodes 5 --seed 4 --resume --runners 1 --json").data
    with mprunner.MultiEpisodeRunner("CartPole-v1") as runner:
        expected = [episode.obs.tolist() for episode in runner.episodes("random", 5, seed=4)]
    stored = minari.load_dataset("cartpole/random-v0")
    assert [episode.observations.tolist() for episode in stored] == expected
    assert (data["episodes"], data["steps"]) == (5, stored.total_steps)
    assert stored.storage.metadata["author"] == {"Lab"}


def test_ctrl_c_keeps_what_was_collected(run):
    command = [sys.executable, "-m", "mprunner", *COLLECT.split(), "--episodes", "1000000"]
    metadata = Path("datasets/cartpole/random-v0/data/metadata.json")
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not (metadata.exists() and json.loads(metadata.read_text())["total_episodes"]):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        err = process.communicate()[1]
    count = len(datasets.load("cartpole/random-v0"))
    assert (process.returncode, err.strip()) == (
        130,
        f"interrupted ({count} episodes of 'cartpole/random-v0' are committed)",
    )


@pytest.mark.parametrize(
    "kwargs",
    [
        """--env-kwargs '{"length": 2, "reward": 0.5}'""",
        """--env-kwargs "{'length': 2, 'reward': .5, 'render_mode': None}" """,
        "--env-kwargs length=2 --env-kwargs reward=5e-1",
        "--env-kwargs max_episode_steps=2 --env-kwargs reward=0.5",
    ],
)
def test_a_users_env_takes_kwargs_and_its_prints_stay_out_of_the_json(run, user_env, kwargs):
    assert run(f"eval {user_env} {kwargs} --episodes 2 --json").data["policies"]["random"]["returns"] == [1, 1]


def test_json_has_no_nan(run, user_env):
    assert (
        run(f"eval {user_env} --env-kwargs reward=nan --episodes 1 --json").data["policies"]["random"]["mean"] is None
    )


def test_info_summarises_and_plots(run):
    run(f"{COLLECT} --steps 300 --root elsewhere")
    returns = [episode.reward.sum() for episode in datasets.load("cartpole/random-v0", "elsewhere")]
    data = run("info cartpole/random-v0 --root elsewhere --json --plot returns.png").data
    assert (data["env"], data["episodes"], data["complete"]) == ("CartPole-v1", len(returns), True)
    assert (data["return"]["mean"], data["return"]["max"]) == (np.mean(returns), max(returns))
    with Image.open("returns.png") as plot:
        assert len(plot.getcolors(1 << 24)) > 2
    bars = run("info cartpole/random-v0 --root elsewhere").out.split("\n\n")[1].splitlines()[1:]
    assert sum(int(bar.split()[3]) for bar in bars) == len(returns)


def test_info_when_all_returns_are_equal(run):
    run(f"{COLLECT} --episodes 2 --max-steps 3")
    assert "3 to 3  2" in run("info cartpole/random-v0").out


def test_replay_films_every_frame(run, user_env):
    run(f"collect {user_env} --episodes 2 --dataset chatty-v0 --info-key t --compression gzip")
    assert datasets.load("chatty-v0")[0].info["t"].tolist() == [1, 2, 3]
    assert run("replay chatty-v0 --episode -1 -o film.gif --json").data["matches"]
    with Image.open("film.gif") as gif:
        greys = [gif.seek(k) or gif.convert("L").getpixel((0, 0)) for k in range(gif.n_frames)]
    assert greys == [0, 60, 120, 180]
    assert "episode 0 matches" in run("replay chatty-v0 -o film.mp4").out
    assert imageio_ffmpeg.count_frames_and_secs("film.mp4")[0] == 4
    assert not list(Path().glob(".partial*"))


@pytest.mark.parametrize(
    ("array", "row", "step", "field"),
    [("observations", 0, 0, "obs"), ("observations", 4, 3, "next_obs"), ("rewards", 2, 2, "reward")],
)
def test_replay_names_the_first_mismatch(run, array, row, step, field):
    run(f"{COLLECT} --episodes 1")
    assert run("replay cartpole/random-v0").code == 0
    with h5py.File(next(Path().rglob("episodes-*.hdf5")), "r+") as shard:
        shard[f"episode_0/{array}"][row] += 1e-3
    code, out, err = run("replay cartpole/random-v0 --json")
    assert (code, json.loads(out)["mismatch"]) == (1, {"step": step, "field": field})
    assert err == f"error: episode 0 has another {field} at step {step}\n"


@pytest.mark.filterwarnings("ignore::UserWarning:minari", "ignore:Implicitly cleaning up:ResourceWarning")
def test_replay_of_minaris_own_jpeg_dataset(run, user_env):
    sys.path.insert(0, os.getcwd())
    with minari.DataCollector(gym.make(user_env)) as env:
        env.reset()
        env.step(0)
        env.create_dataset("theirs-v0")
    del env
    gc.collect()  # the collector leaves its temporary folders to finalizers
    assert run("replay theirs-v0 --json").data["matches"]
    assert run(f"replay theirs-v0 --env {user_env} --env-kwargs reward=2").code == 1


def test_bench_prints_a_call_that_works(run):
    data = run("bench CartPole-v1 --runners 1,2 --envs-per-runner 1,4 --seconds 0.01 --json").data
    tried = [(one["n_runners"], one["envs_per_runner"], one["native"]) for one in data["layouts"]]
    assert tried == [(1, 1, False), (1, 4, False), (2, 1, False), (2, 4, False), (2, 1, True), (2, 4, True)]
    best = data["best"]
    assert best["steps_per_second"] == max(one["steps_per_second"] for one in data["layouts"])
    assert sum(best["time"].values()) == pytest.approx(1)
    with eval(best["call"]) as runner:
        assert runner.n_envs == best["n_runners"] * best["envs_per_runner"]


def test_bench_leaves_out_a_native_env_that_observes_something_else(run):
    code, out, err = run("bench ALE/Pong-v5 --runners 1 --envs-per-runner 1 --seconds 0.01")
    assert code == 0 and "native" not in out
    assert "left out 1 x 1 native: its observations differ" in err


def test_bench_goes_on_without_layouts_that_fail(run):
    Path("single.py").write_text("def act(obs):\n    return [[0.0]]")
    code, out, err = run("bench Pendulum-v1 --env-kwargs g=3 --policy single:act --runners 1 --seconds 0.01")
    assert code == 0 and err.startswith("warning: left out 1 x 4")
    assert "(lambda: gymnasium.make('Pendulum-v1', g=3), n_runners=1, envs_per_runner=1)" in out


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("colect", 2, "No such command"),
        (COLLECT, 2, "either --episodes or --steps"),
        (f"{COLLECT} --episodes 0", 2, "--episodes"),
        ("collect CartPole-v1 --episodes 1 --dataset x", 1, "name-vN"),
        ("eval Cartpole-v1", 1, "CartPole-v1"),
        ("eval missing:Env-v0", 1, "No module named 'missing'"),
        ("eval CartPole-v1 --env-kwargs '{size: 3}'", 2, "expected a dict"),
        ("eval CartPole-v1 --env-kwargs a=1,b=2", 2, "one KEY=VALUE per option"),
        ("eval CartPole-v1 --env-kwargs size=3", 1, "unexpected keyword argument 'size'"),
        ("eval CartPole-v1 --policy model.zip", 1, "there is no file 'model.zip'"),
        ("eval CartPole-v1 --policy agent.py", 1, "agent.py:policy"),
        ("eval CartPole-v1 --policy json:nothing", 1, "json has no attribute 'nothing'"),
        ("eval CartPole-v1 --policy json:loads", 1, "TypeError: the JSON object must be"),
        ("eval CartPole-v1 --vecnormalize stats.pkl", 1, "expected an SB3 .zip"),
        ("info missing-v0", 1, "no dataset 'missing-v0'"),
        ("replay missing-v0 -o film.avi", 1, ".mp4 or .gif"),
        ("bench CartPole-v1 --runners 1,x", 2, "expected counts"),
    ],
)
def test_an_error_is_one_line(run, line, code, message):
    outcome = run(line)
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (code, "", 1)
    assert outcome.err.startswith("error: ") and message in outcome.err


def test_traceback_on_request(run):
    assert "Traceback (most recent call last)" in run("--traceback eval CartPole-v1 --policy json:loads").err


LEANING = """import torch

class Leaning(torch.nn.Module):
    def forward(self, obs):
        return (obs[:, 2] + obs[:, 3] > 0).long()

class Asking(Leaning):
    def forward(self, obs):
        return torch.tensor([int(row[2] > 0) for row in obs])
"""


def test_accelerate(run):
    Path("leaning.py").write_text(LEANING)
    scores = "eval CartPole-v1 --policy leaning.py:Leaning --policy random --episodes 4 --max-steps 80 --json"
    assert run(f"{scores} --accelerate").data == run(scores).data
    assert (
        "3 episodes, 60 steps"
        in run(f"{COLLECT} --policy leaning.py:Leaning --accelerate --episodes 3 --max-steps 20").out
    )
    code, _, err = run("eval CartPole-v1 --policy leaning.py:Asking --accelerate")
    assert code == 1 and "leaning.py:9" in err
    bench = "bench Acrobot-v1 --runners 1 --envs-per-runner 2 --seconds 0.01 --policy leaning.py"
    data = run(f"{bench}:Leaning --json").data
    assert data["accelerated"]["gain"] == data["accelerated"]["steps_per_second"] / data["best"]["steps_per_second"]
    assert "accelerate cannot help yet" in (out := run(f"{bench}:Asking").out) and "leaning.py:9" in out
