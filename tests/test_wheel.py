import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import mprunner

ROOT = Path(__file__).parent.parent
SCRIPT = """
import mprunner, pathlib
with mprunner.MultiEpisodeRunner("CartPole-v1", start_method="spawn") as runner:
    print(runner.rollout("random", 5).obs.shape, (pathlib.Path(mprunner.__file__).parent / "py.typed").exists())
print(mprunner.__file__)
"""


def test_the_built_wheel_collects_outside_the_checkout(tmp_path):
    source, home = tmp_path / "source", tmp_path / "venv"
    for name in ("mprunner", "docs", "examples", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", source], check=True, capture_output=True
    )  # the wheel comes from the sdist
    with tarfile.open(source / "dist" / f"mprunner-{mprunner.__version__}.tar.gz") as sdist:
        shipped = {name.split("/")[1] for name in sdist.getnames() if "/" in name}
    assert {"mprunner", "docs", "examples", "LICENSE", "README.md"} <= shipped and "tests" not in shipped
    venv.create(home)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site]
    subprocess.run([*install, *source.glob("dist/*.whl")], check=True, capture_output=True)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # whose own .pth files are not read
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run([home / "bin" / "python", "-c", SCRIPT], cwd=home, env=env, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["(5, 2, 4) True", str(site / "mprunner" / "__init__.py")], result.stderr
    command = subprocess.run(
        [home / "bin" / "python", site / "bin" / "mprunner", "--version"], env=env, capture_output=True, text=True
    )
    assert command.stdout == f"mprunner {mprunner.__version__}\n", command.stderr
