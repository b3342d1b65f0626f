"""Runs mypy on the docs' code, the examples and `planted_mistakes.py`: `python -m tests.typed_usage`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.test_docs import PAGES, ROOT

FOLDER = ROOT / "build" / "usage"


def only_code(page):
    """Every other line is blank, so that mypy's line numbers are the page's."""
    parts = re.split(r"(?<=^```python\n)(.*?)(?=^```)", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    return "".join(part if at % 2 else "\n" * part.count("\n") for at, part in enumerate(parts))


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    (FOLDER / "__init__.py").touch()
    for page in PAGES:
        (FOLDER / f"docs_{page.stem}.py").write_text(only_code(page))
    for file in [*(ROOT / "examples").glob("*.py"), Path(__file__).with_name("planted_mistakes.py")]:
        shutil.copy(file, FOLDER)
    return subprocess.run([sys.executable, "-m", "mypy", *FOLDER.glob("*.py")], cwd=ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
