import gc
import json
import os
import shlex
import signal
import subprocess
import sys
import time
import zipfile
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
for command in ("", "collect", "eval", "info", "list", "combine", "replay", "bench", "connect", "keygen"):
    assert main([*command.split(), "--help"]) == 0
assert not {"numpy", "gymnasium", "torch", "minari"} & set(sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).count(b"Usage: mprunner") == 10


def test_one_command_installs_all_that_a_job_lacks(run, monkeypatch):
    with zipfile.ZipFile("ppo.zip", "w") as archive:
        archive.writestr("policy.pth", "")
    for module in ("h5py", "ale_py", "stable_baselines3", "onnxruntime"):
        monkeypatch.setitem(sys.modules, module, None)
    code, _, err = run("collect ALE/Pong-v5 --episodes 1 --dataset pong-v0 --policy ppo --accelerate")
    words = shlex.split(err.partition("Run: ")[2])
    assert (code, words[:2], err.count("pip install")) == (1, ["pip", "install"], 1)
    assert {"minari[hdf5]>=0.6", "ale-py>=0.12,<0.13", "stable-baselines3>=2.6", "onnxruntime>=1.32"} < set(words)
    assert not [word for word in words if "mprunner" in word or word.startswith(".")]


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
        "--env-kwargs length=2 reward=0.5",
        "--env-kwargs=length=2 reward=0.5",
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


def test_replay_draws_every_frame(run, user_env):
    run(f"collect {user_env} --episodes 2 --dataset chatty-v0 --info-key t --compression gzip")
    assert datasets.load("chatty-v0")[0].info["t"].tolist() == [1, 2, 3]
    assert run("replay chatty-v0 --episode -1 -o video.gif --json").data["matches"]
    with Image.open("video.gif") as gif:
        greys = [gif.seek(k) or gif.convert("L").getpixel((0, 0)) for k in range(gif.n_frames)]
    assert greys == [0, 60, 120, 180]
    assert "episode 0 matches" in run("replay chatty-v0 -o video.mp4").out
    assert imageio_ffmpeg.count_frames_and_secs("video.mp4")[0] == 4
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
    difference = json.loads(out)["difference"]
    assert difference["size"] == difference["stored"] - difference["found"] == pytest.approx(1e-3, rel=1e-3)
    assert err.startswith(f"error: episode 0 has another {field} at step {step}: off by up to 0.001, with ")


def test_replay_measures_images_without_wrapping_around(run, user_env):
    run(f"collect {user_env} --episodes 1 --dataset chatty-v0 --compression none")
    with h5py.File(next(Path().rglob("episodes-*.hdf5")), "r+") as shard:
        image = shard["episode_0/observations/image"]
        found, image[0] = int(image[0].min()), 255
    assert json.loads(run("replay chatty-v0 --json").out)["difference"] == {
        "size": 255 - found,
        "stored": 255,
        "found": found,
    }


def test_replay_shows_a_flag_that_differs(run, user_env):
    run(f"collect {user_env} --episodes 1 --dataset chatty-v0")
    assert "terminated at step 1: True where False is stored" in run("replay chatty-v0 --env-kwargs length=2").err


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
    assert run("combine theirs-v0 --dataset copy-v0").code == run("replay copy-v0").code == 0
    assert run(f"replay theirs-v0 --env {user_env} --env-kwargs reward=2").code == 1


def test_bench_prints_a_call_that_works(run):
    data = run("bench CartPole-v1 --runners 1,2 --envs-per-runner 1,4 --seconds 0.01 --json").data
    # A busy machine can make any env seem to wait, which adds layouts with threads.
    tried = [(one["n_runners"], one["envs_per_runner"], one["native"]) for one in data["layouts"] if not one["threads"]]
    assert tried == [(1, 1, False), (1, 4, False), (2, 1, False), (2, 4, False), (2, 1, True), (2, 4, True)]
    best = data["best"]
    assert best["steps_per_second"] == max(one["steps_per_second"] for one in data["layouts"])
    assert sum(best["time"].values()) == pytest.approx(1)
    with eval(best["call"]) as runner:
        assert runner.n_envs == best["n_runners"] * best["envs_per_runner"]


def test_bench_tries_threads_on_an_env_that_waits(run):
    Path("waiting.py").write_text(
        "import time, gymnasium as gym\n"
        "def make():\n"
        "    return gym.wrappers.TransformReward(gym.make('CartPole-v1'), lambda reward: time.sleep(0.001) or reward)"
    )
    data = run("bench waiting.py:make --runners 1 --envs-per-runner 4 --seconds 0.01 --json").data
    assert [(one["envs_per_runner"], one["threads"]) for one in data["layouts"]] == [(4, False), (4, True)]
    assert ("threads=True" in data["best"]["call"]) == data["best"]["threads"]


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
        ("collect CartPole-v1 --episodes 1 --dataset x", 1, "--dataset: expected (namespace/)name-vN"),
        ("eval Cartpole-v1", 1, "CartPole-v1"),
        ("eval Pong-v5", 1, "ALE/Pong-v5"),
        ("eval envs.py", 1, "envs.py:make_env"),
        ("eval json:nothing", 1, "ENV: json has no attribute 'nothing'"),
        ("eval CartPole-v1 --wrapper Nothing", 1, "--wrapper: gymnasium.wrappers has no attribute"),
        ("eval CartPole-v1 --wrapper 'TimeLimit(x)'", 1, "--wrapper: expected"),
        ("eval CartPole-v1 --wrapper TimeLimit", 1, "see --wrapper"),
        ("eval CartPole-v1 --video out.avi", 1, "video: expected a name"),
        *[
            (f"eval CartPole-v1 --episodes {count}", 2, "--episodes")
            for count in ("1.5", "1.000", "nan", "1e99", "1,5")
        ],
        ("eval missing:Env-v0", 1, "No module named 'missing'"),
        ("eval CartPole-v1 --env-kwargs '{size: 3}'", 2, "expected a dict"),
        ("eval CartPole-v1 --env-kwargs a=1,b=2", 2, "KEY=VALUE words"),
        ("eval CartPole-v1 --env-kwargs size=3", 1, "unexpected keyword argument 'size'"),
        ("eval CartPole-v1 --policy model.zip", 1, "there is no file 'model.zip'"),
        ("eval CartPole-v1 --policy agent.py", 1, "agent.py:policy"),
        ("eval CartPole-v1 --policy json:nothing", 1, "json has no attribute 'nothing'"),
        ("eval CartPole-v1 --policy json:loads", 1, "TypeError: the JSON object must be"),
        ("eval CartPole-v1 --vecnormalize stats.pkl", 1, "expected an SB3 .zip"),
        ("info missing-v0", 1, "no dataset 'missing-v0'"),
        ("replay missing-v0 -o video.avi", 1, ".mp4 or .gif"),
        ("bench CartPole-v1 --runners 1,x", 2, "expected counts"),
        ("bench CartPole-v1 --envs-per-runner 1,024", 2, "commas only between them"),
        ("bench CartPole-v1 --seconds inf", 2, "finite number above 0"),
        ("replay missing-v0 --fps nan", 2, "finite number above 0"),
        ("eval CartPole-v1 --wrapper 'ClipReward(0,1,000)'", 1, "--wrapper: expected"),
        ("eval CartPole-v1 --policy .", 1, "expected one SB3 .zip in the folder ., found none"),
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


MAKING = """
import gymnasium as gym

def make_env(limit=4, render_mode=None):
    return gym.make("CartPole-v1", limit, render_mode=render_mode)

class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward

gym.registry.pop("Short-v0", None)
gym.register("Short-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=3)
"""


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("envs.py:make_env", 4),
        ("--env-kwargs limit=2 envs:make_env", 2),
        ("'my folder/my envs.py:Short-v0' --wrapper 'my folder/my envs.py:Doubled'", 6),
        ("CartPole-v1 --wrapper 'TimeLimit(max_episode_steps=5)' --wrapper envs:Doubled --policy Random", 10),
        ("envs:make_env --wrapper 'ClipReward(2, inf)'", 8),
        ("envs:make_env --wrapper 'gymnasium.wrappers.ClipReward(0, 0.5)' --max-steps 2e0", 1),
    ],
)
def test_an_env_may_be_a_function_or_from_a_file_and_wrapped(run, line, expected):
    Path("my folder").mkdir()
    for file in ("envs.py", "my folder/my envs.py"):
        Path(file).write_text(MAKING)
    (scores,) = run(f"eval {line} --episodes 2 --json").data["policies"].values()
    run(f"collect {line} --episodes 2 --dataset wrapped-v0")
    gym.registry.pop("Short-v0", None)
    recorded = list(datasets.load("wrapped-v0"))
    assert [episode.reward.sum() for episode in recorded] == [expected] * 2
    assert scores["returns"] == list(map(len, recorded))  # the game's own score


def test_metadata_may_be_free_text(run):
    entries = "'note=[draft] lr=3e-4, seeds=5' version=1.10 ref_max_score=5e2 sizes=1,2 my-key=3j author=Zoë"
    assert run(f"{COLLECT} --steps 1e1 --compression GZIP --metadata 'First try, with a=1' {entries}").code == 0
    found = datasets.load("cartpole/random-v0").metadata
    expected = ["First try, with a=1", "[draft] lr=3e-4, seeds=5", "1.10", 500, "1,2", "3j"]
    assert [found[key] for key in ("description", "note", "version", "ref_max_score", "sizes", "my-key")] == expected


def test_a_folder_serves_for_an_id_and_resuming_needs_no_seed(run):
    assert run("collect CartPole-v1 --episodes 2 --seed 31337 --dataset ./here/poles-v0").code == 0
    Path("here/poles-v0").rename("my data")
    assert run("collect CartPole-v1 --episodes 3 --resume --dataset 'my data' --json").data["dataset"] == "poles-v0"
    with mprunner.MultiEpisodeRunner("CartPole-v1", n_workers=0) as runner:
        assert datasets.load("my data")[2].seed == list(runner.episodes("random", 3, seed=31337))[2].seed
    assert run("collect CartPole-v1 --episodes 1 --append --dataset 'my data' --json").data["episodes"] == 4
    assert run("replay 'my data' --episode 3 --json").data["matches"]


def test_list_and_combine(run):
    assert "no dataset" in run("list").out
    path = run(f"{COLLECT} --episodes 2 --json").data["path"]
    assert run(f"combine cartpole/random-v0 {path} --dataset both-v0 --metadata twice --json").data["episodes"] == 4
    Path("datasets/bad-v0/data").mkdir(parents=True)
    Path("datasets/bad-v0/data/metadata.json").write_text("{")
    listed = [(one["dataset"], one["env"], one["episodes"]) for one in run("list --json").data["datasets"]]
    assert listed == [("bad-v0", None, None), ("both-v0", "CartPole-v1", 4), ("cartpole/random-v0", "CartPole-v1", 2)]
    assert "unreadable" in run("list").out.splitlines()[1]


def test_eval_makes_a_video_of_each_policys_first_episode(run):
    Path("envs.py").write_text(MAKING + "\ndef left(obs):\n    return [0] * len(obs)")
    line = "eval envs.py:make_env --env-kwargs limit=500 --episodes 2 --policy random --policy envs.py:left --json"
    outcome = run(f"{line} --video out.mp4")
    gym.registry.pop("Short-v0")
    assert outcome.data["policies"] == run(line).data["policies"] and "warning" not in outcome.err
    for name, scores in outcome.data["policies"].items():
        assert imageio_ffmpeg.count_frames_and_secs(outcome.data["videos"][name])[0] == scores["lengths"][0] + 1


@pytest.mark.parametrize(
    ("body", "is_told"), [("int(obs[2] > 0)", True), ("0", True), ("x, v, a, w = obs", True), ("1 // 0", False)]
)
def test_a_policy_for_one_observation_is_told_of_batches(run, body, is_told):
    Path("one.py").write_text(f"def act(obs):\n    {body if '=' in body else 'return ' + body}")
    code, _, err = run("eval CartPole-v1 --policy one.py:act")
    assert (code, "gets a batch of observations of shape [envs, 4]" in err) == (1, is_told)


def test_a_file_that_builds_its_network_gives_the_same_episodes_on_any_runners(run):
    source = "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, obs): return torch.randn(len(obs), 1)\n"
    returns = []
    for runners in (1, 3):
        Path(f"agent{runners}.py").write_text(f"{source}policy = Net(3, 1)")
        line = f"eval Pendulum-v1 --policy agent{runners}.py:policy --episodes 4 --runners {runners} --json"
        returns += [scores["returns"] for scores in run(line).data["policies"].values()]
    assert returns[0] == returns[1]


def test_a_module_whose_class_lay_in_the_training_script(run):
    script = "import torch\nclass Agent(torch.nn.Linear): pass\ntorch.save(Agent(4, 2), 'whole.pt')"
    subprocess.run([sys.executable, "-c", script], check=True)
    code, _, err = run("eval CartPole-v1 --policy whole.pt")
    assert code == 1 and "defined in the script that saved it" in err
