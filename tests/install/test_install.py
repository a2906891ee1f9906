"""Install hpcdev as a site would, and run it away from the checkout:  pytest -m install

These need a package index. HPCDEV_TEST_OLDEST_PYTHON names a Python 3.10.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rig.cluster import ROOT
from rig.mpi import need

pytestmark = [pytest.mark.install, pytest.mark.timeout(400)]


def call(*command, cwd=None):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


@pytest.fixture
def repository(tmp_path):
    """The working tree as a repository of its own, so that no build leaves anything in ours."""
    copy = tmp_path / "source"
    shutil.copytree(ROOT / "hpcdev", copy / "hpcdev", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    call("git", "init", "-q", copy)
    call("git", "add", ".", cwd=copy)
    call("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-qm", "test", cwd=copy)
    return copy


def install(cluster, python, *requirements):
    prefix = cluster.path / "environment"
    call(python, "-m", "venv", prefix)
    call(prefix / "bin/pip", "install", "--quiet", *requirements)
    cluster.env["PATH"] = f"{cluster.built}/bin:{prefix}/bin:/usr/bin:/bin"
    del cluster.env["PYTHONPATH"], cluster.env["PYTHONPYCACHEPREFIX"]
    package = Path(
        cluster.run("python", "-c", "import hpcdev; print(*hpcdev.__path__)").out.strip()
    )
    assert package.is_relative_to(prefix) and (package / "py.typed").exists()
    assert list(package.parent.glob("hpcdev-*.dist-info/licenses/LICENSE"))


def the_main_job(cluster, mpiexec):
    config = ROOT / "configs/map.yaml"
    wrapped = cluster.run(*mpiexec, "hpcdev", "run", "-c", config, "--mps", "--", "program")
    assert wrapped.gpus == [3, 2, 1, 0]
    assert cluster.run(*mpiexec, "python", ROOT / "tests/rig/bind_probe.py").gpus == [0, 1, 2, 3]
    assert "PASSED: 4 ranks" in cluster.run(*mpiexec, "hpcdev", "check", "--strict").out
    assert "GPU 3: rank 3" in cluster.run("hpcdev", "plan", "--node", "polaris").out
    assert "H100" in cluster.run("hpcdev", "devices").out
    assert "No problem found" in cluster.run("hpcdev", "doctor").out
    assert "sm_90" in cluster.run("hpcdev", "occupancy", "--registers=32").out


def test_a_wheel_without_an_mpi_library(cluster, mpich, repository):
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ".", cwd=repository)
    install(cluster, sys.executable, *repository.glob("hpcdev-*.whl"))
    cluster.env["MPI4PY_LIBMPI"] = "/nowhere/libmpi.so"  # in case the machine has one
    the_main_job(cluster, mpich.command(4))
    result = cluster.attempt("python", "-c", "import hpcdev; hpcdev.bind(launcher='mpi')")
    assert "finds no MPI library" in result.err


def test_from_git_with_the_oldest_python_and_cuda_python_12(cluster, repository):
    oldest = os.environ.get("HPCDEV_TEST_OLDEST_PYTHON")
    need(oldest, "needs HPCDEV_TEST_OLDEST_PYTHON: a Python 3.10")
    install(cluster, oldest, f"git+file://{repository}", "cuda-python<13", "mpich", "numpy")
    versions = cluster.run("hpcdev", "doctor").out.split()
    assert versions[versions.index("python") + 1].startswith("3.10.")
    assert versions[versions.index("cuda-bindings") + 1].startswith("12.")
    the_main_job(cluster, ["mpiexec", "-n", 4])
    assert "PASSED" in cluster.run("mpiexec", "-n", 4, "python", ROOT / "examples/heat.py").out
