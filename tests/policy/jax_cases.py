"""JAX policies. `test_jax.py` runs this file."""

import builtins
import collections
import dataclasses
import functools
import warnings
from typing import NamedTuple

import equinox as eqx
import flax.linen as nn
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, struct
from flax.training.train_state import TrainState

from mprunner import MultiEpisodeRunner, Policy
from tests.reference import assert_same

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:os.fork")


class Watched(gym.Wrapper):
    def traces(self):
        return getattr(builtins, "traces", 0)


def traced(value):
    builtins.traces = getattr(builtins, "traces", 0) + 1
    return value


def make():
    return Watched(gym.make("Pendulum-v1", max_episode_steps=5))


@pytest.fixture(scope="module")
def runner():
    with MultiEpisodeRunner(make, n_runners=2, n_workers=1, start_method="spawn") as runner:
        yield runner


@jax.jit
def linear(obs, weights, unused=0.0):
    return traced(obs @ weights)


class Bound:
    def __init__(self):
        self.forward = jax.jit(self._forward)

    def _forward(self, weights, obs):
        return traced(obs @ weights)

    def __call__(self, obs):
        return self.forward(self.weights, obs)


class StaticSelf:
    @functools.partial(jax.jit, static_argnums=0)
    def forward(self, weights, obs):
        return traced(obs @ weights)

    def __call__(self, obs):
        return self.forward(self.weights, obs)


class Baked(Bound):
    def _forward(self, _, obs):
        return obs @ self.weights


class Derived(Bound):
    def _forward(self, _, obs):
        return obs @ self.halved() * 2

    def halved(self):
        return self.weights / 2


class Net(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return traced(nn.Dense(1, use_bias=False)(obs))


class State(TrainState):
    target: jax.Array
    name: str = struct.field(pytree_node=False, default="state")


class Params(NamedTuple):
    weights: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    weights: jax.Array


@functools.partial(jax.tree_util.register_dataclass, data_fields=["weights"], meta_fields=["name"], drop_fields=["log"])
@dataclasses.dataclass(frozen=True, slots=True)
class Mixed:
    weights: jax.Array
    log: str = "dropped"
    name: str = "static"


class Holder:
    def __init__(self, weights):
        self.weights = weights


@jax.tree_util.register_pytree_node_class
class Flattening(Holder):
    def tree_flatten(self):
        return [self.weights], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Keyed(Holder):
    pass


jax.tree_util.register_pytree_node(Holder, lambda one: ([one.weights], None), lambda _, children: Holder(*children))
jax.tree_util.register_pytree_with_keys(Keyed, lambda one: ([("w", one.weights)], None), lambda _, some: Keyed(*some))


@struct.dataclass
class Struct:
    weights: jax.Array


class Equinox(eqx.Module):
    weights: jax.Array
    activation: object
    size: int = eqx.field(static=True, default=1)

    def __call__(self, obs):
        return traced(self.activation(obs @ self.weights))


class Nnx(nnx.Module):
    def __init__(self):
        self.layer = nnx.Linear(3, 1, use_bias=False, rngs=nnx.Rngs(0))

    def __call__(self, obs):
        return traced(self.layer(obs))


def held_by(agent, convert=jnp.asarray):
    return lambda weights, step: vars(agent).update(weights=convert(weights)) or agent


def as_tree(kind):
    act = jax.jit(lambda obs, tree: traced(obs @ tree.weights))
    return lambda weights, step: Policy(act, tree=kind(weights))


def train_state():
    params = {"params": {"Dense_0": {"kernel": jnp.zeros((3, 1))}}}
    state = State.create(apply_fn=Net().apply, params=params, tx=optax.adam(1e-3), target=jnp.zeros(1))
    act = jax.jit(lambda state, obs: state.apply_fn(state.params, obs) + state.target)
    return lambda weights, step: functools.partial(act, state.replace(params=jax.tree.map(lambda _: weights, params)))


def equinox():
    act, activation = eqx.filter_jit(lambda model, obs: model(obs)), lambda x: x
    return lambda weights, step: functools.partial(act, Equinox(weights, activation))


def flax_nnx():
    model, act = Nnx(), nnx.jit(lambda model, obs: model(obs))
    return lambda weights, step: model.layer.kernel.set_value(weights) or functools.partial(act, model)


FORMS = {
    "keyword": lambda: lambda weights, step: Policy(linear, weights=weights, unused=0.1 * step),
    "closure": lambda: lambda weights, step: lambda obs: linear(obs, 1.0 * weights.astype(jnp.bfloat16)),
    "jitted method": lambda: held_by(Bound()),
    "jitted method, numpy": lambda: held_by(Bound(), np.array),
    "static self": lambda: held_by(StaticSelf()),
    "named tuple": lambda: as_tree(Params),
    "registered dataclass": lambda: as_tree(Registered),
    "static and dropped fields": lambda: as_tree(Mixed),
    "registered class": lambda: as_tree(Flattening),
    "registered functions": lambda: as_tree(Holder),
    "registered with keys": lambda: as_tree(Keyed),
    "flax struct": lambda: as_tree(Struct),
    "train state": train_state,
    "equinox": equinox,
    "nnx": flax_nnx,
}


def check_weights_arrive(runner, policy_with):
    for step in range(4):
        weights = jnp.array([[1.0], [step / 4], [0.0]])
        batch = runner.rollout(policy_with(weights, step), 3)
        np.testing.assert_allclose(batch.action, batch.obs @ np.asarray(weights), atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_new_parameters_arrive_and_nothing_is_traced_twice(runner, form):
    before = runner.call("traces")[0]
    check_weights_arrive(runner, FORMS[form]())
    assert runner.call("traces")[0] - before == 1


@pytest.mark.parametrize(
    "policy_with",
    [
        lambda weights, step: jax.jit(lambda obs: obs @ weights),
        held_by(Baked()),
        held_by(Baked(), np.array),
        held_by(Derived(), np.array),
        held_by(Baked(), lambda weights: np.array(weights, np.float64)),
    ],
)
def test_parameters_that_a_trace_takes_for_constants_are_never_stale(runner, policy_with):
    check_weights_arrive(runner, policy_with)


def test_a_policy_may_hold_a_table_whose_keys_have_no_order(runner):
    table = collections.defaultdict(float, {"scale": 2.0, 0: 1.0})
    batch = runner.rollout(lambda obs: obs[:, :1] * table["scale"], 3)
    np.testing.assert_array_equal(batch.action, batch.obs[..., :1] * 2)


def test_a_dataclass_keeps_the_names_of_its_fields_in_paths(runner):
    tree = Mixed(jnp.zeros(1))

    def policy(obs):
        ((path, _),) = jax.tree_util.tree_leaves_with_path(tree)
        return [[float(jax.tree_util.keystr(path) == ".weights")]]

    assert runner.rollout(policy, 1).action.all()


class Sampler:
    def __init__(self, key):
        self.key = key

    def __call__(self, obs):
        self.key, key = jax.random.split(self.key)
        return jax.random.normal(key, (len(obs), 1))


@jax.jit
def sample(key, obs):
    return jax.random.normal(key, (len(obs), 1))


KEYED = {
    "attribute": lambda: Sampler(jax.random.key(0)),
    "raw key": lambda: Sampler(jax.random.PRNGKey(0)),
    "another generator": lambda: Sampler(jax.random.key(0, impl="rbg")),
    "partial": lambda: functools.partial(sample, jax.random.key(0)),
    "keyword": lambda: Policy(lambda obs, tree: sample(tree.weights, obs), tree=Params(jax.random.PRNGKey(0))),
}


@pytest.mark.parametrize("form", KEYED)
def test_a_key_gets_a_stream_in_each_runner_that_carries_on(runner, form):
    policy = KEYED[form]()
    runner.reset(seed=0)
    noise = np.concatenate([runner.rollout(policy, 3).action for _ in range(3)])
    assert len(np.unique(noise)) == noise.size
    with MultiEpisodeRunner(make, n_workers=0, base_seed=0) as other:
        first = other.rollout(policy, 4).action
        state = other.state_dict()
    runner.load_state_dict(state)
    assert_same(np.concatenate([first, runner.rollout(policy, 5).action]), noise)


@pytest.mark.parametrize("batch", [True, False])
@pytest.mark.parametrize("form", ["attribute", "partial", "keyword"])
def test_central_keys_do_not_repeat_either(form, batch):
    policy = KEYED[form]()
    with MultiEpisodeRunner(make, inference="central", batch=batch) as runner:
        noise = np.concatenate([runner.rollout(policy, 3).action for _ in range(2)])
    assert len(np.unique(noise)) == noise.size
    if form == "attribute":
        assert bool(policy.key == jax.random.key(0)) != batch


def test_a_central_key_that_nothing_renews_gets_a_warning():
    key = jax.random.key(0)
    warned = pytest.warns(RuntimeWarning, match="the key 'key' is used as it is")
    with MultiEpisodeRunner("CartPole-v1", inference="central", n_workers=0) as runner, warned:
        runner.rollout(lambda obs: jax.random.randint(key, (len(obs),), 0, 2), 2)


def test_a_key_that_is_compiled_in_gets_a_warning(runner):
    key = jax.random.key(0)
    with pytest.warns(RuntimeWarning, match="the key 'key' is compiled into a jitted function"):
        runner.rollout(jax.jit(lambda obs: jax.random.normal(key, (1, 1))), 1)


def test_a_recurrent_state_is_given_as_jax_has_it(runner):
    class Counter:
        def initial_state(self, count):
            return {"steps": jnp.zeros((count, 1), jnp.bfloat16)}

        def __call__(self, obs, state):
            assert state["steps"].dtype == jnp.bfloat16
            return {"action": state["steps"], "state": {"steps": state["steps"].at[:, 0].add(1)}}

    runner.reset()
    batches = [runner.rollout(Counter(), 4) for _ in range(2)]
    assert [batch.action[:, 0, 0].tolist() for batch in batches] == [[0, 1, 2, 3], [4, 0, 1, 2]]
    assert_same(batches[1].final_state["steps"], np.full((2, 1), 3, np.float32))


def test_a_weakly_typed_scalar_stays_one(runner):
    scale = jnp.asarray(2.0)
    batch = runner.rollout(lambda obs: {"action": [[0.0]], "narrow": jnp.ones(1, jnp.float16) * scale}, 1)
    assert batch.extras["narrow"].dtype == np.float16


def test_a_worker_that_was_forked_after_jax_had_run_refuses_at_once():
    policy = Policy(linear, weights=jnp.ones((3, 1)))
    with MultiEpisodeRunner(make) as runner:
        with pytest.raises(TypeError, match='start_method="spawn"'):
            runner.rollout(policy, 1)
        assert runner.rollout(lambda obs: np.zeros((1, 1)), 1).action.shape == (1, 2, 1)


@pytest.mark.parametrize("weak", [lambda: jnp.full(3, 0.1).at[1].set(2.5), lambda: jnp.full(3, 7).at[0].set(-1)])
def test_a_weakly_typed_array_keeps_its_values(runner, weak):
    scale = weak()
    assert scale.weak_type
    batch = runner.rollout(lambda obs: {"action": [[0.0]], "scale": scale[None], "is_weak": [scale.weak_type]}, 1)
    assert batch.extras["is_weak"].all() and (batch.extras["scale"] == np.asarray(scale)).all()


def test_equal_functions_do_not_share_traces_between_dataclasses(runner):
    """JAX takes two dataclasses with as many fields for equal, and mixes up a few of a hundred in one function."""
    for number in range(100):
        kind = dataclasses.make_dataclass(f"Kind{number}", ["weights"], namespace={"shift": number / 100})
        tree = jax.tree_util.register_dataclass(kind)(jnp.zeros((3, 1)))
        act = jax.jit(lambda obs, tree: obs @ tree.weights + tree.shift)
        np.testing.assert_allclose(runner.rollout(Policy(act, tree=tree), 1).action, number / 100, atol=1e-5)


def test_a_table_of_two_columns_is_no_key(runner):
    table = jnp.array([[1, 9]] * 3, jnp.uint32)
    batch = runner.rollout(Policy(lambda obs, table: {"action": [[0.0]], "seen": table[None]}, table=table), 2)
    assert (batch.extras["seen"] == np.asarray(table)).all()


def test_what_a_policy_keeps_in_its_arrays_lasts(runner):
    class Adding:
        total = jnp.zeros((1, 1))

        def __call__(self, obs):
            self.total = jax.jit(jnp.add)(self.total, 0.25)
            return self.total

    policy = Adding()
    assert [runner.rollout(policy, 1).action.ravel().tolist() for _ in range(3)] == [[0.25] * 2, [0.5] * 2, [0.75] * 2]
    assert policy.total.item() == 0.75


@pytest.mark.parametrize(
    "options", [{"inference": "central", "batch": False, "n_workers": 0}, {"start_method": "spawn", "n_runners": 1}]
)
def test_layers_are_evaluated_without_their_dropout(options):
    def scores(policy, **keywords):
        return runner.evaluate(policy, 2, seed=1, **keywords).returns.tolist()

    of_equinox, of_flax = eqx.nn.Dropout(0.5), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with MultiEpisodeRunner("Pendulum-v1", 12, **options) as runner:
        expected = scores(lambda obs: obs[:, :1])
        assert scores(lambda obs: of_equinox(jnp.asarray(obs[:, :1]))) == expected
        assert scores(lambda obs: of_flax(jnp.asarray(obs[:, :1]))) == expected
        assert scores(lambda obs: of_flax(jnp.asarray(obs[:, :1])), training=True) != expected
    assert not (of_equinox.inference or of_flax.deterministic)


class Sampling:
    def __init__(self, scale):
        self.key, self.scale = jax.random.key(0), scale

    def __call__(self, obs):
        self.key, noise = jax.random.split(self.key)
        return obs[:, :1] + self.scale * jax.random.normal(noise, (len(obs), 1))


@pytest.mark.parametrize("options", [{"inference": "central", "n_workers": 0}, {"n_workers": 0}])
def test_only_a_key_that_changes_the_actions_counts_as_sampling(options):
    warnings.filterwarnings("ignore", ".*is used as it is")
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with MultiEpisodeRunner("Pendulum-v1", 12, n_runners=1, **options) as runner:
        expected = runner.evaluate(lambda obs: obs[:, :1], 2, seed=1).mean
        for policy in (Sampling(0), lambda obs: dropout(jnp.asarray(obs[:, :1]))):
            assert runner.evaluate(policy, 2, seed=1, deterministic=True).mean == expected
        with pytest.raises(ValueError, match="draws random numbers"):
            runner.evaluate(Sampling(1), 2, deterministic=True)
