import json
import os
import subprocess
import sys

import grpc
import numpy as np
import pytest
from gymnasium import spaces

from mprunner.remote import SendError, StepData, StepSender, StepServer
from mprunner.remote.grpc import kiox_format, protos
from mprunner.replay import ReplayBuffer

HOST = "127.0.0.1"
FLAGS = [(False, False), (True, True), (False, False), (False, True), (True, False)]
OBS = spaces.Tuple([spaces.Box(0, 9, (2, 2), np.uint8), spaces.Box(-9, 0, (1,), np.int64), spaces.Box(0, 9, (1,))])


def kiox(*args):
    environment = os.environ | {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    command = [sys.executable, os.path.join(os.path.dirname(__file__), "kiox_peer.py"), *args]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def test_kioxs_sender_fills_our_buffer():
    buffer = ReplayBuffer(10, OBS, spaces.Discrete(3))
    with StepServer(buffer) as server, kiox(json.dumps([server.port, FLAGS])) as process:
        assert process.wait() == 0
    batch = buffer.sample(200)
    columns = (batch.obs[0][:, 1, 1], batch.obs[1][:, 0], batch.action, batch.reward, batch.next_obs[2][:, 0])
    assert len(buffer) == 4
    assert set(zip(*columns, batch.terminated, strict=True)) == {
        (1, -1, 1, 0.5, 0.5, False),
        (2, -2, 2, 1.0, 0.0, True),
        (3, -3, 0, 1.5, 1.0, False),
        (5, -5, 2, 2.5, 0.0, True),
    }


def test_our_sender_fills_kioxs_buffer():
    with kiox() as process:
        port = int(process.stdout.readline())
        with StepSender(HOST, port, 3) as sender:
            for number, flags in enumerate(FLAGS, 1):
                obs = (np.array([[number]], np.uint8), np.array([-number]), np.array([number / 4]))
                sender.collect(obs, number % 3, number / 2, *flags)
        with pytest.raises(SendError, match="kiox server takes"), StepSender(HOST, port, 4) as sender:
            sender.collect({"a": 1}, 0, 0, False)
        transitions = json.loads(process.communicate()[0])
    assert transitions[0] == {
        "observation": [["uint8", [[1]]], ["int32", [-1]], ["float32", [0.25]]],
        "action": ["float32", [1.0]],
        "reward": ["float32", [0.5]],
        "next_observation": [["uint8", [[2]]], ["int32", [-2]], ["float32", [0.5]]],
        "terminal": 0.0,
        "duration": 1,
    }
    pairs = [(t["observation"][1][1][0], t["next_observation"][1][1][0], t["terminal"]) for t in transitions]
    assert pairs == [(-1, -2, 0), (-2, 0, 1), (-3, -4, 0), (-5, 0, 1)]


def test_a_bad_step_is_refused_in_the_replys_status():
    def step(obs=(0.0, 0.0), action=1, rollout_id=0):
        return kiox_format.write(StepData(np.array(obs), action, 0.0, 1.0, True), rollout_id)

    buffer = ReplayBuffer(10, spaces.Box(0, 1, (2,)), spaces.Discrete(3))
    with StepServer(buffer) as server:  # noqa: SIM117
        with grpc.insecure_channel(f"{HOST}:{server.port}", [("grpc.enable_http_proxy", 0)]) as channel:
            send = channel.unary_unary(protos.SEND, None, protos.StepReply.FromString)
            assert "rollout_id" in send(step(rollout_id=-1)).status
            assert "expected shape (2,)" in send(step(obs=[0.0] * 3)).status
            assert "0.5" in send(step(action=0.5)).status
            assert "StepProto" in send(b"\xff").status
            assert "expected 1 arrays" in send(b"").status
            assert len(buffer) == 0
            assert send(step()).status == "success"
    assert len(buffer) == 1
