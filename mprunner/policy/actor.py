"""Actors, which give the stepping loop its actions. `inference.client` has the actor that asks the parent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from mprunner.envs.agents import MASK
from mprunner.envs.inputs import INPUTS, Observed, Source, nested
from mprunner.policy.caller import BoundGraph, Caller
from mprunner.policy.hidden import HiddenState
from mprunner.policy.hints import blame_policy
from mprunner.policy.outputs import Decisions, OutputForm
from mprunner.policy.plans import Plans
from mprunner.shm import Columns
from mprunner.spaces.codec import Codec


class Actor(Protocol):
    """Chooses the actions of a batch of envs. Call `bind`, then `act` on each step, and then `unbind`."""

    sources: tuple[Source, ...]  # what it needs beside the observations

    def bind(self, observed: Observed, decisions: Decisions) -> None:
        """Begin a run of steps, in which the actor reads `observed` and writes `decisions`."""

    def act(self, t: int) -> None:
        """Choose actions for the present observations, and write row `t` of the actions and extras."""

    def unbind(self) -> None:
        """End the run of steps, and drop the references to its columns."""


class RandomActor:
    """Samples actions, and ignores the observations."""

    def __init__(self, sample: Callable[..., list[np.ndarray]], masked: Codec | None = None) -> None:
        """Act through `sample`, which returns the columns of a batch of random actions.

        To obey action masks, pass the actions' codec as `masked`. `sample` is then called with a batch of masks.
        """
        self.sources: tuple[Source, ...] = () if masked is None else (Source(MASK),)
        self._sample, self._masked = sample, masked

    def bind(self, observed: Observed, decisions: Decisions) -> None:
        self._observed, self._action = observed, decisions.action

    def act(self, t: int) -> None:
        observed = self._observed
        if observed.gather is not None:
            observed.gather(t)
        if self._masked is None:
            action = self._sample()
        else:
            action = self._sample(nested(observed.inputs, (INPUTS,), self._masked)[MASK])
        for number, column in enumerate(self._action):
            column[t] = action[number]

    def unbind(self) -> None:
        pass


class PolicyActor:
    """Calls a policy in this process on batches of envs, and keeps each env's recurrent state and planned actions."""

    _caller: Caller  # from `use` to `end`
    _observed: Observed  # from `bind` to `unbind`, like the next three
    _decisions: Decisions
    _columns: list[np.ndarray]  # as `_form` numbers them
    _decide: Callable[[int], Any]  # writes a row, and returns the new state

    def __init__(self, count: int, name: str) -> None:
        """Make an actor for `count` envs. `name` describes these envs in a note on the policy's exceptions."""
        self.hidden = HiddenState(count)
        self.plans: Plans | None = None  # while its policy has chunks
        self.sources: tuple[Source, ...] = ()
        self._name = name
        self._form: OutputForm | None = None
        self._is_recurrent = False
        self._may_bind_graph = False

    def use(self, caller: Caller, starting: Any) -> None:
        """Act with the policy of `caller` until `end`. The envs in `starting` get the policy's initial state."""
        self._caller, self.sources = caller, caller.sources
        self._is_recurrent = caller.initial_state is not None
        if self._form is not None and self._form.reader is not caller.reader:
            self._form = None
        caller.begin()
        if self._is_recurrent:
            self.hidden.begin(caller, starting)
        elif self.hidden.nesting is not None:
            self.hidden.forget()
        if caller.chunks is None:
            self.plans = None
        elif self.plans is None or self.plans.length != caller.chunks:
            self.plans = Plans(self.hidden.count, caller.chunks)

    def forget(self) -> None:
        """Drop the last policy's recurrent state and plans, because another kind of actor takes over."""
        self.hidden.forget()
        self.plans = None

    def saved_plans(self) -> dict[str, Any] | None:
        return None if self.plans is None else self.plans.state()

    def end(self) -> None:
        """Drop the call's policy, whose weights may be large, and make its recurrent state private."""
        self.unbind()
        self._caller = None  # type: ignore[assignment]
        if self.hidden.nesting is not None:
            self.hidden.settle()

    def bind(self, observed: Observed, decisions: Decisions) -> None:
        self._observed, self._decisions = observed, decisions
        self._columns = [] if self._form is None else decisions.lay_out(self._form.extras)
        self._decide, self._may_bind_graph = self._call_policy, self._caller.graph is not None
        graph = self._caller.bound_graph
        if graph is not None and graph.form is self._form and graph.repeat.is_ready():
            self._decide = self._deciding_by(graph, observed, self._columns)
        if self.plans is not None:
            self._decide = self._follow_plans

    def unbind(self) -> None:
        self._observed = self._decisions = self._columns = self._decide = None  # type: ignore[assignment]

    def act(self, t: int) -> None:
        observed = self._observed
        if observed.gather is not None:
            observed.gather(t)
        try:
            if not self._is_recurrent or self.plans is not None:
                self._decide(t)
                return
            hidden = self.hidden
            if len(observed.starting):
                hidden.start_over(self._caller, observed.starting)
            kept = hidden.rows(observed.idle) if len(observed.idle) else None
            hidden.take(self._decide(t))
            if kept is not None:
                hidden.write(observed.idle, kept)
        except Exception as error:
            blame_policy(error, self._name)
            raise

    def _call_policy(self, t: int) -> Any:
        """Call the policy, store its output in row `t`, and return its new recurrent state.

        Another thread may stop the runner, and so call `unbind`, while the policy runs. The attributes that `unbind`
        clears are therefore read first.
        """
        caller, form = self._caller, self._form
        observed, decisions, columns = self._observed, self._decisions, self._columns
        output = caller.call(observed.obs, (self.hidden.value(),) if self._is_recurrent else (), observed.inputs)
        if form is None or not form.store(output, columns, t):
            return self._store_in_full(output, decisions, t)
        state = None if form.state_key is None else output[form.state_key]
        if self._may_bind_graph:
            self._may_bind_graph = False
            repeat = caller.graph.repeat([*observed.obs, *self.hidden.values(), *observed.inputs.values()])
            if repeat is not None and (answer := form.arrays_in(output)) is not None:
                caller.bound_graph = BoundGraph(repeat, form, answer, state, _kinds_of(observed.inputs))
                self._decide = self._deciding_by(caller.bound_graph, observed, columns)
        return state

    def _follow_plans(self, t: int) -> None:
        """Ask the policy about the envs that need a plan, and store each env's next action in row `t`."""
        caller, plans, hidden = self._caller, self.plans, self.hidden
        observed, decisions = self._observed, self._decisions
        assert plans is not None
        if len(observed.starting):
            plans.drop(observed.starting)
            if self._is_recurrent:
                hidden.start_over(caller, observed.starting)
        if len(envs := plans.needing_one(observed.idle, observed.done)):
            caller.pad_to(hidden.count, hidden.axes())
            obs, inputs = [rows[envs] for rows in observed.obs], {k: rows[envs] for k, rows in observed.inputs.items()}
            state = (hidden.value_of(envs),) if self._is_recurrent else ()
            new = caller.read(caller.call(obs, state, inputs), len(envs))
            plans.take(envs, new)
            if self._is_recurrent:
                hidden.take_for(envs, new.state)
        decisions.store(t, plans.play(observed.idle))

    def _store_in_full(self, output: Any, decisions: Decisions, t: int) -> Any:
        """Check an output of unexpected form in full, store it in row `t`, and return its recurrent state.

        On step 0, the form of this output becomes the form that later steps expect.
        """
        decision = self._caller.read(output, decisions.n_envs)
        decisions.store(t, decision)
        if t == 0:
            self._form = self._caller.form_of(output, decision)
            self._columns = [*decisions.action, *decisions.extras.values()]
        return decision.state

    def _deciding_by(self, graph: BoundGraph, observed: Observed, columns: list[np.ndarray]) -> Callable[[int], Any]:
        """Return a quicker stand-in for `_call_policy`, which runs an accelerated policy's graph directly.

        The graph always writes the same arrays, so its outputs are copied into `columns` without any check.
        """
        run, answer, state, kinds, hidden = graph.repeat.run, graph.answer, graph.state, graph.input_kinds, self.hidden
        checked: Columns | None = None

        def run_graph(t: int) -> Any:
            nonlocal checked
            arrays = observed.obs
            if self._is_recurrent:
                arrays = arrays + hidden.values()
            if self.sources:
                inputs = observed.inputs
                if inputs is not checked and _kinds_of(inputs) != kinds:  # an info has turned from int to float, say
                    self._decide, self._may_bind_graph = self._call_policy, True
                    return self._call_policy(t)
                arrays, checked = [*arrays, *inputs.values()], inputs
            run(arrays)
            for number, rows in answer:
                columns[number][t] = rows
            return state

        return run_graph


def _kinds_of(inputs: Columns) -> list[tuple[Any, ...]]:
    return [(key, column.dtype, column.shape) for key, column in inputs.items()]
