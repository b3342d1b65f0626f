"""Rules for the source that no linter checks."""

import ast
from pathlib import Path

import mprunner

PACKAGE = Path(mprunner.__file__).parent
MODULES = {str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes()) for path in sorted(PACKAGE.rglob("*.py"))}
OTHER_LIBRARIES = {
    "_fields",
    "_make",
    "_replace",
    "_schema",
    "_seeds",
    "_threads",
}  # of named tuples, torch's operators, SB3's VecEnv and thread pools


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(tree):
    """The private functions, classes, variables and attributes that a module makes."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            names.add(node.id if isinstance(node, ast.Name) else node.attr)
    return set(filter(is_private, names))


def private_reads(modules):
    defined = {name: defined_in(tree) for name, tree in modules.items()}
    anywhere = set().union(*defined.values()) - OTHER_LIBRARIES
    found = []
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr in anywhere - defined[name]:
                found.append(f"{name}: {ast.unparse(node)}")
            elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("mprunner"):
                found += [f"{name}: {alias.name}" for alias in node.names if is_private(alias.name)]
    return found


def test_no_module_reads_anothers_private_names():
    assert private_reads(MODULES) == []
    planted = {"a": ast.parse("def _hidden(): ..."), "b": ast.parse("from mprunner.a import _hidden\na._hidden()")}
    assert private_reads(planted) == ["b: _hidden", "b: a._hidden"]


def test_the_tests_mirror_the_package():
    def folders(root):
        return {path.parent.name for path in root.glob("*/*.py")}

    assert folders(Path(__file__).parent) - {"examples", "released"} == folders(PACKAGE) - {"adapters"}


BROAD = {"Exception", "OSError", "TimeoutError", "RuntimeError"}
WITHOUT_HANDLERS = ("cli/", "remote/grpc/server", "remote/grpc/connection")  # our own program, and other threads
WITHOUT_HANDLERS += tuple(f"workers/{name}.py" for name in ("child", "output", "ports", "registry", "reporting"))
WITHOUT_HANDLERS += ("workers/ray/host.py",)


def swallowing(tree):
    """The lines at which a signal handler's exception could vanish, or become another."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler) and node.type is not None:
            kinds, text = node.type, ast.unparse(node)
            is_careful = text.endswith("\n    raise") or "handlers.pass_on(" in text
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "contextlib.suppress":
            kinds, is_careful = node, False
        else:
            continue
        if not is_careful and BROAD & {name.id for name in ast.walk(kinds) if isinstance(name, ast.Name)}:
            yield node.lineno


def test_no_broad_except_takes_a_signal_handlers_exception():
    trees = {name: tree for name, tree in MODULES.items() if not name.startswith(WITHOUT_HANDLERS)}
    assert [f"{name}:{line}" for name, tree in trees.items() for line in swallowing(tree)] == []
    assert list(swallowing(ast.parse("try: ...\nexcept OSError: ...\nwith contextlib.suppress(Exception): ..."))) == [
        2,
        3,
    ]
