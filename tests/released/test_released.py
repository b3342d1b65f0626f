"""Programs written against commit 867291a keep working, and what it stored keeps opening."""

import concurrent.futures
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zmq

from mprunner import MultiEpisodeRunner, datasets
from mprunner.remote import RemoteEnvClient, RemoteEnvServer, StepServer
from mprunner.replay import ReplayBuffer
from tests.released import conversations, seeded, stored, zoo
from tests.released.digests import digest
from tests.released.surface import ADDED, APPENDED, WIDENED, surface

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be rebuilt from its spec")

FOLDER = Path(__file__).parent / "867291a"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
MESSAGES = json.loads((FOLDER / "messages.json").read_text())
ENV_MESSAGES = [(who, list(map(bytes.fromhex, frames))) for who, frames in MESSAGES["envs"]]
REQUESTS, REPLIES = (list(map(bytes.fromhex, MESSAGES[name])) for name in ("requests", "replies"))


def checkpoint(name):
    return torch.load(FOLDER / f"checkpoint-{name}.pt", weights_only=True)


def test_the_public_surface_is_the_released_one_with_the_listed_additions():
    released = json.loads((FOLDER / "surface.json").read_text())
    assert not ADDED.keys() & released.keys()
    assert surface() == released | ADDED | WIDENED | {name: released[name] + more for name, more in APPENDED.items()}


@pytest.mark.parametrize("name", seeded.PROGRAMS)
def test_a_seed_gives_the_released_data(name):
    assert {label: digest(result) for label, result in seeded.PROGRAMS[name](2)} == EXPECTED["seeded"][name]


@pytest.mark.parametrize("n_workers", [0, 3])
@pytest.mark.parametrize("name", ["noisy", "central recurrent", "unbatched agents", "unlike"])
def test_so_does_any_number_of_workers(name, n_workers):
    assert {label: digest(result) for label, result in seeded.PROGRAMS[name](n_workers)} == EXPECTED["seeded"][name]


@pytest.mark.parametrize("case", stored.CHECKPOINTS)
def test_a_checkpoint_goes_on(case):
    assert digest(stored.going_on(case, checkpoint(case), n_workers=1)) == EXPECTED["checkpoints"][case]


def test_a_mujoco_checkpoint_goes_on():
    with stored.pendulums() as runner:
        runner.load_state_dict(checkpoint("mujoco"))
        found = runner.rollout("random", 12).next_obs
    np.testing.assert_allclose(found, EXPECTED["checkpoints"]["mujoco"], atol=1e-9)  # last bits depend on the CPU


def test_pickled_results_open():
    results = pickle.loads((FOLDER / "results.pickle").read_bytes())
    assert {name: digest(result) for name, result in results.items()} == EXPECTED["results"]
    assert results["evaluation"].info == {}
    assert all(results[name][0].copy().reset_info == {} for name in ("histories", "episodes", "agents"))
    comparison, evaluation = results["comparison"], results["evaluation"]
    difference = comparison.differences["noisy", "random"]
    assert difference.mean == comparison["noisy"].mean - comparison["random"].mean
    assert evaluation.ci[0] < evaluation.mean == evaluation.returns.mean() < evaluation.ci[1]
    assert digest(results["lean"].copy().flat().next_obs) == digest(results["lean"].next_obs.reshape(-1, 6))


def test_a_replay_file_opens_and_its_runner_goes_on_filling_it():
    assert digest(stored.filling(checkpoint("replay"), ReplayBuffer.load(FOLDER / "replay.npz"))) == EXPECTED["replay"]


@pytest.mark.filterwarnings("error:resume")
def test_a_dataset_opens_and_resumes(tmp_path):
    shutil.copytree(FOLDER / "dice-v0", tmp_path / "dice-v0")
    assert list(map(digest, datasets.load("dice-v0", tmp_path))) == EXPECTED["dataset"][:3]
    assert list(map(digest, stored.recording(tmp_path, 8))) == EXPECTED["dataset"]


def test_saved_modules_open_and_act():
    modules = torch.load(FOLDER / "modules.pt", weights_only=False)
    assert modules["normed"].norm.mean.tolist() == [150, 200, 250, 300, 350, 400]
    with MultiEpisodeRunner(zoo.Dice, n_runners=1) as runner:
        for name in ("normed", "policy", "fast"):
            batch = runner.rollout(modules[name], 30)
            assert batch.action.tolist() == (batch.obs[..., 0] > 150).tolist()
        assert set(runner.rollout(modules["learner"], 30).action.flat) == {0, 1}


def test_a_learners_file_opens():
    learner = zoo.Learner()
    learner.load(FOLDER / "learner.pt")
    assert learner.net.bias.item() == 0.25
    assert learner.optimizer.state[learner.net.bias]["momentum_buffer"].item() == 1


def test_the_env_server_talks_to_a_released_client():
    with (
        conversations.zmq_socket(zmq.DEALER) as client,
        concurrent.futures.ThreadPoolExecutor(1) as threads,
        RemoteEnvServer(heartbeat=conversations.QUIET) as server,
    ):
        episodes = threads.submit(conversations.play_episodes, server)
        client.connect("tcp://{}:{}".format(*server.get_address_port()))
        for who, frames in ENV_MESSAGES:
            if who == "client":
                client.send_multipart(frames)
            else:
                assert client.recv_multipart() == frames
        assert digest(episodes.result()) == EXPECTED["messages"]["episodes"]


def test_the_env_client_talks_to_a_released_server():
    with (
        conversations.zmq_socket(zmq.ROUTER) as server,
        concurrent.futures.ThreadPoolExecutor(1) as threads,
        RemoteEnvClient(zoo.Mixed, "127.0.0.1", server.bind_to_random_port("tcp://127.0.0.1"), seed=1) as client,
    ):
        threads.submit(client.run)
        for who, frames in ENV_MESSAGES:
            if who == "client":
                name, *found = server.recv_multipart()
                assert found == frames
            else:
                server.send_multipart([name, *frames])


def test_the_step_server_talks_to_a_released_sender():
    with StepServer(conversations.new_buffer()) as server, conversations.grpc_channel(server) as channel:
        assert list(channel.stream_stream(conversations.STREAM)(iter(REQUESTS))) == REPLIES
    assert digest(server.buffer.sample(40)) == EXPECTED["messages"]["buffer"]


def test_the_step_sender_sends_what_the_released_one_did():
    requests, replies, _ = conversations.tap_steps()
    assert (requests[1:], replies) == (REQUESTS[1:], REPLIES)
    session = REQUESTS[0].index(b"\xc4\x10") + 2  # msgpack's mark of 16 bytes, which are random
    assert requests[0][:session] + requests[0][session + 16 :] == REQUESTS[0][:session] + REQUESTS[0][session + 16 :]
