"""Run a task in the project's own virtual environment, which is set up as far as the task needs.

python3 scripts/dev.py example [PHOTO...]
python3 scripts/dev.py test [pytest's arguments]
python3 scripts/dev.py bench model.onnx|NETWORK|LAYER|SUITE...
python3 scripts/dev.py lint
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")

# The extra that each task needs, and its commands. The last one takes any further arguments.
TASKS = {
    "example": ("examples", [["python", str(ROOT / "examples" / "classify.py")]]),
    "test": ("test", [["python", "-m", "pytest", "--numprocesses=2", "--dist=worksteal"]]),
    "bench": ("bench", [["python", "-m", "faltung", "bench"]]),
    "lint": ("dev", [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]),
}


def run(program: str, *arguments: str, folder: Path = ROOT) -> None:
    """Run one of the environment's programs, and exit with its status if it fails."""
    if status := subprocess.call([PROGRAMS / program, *arguments], cwd=folder):
        sys.exit(status)


def set_up(extra: str) -> None:
    """Install the project with an extra, unless that was done for this pyproject.toml."""
    stamp = ENVIRONMENT / f"installed-{extra}"
    digest = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    print(f"Installing Faltung with the {extra} extra in {ENVIRONMENT}", file=sys.stderr)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    run("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    if extra == "bench":
        # It needs only NumPy. Its other dependency, openvino-telemetry, would report usage.
        run("python", "-m", "pip", "install", "--quiet", "--no-deps", "openvino")
    stamp.write_text(digest)


def main() -> None:
    task, *arguments = sys.argv[1:] or [""]
    if task not in TASKS:
        sys.exit(__doc__)
    extra, (*commands, last) = TASKS[task]
    set_up(extra)
    for command in commands:
        run(*command)
    # A photo's or model's path is relative to the user's folder; the checkers need the project's.
    run(*last, *arguments, folder=Path.cwd() if task in ("example", "bench") else ROOT)


if __name__ == "__main__":
    main()
