"""Builds a wheel, installs it in a new environment, and uses it from outside the checkout.

An editable install hides files that the wheel lacks. The dependencies are borrowed from the
environment that runs this script, so nothing is downloaded.
"""

import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def run(*command: object, cwd: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def build(folder: Path) -> Path:
    """From a copy, as setuptools would pack whatever an earlier build left in build/."""
    source = folder / "source"
    litter = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, symlinks=True, ignore=litter)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, cwd=source)
    shutil.rmtree(source)
    return next(folder.glob("*.whl"))


def check_contents(wheel: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    expected = {
        f"{package.replace('.', '/')}/{file.relative_to(ROOT / folder)}"
        for package, folder in project["tool"]["setuptools"]["package-dir"].items()
        for file in (ROOT / folder).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts and not file.name.startswith(".")
    }
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    if packed != expected:
        sys.exit(f"The wheel lacks {expected - packed or '-'} and adds {packed - expected or '-'}.")


def check_use(wheel: Path, folder: Path) -> None:
    home = folder / "environment"
    venv.create(home, symlinks=True)
    python, command = home / "bin/python", home / "bin/meshplan"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel, cwd=folder)
    # Python does not run the .pth files of a borrowed folder, so the checkout stays unseen.
    site = next(home.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    location = run(python, "-c", "import meshplan; print(meshplan.__file__)", cwd=folder)
    if not location.startswith(str(site)):
        sys.exit(f"meshplan came from {location}, not from the wheel.")
    graph = shutil.copy(ROOT / "examples/mlp.json", folder)
    arguments = ("--devices", "h100:4", "--json", "-o", "plan.json")
    summary = json.loads(run(command, "plan", graph, *arguments, cwd=folder))
    run(command, "verify", graph, "plan.json", cwd=folder)
    run(command, "report", "plan.json", "-o", "plan.html", cwd=folder)
    print(f"{wheel.name} works outside the checkout: the example's plan is {summary['status']}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        built = build(scratch)
        check_contents(built)
        check_use(built, scratch)
