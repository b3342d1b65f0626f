import json
import shutil
import stat

import grpc
import pytest
from gymnasium import spaces

from mprunner.cli import main
from mprunner.remote import RefusedError, RemoteEnvServer, SendError, StepSender, StepServer, addresses, credentials
from mprunner.remote.grpc import protos
from mprunner.remote.zmq import router
from mprunner.replay import ReplayBuffer
from tests.envs import Counting, cycle

HOST = "127.0.0.1"


def small_buffer():
    return ReplayBuffer(10, spaces.Discrete(9), spaces.Discrete(9))


def mixed(folder, keys, other_keys, extra, *names):
    """A client's file with some of another's secrets."""
    own, other = (json.loads((source / "client.json").read_text()) for source in (keys, other_keys))
    own[extra] |= {name: other[extra][name] for name in names}
    (folder / "mixed.json").write_text(json.dumps(own))
    return folder / "mixed.json"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "*", "192.0.2.1", "localhost.example"])
def test_another_address_is_refused_before_any_bind(host, monkeypatch):
    for owner, name in ((StepServer, "_bind"), (router.Router, "__init__")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("went on to bind"))
    with pytest.raises(ValueError, match=r"mprunner keygen.*insecure=True"):
        StepServer(small_buffer(), host)
    with pytest.raises(ValueError, match=r"mprunner keygen.*insecure=True"):
        RemoteEnvServer(host, insecure="no")
    assert addresses.to_listen_on(host, 1, None, True) == addresses.to_listen_on(host, 1, "file", False) == (host, 1)


def test_both_servers_listen_on_loopback(server):
    with StepServer(small_buffer()) as steps:
        assert steps.host == server.get_address_port()[0] == HOST


def test_grpc_admits_only_the_certificate_and_token(keys, other_keys, tmp_path):
    def send(file, patience=60):
        with StepSender(HOST, server.port, 0, credentials=file, patience=patience) as sender:
            sender.collect(1, 1, 1, True)

    buffer = small_buffer()
    with StepServer(buffer, credentials=keys / "server.json") as server:
        with pytest.raises(SendError, match=r"UNAUTHENTICATED.*token"):
            send(mixed(tmp_path, keys, other_keys, "grpc", "token"))
        with pytest.raises(SendError, match="CERTIFICATE_VERIFY_FAILED"):
            send(other_keys / "client.json")
        with pytest.raises(SendError, match="same credentials"):
            send(None, patience=1)
        trust = grpc.ssl_channel_credentials(credentials.load(keys / "client.json", "client", "grpc")["certificate"])
        options = [("grpc.enable_http_proxy", 0), ("grpc.ssl_target_name_override", credentials.TLS_NAME)]
        with grpc.secure_channel(f"{HOST}:{server.port}", trust, options) as channel:  # noqa: SIM117
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                channel.unary_unary(protos.SEND)(b"")
        assert len(buffer) == 0
        send(keys / "client.json")
    assert len(buffer) == 1


def test_zeromq_admits_only_the_client_key(keys, other_keys, tmp_path, dial):
    stranger = mixed(tmp_path, keys, other_keys, "zmq", "client_public", "client_secret")
    with RemoteEnvServer(credentials=keys / "server.json") as server:
        for file in (None, other_keys / "client.json", stranger):
            with pytest.raises(RefusedError, match="credentials"):
                dial(server, Counting(), credentials=file)
        assert server.collect_async(0) == {}
        dial(server, Counting(), credentials=keys / "client.json")
        assert len(next(server.episodes(cycle, 1, timeout=60))) == 3


def test_a_client_with_credentials_refuses_a_server_without(keys, server, dial):
    with pytest.raises(RefusedError):
        dial(server, Counting(), credentials=keys / "client.json")
    with StepServer(small_buffer()) as plain, pytest.raises(SendError):  # noqa: SIM117
        with StepSender(HOST, plain.port, 0, credentials=keys / "client.json", patience=0.5) as sender:
            sender.collect(1, 1, 1, True)
    assert len(plain.buffer) == 0


def test_the_wrong_file_is_named(keys, tmp_path):
    with pytest.raises(ValueError, match=r"expected the server\.json.*a client's file"):
        RemoteEnvServer(credentials=keys / "client.json")
    shutil.copy(__file__, tmp_path / "server.json")
    with pytest.raises(ValueError, match="something else"):
        StepServer(small_buffer(), credentials=tmp_path / "server.json")


def test_keygen_writes_private_files_and_replaces_none(tmp_path, capsys):
    folder = tmp_path / "new" / "keys"
    assert main(["keygen", str(folder)]) == 0 and "grpc and zmq" in capsys.readouterr().out
    before = {path.name: path.read_text() for path in folder.iterdir()}
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert "PRIVATE KEY" not in before["client.json"] and "server_secret" not in before["client.json"]
    assert main(["keygen", str(folder)]) == 1 and "exists" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in folder.iterdir()} == before


def test_connect_explains_what_went_wrong(silent_port, capsys):
    for arguments, expected in [
        (["CartPole-v1", HOST], "HOST:PORT"),
        (["CartPol-v1", f"{HOST}:{silent_port}"], "CartPole-v1"),
        (["CartPole-v1", f"{HOST}:{silent_port}", "--timeout", "0.01"], "found no server"),
    ]:
        assert main(["connect", *arguments]) and expected in capsys.readouterr().err
