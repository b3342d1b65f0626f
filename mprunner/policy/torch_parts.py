"""How the parts of a torch policy travel that pickle would refuse, or would carry wrongly."""

from __future__ import annotations

import copyreg
import functools
import io
import sys
import types
import warnings
from collections.abc import Iterable
from typing import Any

from mprunner.libraries import loaded_types
from mprunner.serialize import pickling

_PARAMETRIZE = "torch.nn.utils.parametrize"
_DYNAMO = "torch._dynamo.eval_frame"


def reduce(torch: Any, obj: Any) -> Any:
    """None for what needs no help. Tensors are the business of `SerializedPolicy`."""
    if isinstance(obj, torch.fx.GraphModule):
        return _reduce_graph(torch, obj)
    if isinstance(obj, torch.jit.ScriptModule):
        return _load_script, (obj.save_to_buffer(),)
    if not isinstance(obj, torch.nn.Module):
        return None
    if type(obj).__module__ == _PARAMETRIZE and "parametrizations" in obj._modules:
        return _load_parametrized, (type(obj).__base__, list(obj.parametrizations)), dict(vars(obj))
    if vars(obj).get("_compiled_call_impl") is not None:  # by its method `compile`, which torch's pickles forget
        function, args, state, *rest = obj.__reduce_ex__(5)
        if function is copyreg.__newobj__ and isinstance(state, dict):  # type: ignore[attr-defined]
            return function, args, state | {"_compiled_call_impl": obj._compiled_call_impl}, *rest
    return None


def reduce_compiled(obj: Any) -> Any:
    """For what `torch.compile` makes, and otherwise None. A compiled module refers to such a context."""
    if isinstance(obj, loaded_types((_DYNAMO, "OptimizeContext"))):
        dynamo = sys.modules[_DYNAMO]
        backend = getattr(dynamo, "innermost_backend", dynamo.innermost_fn)(obj.callback)
        return _load_context, (pickling.dumps(backend), getattr(obj, "fullgraph", False), obj._dynamic)
    if type(obj) is types.FunctionType and obj.__code__.co_name == "compile_wrapper" and _DYNAMO in sys.modules:
        cells = dict(zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True))
        if "self" in cells and "_torchdynamo_orig_callable" in vars(obj) and not pickling.by_reference(obj):
            return _compile, (cells["self"].cell_contents, vars(obj)["_torchdynamo_orig_callable"])
    return None


@functools.lru_cache(maxsize=64)
def _load_context(backend: bytes, fullgraph: bool, dynamic: bool | None) -> Any:
    """The same one every time, since compiled code serves only the backend that made it."""
    import torch._dynamo

    return torch._dynamo.optimize(pickling.loads(backend), nopython=fullgraph, dynamic=dynamic)


def _compile(context: Any, function: Any) -> Any:
    return context(function)


def _reduce_graph(torch: Any, module: Any) -> Any:
    """An exported program's module, without the input checks that it keeps, which cannot be pickled."""
    _, (body, imports) = module.__reduce__()
    if "_guards_fn" not in body["_modules"] and not hasattr(module, "_in_spec"):
        return None
    plain = {name: body[name] for name in ("_code", "_in_spec", "_out_spec", *vars(torch.nn.Module())) if name in body}
    plain |= {name: value for name, value in body.items() if isinstance(value, torch.Tensor)}
    plain["_modules"] = {name: part for name, part in body["_modules"].items() if name != "_guards_fn"}
    plain["_guards_fn"] = _unchecked
    return _load_graph, (plain | {name: {} for name in plain if "hooks" in name}, imports)


def _unchecked(*_: Any) -> None:
    pass


def _load_graph(body: dict[str, Any], imports: str) -> Any:
    import torch

    namespace: dict[str, Any] = {}
    exec(imports + body["_code"], namespace)  # the code that torch generated, as torch's own pickles run it
    module = type("Exported", (torch.nn.Module,), {"forward": namespace["forward"]})()
    vars(module).update(body)
    return module


def _load_parametrized(base: Any, names: list[str]) -> Any:
    """An empty module of the class that torch makes for one with parametrizations, and that refuses to be pickled."""
    from torch.nn.utils import parametrize

    module = base.__new__(base)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module


def _load_script(data: bytes) -> Any:
    import torch

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return torch.jit.load(io.BytesIO(data), map_location="cpu")


def intern_names(objects: Iterable[Any]) -> None:
    """Unpickled modules keep their parts under names that are not interned, which slows a small network."""
    torch = sys.modules.get("torch")
    for module in [obj for obj in objects if isinstance(obj, torch.nn.Module)] if torch is not None else ():
        attributes = vars(module)
        for names in (attributes, *map(attributes.get, ("_parameters", "_buffers", "_modules"))):
            if isinstance(names, dict) and all(type(name) is str for name in names):
                interned = {sys.intern(name): value for name, value in names.items()}
                names.clear()
                names.update(interned)
