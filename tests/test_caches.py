"""The cache of compiled kernels, in fresh processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pymc_allocations as pa

# Only the toolkit is loaded, since importing PyMC would take most of the time.
SCRIPT = """
import sys, types
package = sys.modules["pymc_allocations"] = types.ModuleType("pymc_allocations")
package.__path__ = [sys.argv[1]]
from pymc_allocations.kernels.probe import double
print(double(21), double.compiled.cache_hits)
"""
PROBE = """
from pymc_allocations.kernels.compile import kernel
@kernel
def double(x: int) -> int:
    return 2 * x
"""


def install(tmp_path):
    """A copy where numba cannot write, even as root: a file has the name of its folder."""
    package = tmp_path / "site" / "pymc_allocations"
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(pa.__file__).parent / "kernels", package / "kernels", ignore=ignored)
    (package / "kernels" / "probe.py").write_text(PROBE)
    (package / "kernels" / "__pycache__").touch()
    return package


def start(package, home):
    env = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    env |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    command = [sys.executable, "-c", SCRIPT, package]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)


def test_two_processes_at_once_fill_the_cache_of_a_read_only_install(tmp_path):
    package = install(tmp_path)
    racing = [start(package, tmp_path / "home") for _ in range(2)]
    assert [process.communicate()[0].split()[0] for process in racing] == ["42", "42"]
    assert start(package, tmp_path / "home").communicate()[0].split() == ["42", "1"]


def test_kernels_compile_where_nothing_can_be_written(tmp_path):
    (tmp_path / "home").touch()
    assert start(install(tmp_path), tmp_path / "home").communicate()[0].split() == ["42", "0"]
