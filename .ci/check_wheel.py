"""Builds a wheel, installs it in a new environment, and uses it from outside the checkout.

An editable install hides files that the wheel lacks. The dependencies are borrowed from the
environment that runs this script, so nothing is downloaded.

With --full, the wheel and then the last commit, by its git URL, each also answer for a bundled
model by its name. That takes about a minute more.
"""

import argparse
import json
import os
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


def install(package: Path | str, folder: Path) -> Path:
    """Gives the command of a new environment in the folder."""
    home = folder / "environment"
    venv.create(home, symlinks=True, clear=True)
    python = home / "bin/python"
    # Python does not run the .pth files of a borrowed folder, so the checkout stays unseen.
    site = next(home.glob("lib/*/site-packages"))
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ("--no-deps", "--no-build-isolation", "--ignore-installed")
    run(sys.executable, "-m", "pip", "--python", python, "install", *flags, package, cwd=folder)
    location = run(python, "-c", "import meshplan; print(meshplan.__file__)", cwd=folder)
    if not location.startswith(str(site)):
        sys.exit(f"meshplan came from {location}, not from {package}.")
    return home / "bin/meshplan"


def check_use(command: Path, folder: Path) -> None:
    graph = shutil.copy(ROOT / "examples/mlp.json", folder)
    arguments = ("--devices", "h100:4", "--json", "-o", "plan.json")
    summary = json.loads(run(command, "plan", graph, *arguments, cwd=folder))
    run(command, "verify", graph, "plan.json", cwd=folder)
    run(command, "report", "plan.json", "-o", "plan.html", cwd=folder)
    print(f"The wheel works outside the checkout: the example's plan is {summary['status']}.")


def check_one_command(command: Path, folder: Path) -> None:
    question = ("hf:gpt2", "--devices", "RTX 4090", "--seq", "1k", "--time-limit", "5s")
    print(run(command, "search", *question, "--no-cache", "-o", "plan.json", cwd=folder))
    run(command, "export", "plan.json", cwd=folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="also run the one command")
    is_full = parser.parse_args().full
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        os.environ.pop("PYTHONPATH", None)
        os.environ |= {"MESHPLAN_CACHE_DIR": str(scratch / "cache"), "HF_HUB_OFFLINE": "1"}
        built = build(scratch)
        check_contents(built)
        installed = install(built, scratch)
        check_use(installed, scratch)
        if is_full:
            check_one_command(installed, scratch)
            commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
            url = f"git+{ROOT.as_uri()}@{commit}"
            check_one_command(install(url, scratch), scratch)
