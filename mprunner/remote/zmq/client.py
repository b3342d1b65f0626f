"""`RemoteEnvClient`: an env that dials in to a server and carries out its commands."""

from __future__ import annotations

import threading
from typing import Any, Self

from mprunner import arguments
from mprunner.envs import compatibility, make, wrappers
from mprunner.envs.agents import agents_in
from mprunner.errors import ClosedError
from mprunner.remote import addresses, carrier, wire
from mprunner.remote import credentials as credential_files
from mprunner.remote.errors import RefusedError
from mprunner.remote.zmq import infos, protocol
from mprunner.remote.zmq.dealer import Dealer
from mprunner.remote.zmq.protocol import CLOSED, RUNNING, RemoteStep
from mprunner.spaces.casting import as_reward, mismatch


class RemoteEnvClient:
    """Runs one env for a `RemoteEnvServer`, and closes the env at the end. This needs the extra `zmq`.

    Args:
        env: An env, a Gymnasium id, an `EnvSpec` or a function that makes an env.
        hostname: The server's name or address.
        port: The server's port.
        seed: The seed of the first reset.
        credentials: The path of the `client.json` from `make_credentials`, if the server has credentials.
        timeout: The seconds for which `connect` waits for a server to appear.
        heartbeat: The seconds between heartbeats. A server that is silent for five heartbeats counts as lost.

    Raises:
        TypeError: The env has several agents, or a space whose values cannot be sent without a pickle.
    """

    def __init__(
        self,
        env: Any,
        hostname: str,
        port: int,
        *,
        seed: int | None = None,
        credentials: credential_files.CredentialsFile | None = None,
        timeout: float = 60.0,
        heartbeat: float = 1.0,
    ) -> None:
        self._address = addresses.checked(hostname, port, lowest_port=1, name="hostname")
        self._seed = None if seed is None else arguments.integer("seed", seed, 0)
        self._keys = credential_files.load(credentials, "client", "zmq")
        self._timeout = arguments.positive("timeout", timeout)
        self._heartbeat = arguments.positive("heartbeat", heartbeat)
        is_made = wrappers.is_env(env)
        self.env = compatibility.adapt(env) if is_made else make.make(make.resolve(env, "env"))
        try:
            if agents_in(self.env.observation_space) is not None:
                raise TypeError("env: expected an env of one agent, found a multi-agent one, which cannot be remote")
            self._observations = carrier.Carrier(self.env.observation_space, "obs")
            self._actions = carrier.Carrier(self.env.action_space, "action")
        except Exception:
            if not is_made:
                self.env.close()
            raise
        finishers = (getattr(layer, "is_finish", None) for layer in wrappers.holders(env if is_made else self.env))
        self._is_finish = next(filter(callable, finishers), lambda: False)
        self.state = RUNNING
        self._dealer: Dealer | None = None
        self._env_open = True
        self._busy = threading.RLock()  # ZeroMQ sockets are for one thread at a time

    def connect(self) -> None:
        """Wait for the server, and send it the env's spaces. `run` calls this method if you have not.

        Raises:
            TimeoutError: No server appeared within `timeout` seconds.
            RefusedError: The handshake failed, as it does when the credentials do not match.
            ClosedError: The client has been closed.
        """
        with self._busy:
            if self.state == CLOSED:
                raise ClosedError("this RemoteEnvClient is closed; make a new one")
            if self._dealer is not None:
                return
            dealer = self._dealer = Dealer(*self._address, self._keys, self._heartbeat)
            try:
                if self.state == RUNNING and dealer.establish(self._timeout):
                    dealer.send(carrier.hello(self._observations, self._actions))
            except BaseException:
                self._dealer = None
                dealer.close()
                raise

    def run(self) -> None:
        """Send a first reset, and then carry out the server's commands until either end closes.

        The client also ends once the env's `is_finish()` is true, if the env has that method. An exception from the env
        is sent to the server, and raised here too.

        Raises:
            ConnectionError: The server was lost.
            RefusedError: The server turned this client away. The errors of `connect` apply too.
            TypeError: An entry of an info cannot be sent without a pickle.
        """
        with self._busy:
            try:
                self.connect()
                assert self._dealer is not None
                self._serve(self._dealer)
            finally:
                self.close()

    def resolve_command(self, command: str, data: Any = None) -> RemoteStep:
        """Carry out one command on the env, and return the answer as a `RemoteStep` without sending it.

        Args:
            command: "step", "reset" or "close".
            data: The action for "step", and a dict of keyword arguments or None for "reset".

        Raises:
            ValueError: The command is unknown.
        """
        if command == "step":
            obs, reward, terminated, truncated, info = self.env.step(data)
            reward = reward if type(reward) is float else as_reward(reward)
            return RemoteStep(obs, reward, bool(terminated), bool(truncated), info, False, self._state_now())
        if command == "reset":
            result = self.env.reset(**(data or {}))
            if not isinstance(result, tuple) or len(result) != 2:
                raise mismatch("reset", "(obs, info)", result)
            return RemoteStep(result[0], 0.0, False, False, result[1], True, self._state_now())
        arguments.choice("command", command, ("step", "reset", "close"))
        self.state = CLOSED
        self._close_env()
        return protocol.left()

    def close(self) -> None:
        """Leave the server and close the env. From another thread, this ends `run` after its current command."""
        self.state = CLOSED
        if (dealer := self._dealer) is not None:
            dealer.wake()
        with self._busy:
            dealer, self._dealer = self._dealer, None
            if dealer is not None:
                dealer.say_last(wire.pack(["close", CLOSED]))
                dealer.close()
            self._close_env()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _serve(self, dealer: Dealer) -> None:
        """Carry out and answer commands, beginning with a reset, until the env or the server ends."""
        command: tuple[str, Any] | None = ("reset", _keywords(self._seed, None))
        while command is not None and self.state == RUNNING:
            try:
                answer = self.resolve_command(*command)
                frames = self._write(command[0], answer)
            except Exception as error:
                dealer.say_last(protocol.report(error))
                raise
            if answer.state == CLOSED:
                return dealer.say_last(frames)
            dealer.send(frames)
            command = self._next_command(dealer)

    def _next_command(self, dealer: Dealer) -> tuple[str, Any] | None:
        """Wait for the next command and its data. Returns None once there will be no more."""
        while self.state == RUNNING and (message := dealer.receive()) is not None:
            if message[-1] == protocol.TORN:
                continue
            kind, fields, frames = wire.unpack(message)
            if kind == "step":
                return kind, self._actions.codec.rows(self._actions.read(frames, 1))[0]
            if kind == "reset" and len(fields) == 2:
                return kind, _keywords(*fields)
            if kind in ("end", "refused"):
                dealer.is_connected = False
                if kind == "end":
                    break
                raise RefusedError(f"the server refused this client: {wire.expect(kind, fields, str)[0]}")
            if kind == "sync":
                dealer.send(message)
            elif kind != "ping":
                return kind, None
        return None

    def _write(self, command: str, answer: RemoteStep) -> list[bytes]:
        """Return the message for an answer."""
        if command == "close":
            return wire.pack(["close", CLOSED])
        arrays: list[bytes] = []
        outcome = () if answer.first else answer[1:4]
        header = [command, answer.state, *outcome, infos.plain(answer.info, arrays)]
        return wire.pack(header, *arrays, *self._observations.write_one(answer.obs))

    def _state_now(self) -> str:
        if self._is_finish():
            self.state = CLOSED
        return self.state

    def _close_env(self) -> None:
        if self._env_open:
            self._env_open = False
            getattr(self.env, "close", lambda: None)()


def _keywords(seed: Any, options: Any) -> dict[str, Any]:
    return {name: value for name, value in (("seed", seed), ("options", options)) if value is not None}
