"""Stored datasets hold the digest of their policy's weights, so its value must never change."""

import hashlib

import numpy as np
import pytest

from mprunner import MultiEpisodeRunner, Policy
from mprunner.datasets.resuming import weights_digest
from tests.envs import Counting


def act(obs, **weights):
    return [0]


def digest(*arrays):
    padded = b"".join(one + bytes(-len(one) % 64) for one in arrays)
    return "digest " + hashlib.blake2b(padded, digest_size=8).hexdigest()


def test_arrays_count_once_and_in_the_order_of_their_memory():
    table = np.arange(6, dtype=np.uint8).reshape(2, 3)
    unread = np.empty(0), np.array([None])
    policy = Policy(act, table=table, again=table, turned=table.T, strided=table[:, ::2], unread=unread, epsilon=0.1)
    expected = digest(bytes(range(6)), bytes(range(6)), bytes([0, 2, 3, 5]))
    with MultiEpisodeRunner(Counting, n_workers=0) as runner:
        assert weights_digest(policy) == weights_digest(runner.publish(policy)) == expected


@pytest.mark.needs_extras
def test_a_tensor_counts_from_its_first_element_to_its_last():
    import torch

    network = torch.nn.Linear(2, 1)
    network.weight.data, network.bias.data = torch.tensor([[1.0, 2.0]]), torch.tensor([3.0])
    policy = Policy(act, network=network, strided=torch.arange(9, dtype=torch.uint8)[1::3])
    assert weights_digest(policy) == digest(np.float32([1, 2]).tobytes(), np.float32(3).tobytes(), bytes(range(1, 8)))
