"""What each extra brings, and the command that installs it.

mprunner is not on PyPI, so a command names the extra's own packages. It then works however mprunner was installed.
"""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

EXTRAS = {  # the module of each requirement. A test compares them with pyproject.toml
    "atari": {"ale_py": "ale-py>=0.12,<0.13", "cv2": "opencv-python-headless"},
    "datasets": {
        "h5py": "h5py>=3.11",
        "isal": "isal>=1.6",
        "minari": "minari[hdf5]>=0.6",
        "PIL": "pillow",
        "tqdm": "tqdm",
        "matplotlib": "matplotlib",
    },
    "grpc": {
        "grpc": "grpcio>=1.60",
        "google.protobuf": "protobuf>=5",
        "msgpack": "msgpack>=1.1",
        "cryptography": "cryptography>=42",
    },
    "gym": {"shimmy": "shimmy>=2.0"},
    "mujoco": {"mujoco": "gymnasium[mujoco]"},
    "onnx": {"onnx": "onnx>=1.17", "onnxruntime": "onnxruntime>=1.32", "platformdirs": "platformdirs>=4"},
    "ray": {"ray": "ray>=2.61"},
    "sb3": {"stable_baselines3": "stable-baselines3>=2.6"},
    "video": {"imageio": "imageio", "imageio_ffmpeg": "imageio-ffmpeg", "PIL": "pillow", "pygame": "pygame-ce"},
    "zmq": {"zmq": "pyzmq>=26", "msgpack": "msgpack>=1.1"},
}


def command(*extras: str) -> str:
    requirements = dict.fromkeys(one for extra in extras for one in EXTRAS[extra].values())
    return "pip install " + " ".join(f'"{one}"' for one in requirements)


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing({extra: str(error.name)}) from error


def require_all(needs: dict[str, str]) -> None:
    """`needs` gives the extra of each module. One error names all that are missing. None is imported."""
    missing = {extra: module for module, extra in reversed(needs.items()) if importlib.util.find_spec(module) is None}
    if missing:
        raise _missing(dict(reversed(missing.items())))


def _missing(modules: dict[str, str]) -> ModuleNotFoundError:
    """`modules` has one for each extra."""
    listed = " and ".join(f"{module} (mprunner's extra {extra!r})" for extra, module in modules.items())
    return ModuleNotFoundError(f"this needs {listed}. Run: {command(*modules)}", name=next(iter(modules.values())))
