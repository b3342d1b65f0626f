"""`mprunner bench`, which times rollouts over layouts of runners and envs."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import click

from mprunner.cli import extras, options
from mprunner.cli.output import Printout, reporting, table

_WIDTHS, _NATIVE_WIDTHS = (1, 4, 16, 64, 256), (64, 256, 1024)
_PLAIN, _NATIVE, _THREADS = "", "native", "threads"  # kinds of layout, by the option that gives them
_LEAST_WAIT = 2e-4  # seconds. Handing a step to a thread costs about a quarter of that
_WORTH_WIDENING = 1.1
_CALL_SECONDS, _CALL_BYTES = 0.1, 1 << 26
_PARTS = ("env", "policy", "wait")

Timing = dict[str, Any]


def _counts(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[int] | None:
    """Parse a list of counts such as 1,4,16."""
    parts = [] if text is None else [part.strip() for part in text.split(",")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", part) for part in parts):  # 1,024 is not 1 and 24
        raise click.BadParameter(f"expected counts such as 1,4,1024, with commas only between them, found {text!r}")
    return sorted(set(map(int, parts))) or None


@click.command(short_help="Find the quickest layout for an env and a policy.", epilog=options.ENV_HELP)
@options.env
@options.policy
@click.option("--runners", callback=_counts, metavar="N,N", help="Counts to try.  [default: 1, half, all cores]")
@click.option(
    "--envs-per-runner",
    "widths",
    callback=_counts,
    metavar="N,N",
    help="Counts to try.  [default: 1, 4, 16, ... while that helps]",
)
@click.option("--seconds", type=options.ABOVE_ZERO, default=1.0, help="Timing for each layout.")
@reporting
def bench(
    env: str,
    env_kwargs: dict[str, Any],
    wrappers: tuple[str, ...],
    runners: list[int] | None,
    widths: list[int] | None,
    seconds: float,
    **actor: Any,
) -> Printout:
    """Time rollouts of ENV over layouts of runners and envs."""
    extras.require(env, [actor["policy"]])
    from mprunner.cli import envs, policies
    from mprunner.workers.system import available_cores

    made = policies.env_options([actor["policy"]], actor["vecnormalize"], env, env_kwargs, wrappers)
    env_kwargs, wrappers = made["env_kwargs"], made["wrappers"]
    with envs.start(env, env_kwargs, 1, 1, wrappers=wrappers) as runner:
        spaces = (runner.observation_space, runner.action_space)
    policy = policies.load(actor["policy"], spaces, actor["vecnormalize"], actor["deterministic"])

    def measure(count: int, width: int, kind: str, policy: Any = policy) -> Timing:
        how = {"native": kind == _NATIVE, "threads": kind == _THREADS}
        with envs.start(env, env_kwargs, count, width, wrappers=wrappers, **how) as runner:
            if kind == _NATIVE and runner.observation_space.shape != spaces[0].shape:  # Atari's preprocesses its frames
                raise ValueError(f"its observations differ: {runner.observation_space}")
            return {"n_runners": count, "envs_per_runner": width} | how | _timed(runner, policy, seconds)

    cores, results = available_cores(), list[Timing]()
    with policies.explaining_batches([policy], spaces[0]):
        for count in runners or sorted({1, max(1, cores // 2), cores}):
            results += _sweep(measure, count, widths, _PLAIN, bool(results))
        if _envs_seem_to_wait(results):
            results += _sweep(measure, max(runners or [cores]), widths, _THREADS, True)
    source = envs.source(env, env_kwargs, wrappers)
    if getattr(source, "vector_entry_point", None) is not None:
        results += _sweep(measure, max(runners or [cores]), widths, _NATIVE, True)
    best = max(results, key=lambda result: result["steps_per_second"])
    on_best = functools.partial(measure, best["n_runners"], best["envs_per_runner"], _kind_of(best))
    is_id = envs.is_id(env) and not wrappers and ".py:" not in env
    code = _as_code(env, envs.maker(env, env_kwargs).kwargs) if is_id else "make_env"
    return _report(env, code, results, best, _with_accelerate(on_best, policy, best))


def _envs_seem_to_wait(results: list[Timing]) -> bool:
    """Tell whether a step is slow enough that it may be a wait, which threads would overlap."""
    first = results[0]
    return bool(first["time"]["env"] * first["n_runners"] / first["steps_per_second"] > _LEAST_WAIT)


def _with_accelerate(measure: Callable[[Any], Timing], policy: Any, best: Timing) -> dict[str, Any] | None:
    """Return what `accelerate` gains on the best layout, or why it cannot be used.

    Returns None for a policy that has no network or is accelerated already.
    """
    from mprunner.acceleration.accelerated import accelerate
    from mprunner.policy.calling import is_named

    if is_named(policy):
        return None
    try:
        if (fast := accelerate(policy)) is policy:
            return None
        speed = measure(fast)["steps_per_second"]
    except (TypeError, ImportError) as error:
        return {"steps_per_second": None, "gain": None, "obstacle": str(error).removeprefix("accelerate: ")}
    return {"steps_per_second": speed, "gain": speed / best["steps_per_second"], "obstacle": None}


def _sweep(
    measure: Callable[[int, int, str], Timing], count: int, widths: list[int] | None, kind: str, forgiving: bool
) -> Iterator[Timing]:
    """Time `count` runners with ever more envs each. Once some layout has worked, a failure only ends the sweep."""
    best = 0.0
    for width in widths or (_NATIVE_WIDTHS if kind == _NATIVE else _WIDTHS):
        if kind == _THREADS and width == 1:  # one env has no other to wait beside
            continue
        try:
            result = measure(count, width, kind)
        except Exception as error:  # such as a policy that was exported for one batch size
            if not (forgiving or best):
                raise
            reason = " ".join(str(error).split())
            click.echo(f"warning: left out {count} x {_width(width, kind)}: {reason:.200}", err=True)
            return
        yield result
        if widths is None and result["steps_per_second"] < _WORTH_WIDENING * best:
            return
        best = max(best, result["steps_per_second"])


def _timed(runner: Any, policy: Any, seconds: float) -> Timing:
    """Time rollouts for `seconds`, and return their speed and the shares of the time."""
    from mprunner.core.schema import Kind
    from mprunner.multi import collector_of

    most = max(1, _CALL_BYTES // (collector_of(runner).schema.row_bytes(Kind.ROLLOUT) * runner.n_envs))
    runner.rollout(policy, 1)  # ships the policy
    steps = 1
    while steps < most:  # until a call is long enough to hide its own cost
        began = time.perf_counter()
        runner.rollout(policy, steps)
        if time.perf_counter() - began > min(_CALL_SECONDS, seconds) / 2:
            break
        steps = min(2 * steps, most)
    taken, elapsed, spent = 0, 0.0, dict.fromkeys(_PARTS, 0.0)
    while elapsed < seconds:
        began = time.perf_counter()
        taken += int(runner.rollout(policy, steps).valid.sum())
        elapsed += time.perf_counter() - began
        for stats in runner.get_stats():
            spent = {part: spent[part] + stats[f"{part}_time"] for part in _PARTS}
    return {"steps_per_second": taken / elapsed, "time": {part: spent[part] / sum(spent.values()) for part in _PARTS}}


def _report(env: str, source: str, results: list[Timing], best: Timing, accelerated: dict[str, Any] | None) -> Printout:
    call = _call(source, best)
    rows = [
        [
            str(result["n_runners"]),
            _width(result["envs_per_runner"], _kind_of(result)),
            f"{result['steps_per_second']:,.0f}",
            *(f"{result['time'][part]:.0%}" for part in _PARTS),
        ]
        for result in results
    ]
    shares = "{env:.0%} of its time goes to the env, {policy:.0%} to the policy and {wait:.0%} to waiting."
    lines = [table([["runners", "envs each", "steps/s", *_PARTS], *rows]), "", f"Best: {call}"]
    lines.append(shares.format(**best["time"]))
    data = {"env": env, "layouts": results, "best": best | {"call": call}, "accelerated": accelerated}
    if accelerated is not None and accelerated["obstacle"] is None:
        gain = "{steps_per_second:,.0f} steps/s, {gain:.2f} times as many".format(**accelerated)
        lines.append(f"With mprunner.accelerate(policy), or --accelerate: {gain}.")
    elif accelerated is not None:
        lines.append(f"mprunner.accelerate cannot help yet: {accelerated['obstacle']}")
    if best["native"]:
        serial = max((result for result in results if not result["native"]), key=lambda r: r["steps_per_second"])
        lines.append(f"For episodes that replay from their seeds, which a native env's do not: {_call(source, serial)}")
    return Printout(data, "\n".join(lines))


def _as_code(env: str, env_kwargs: dict[str, Any]) -> str:
    """Return the code that makes the env, as a runner's first argument."""
    given = "".join(f", {key}={value!r}" for key, value in env_kwargs.items())
    return f"lambda: gymnasium.make({env!r}{given})" if given else repr(env)


def _call(source: str, result: Timing) -> str:
    """Return the code that makes a runner with this layout."""
    layout = f"n_runners={result['n_runners']}, envs_per_runner={result['envs_per_runner']}"
    kind = f", {_kind_of(result)}=True" if _kind_of(result) else ""
    return f"mprunner.MultiEpisodeRunner({source}, {layout}{kind})"


def _kind_of(result: Timing) -> str:
    return next((kind for kind in (_NATIVE, _THREADS) if result[kind]), _PLAIN)


def _width(envs_per_runner: int, kind: str) -> str:
    return f"{envs_per_runner} {kind}".strip()
