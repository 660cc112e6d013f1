"""The kernels' compilation: its progress, its cache, and its completeness after `warm_up`."""

import gc
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lidarseg_ros.precompilation import start_compiler_process
from lidarseg_ros.runtime import jit

LIST_LATE_KERNELS = """
import gc
import numpy as np
from lidarseg_ros import Segmenter

def list_signatures():
    kernels = [item for item in gc.get_objects() if type(item).__name__ == "CPUDispatcher"]
    return {(k.py_func.__name__, str(signature)) for k in kernels for signature in k.signatures}

segmenter, scans = Segmenter(device="cpu"), np.load("scans.npz")
segmenter.warm_up()
warm = list_signatures()
for has_poses, has_times in ((True, False), (False, False), (False, True), (True, True)):
    segmenter.reset()
    for index, pose in enumerate(scans["poses"]):
        points = scans[f"arr_{index}"]
        times = np.linspace(0, 0.1, len(points), dtype="f4") if has_times else None
        ring = np.arange(len(points), dtype="u2") % 64 if has_times else None
        segmenter(points, pose if has_poses else None, 0.1 * index, ring, times)
    segmenter.get_map()
assert len(warm) > 50
print(sorted(list_signatures() - warm))
"""


def define_function(module, path):
    """Return a function of `module`. numba can cache it only if the file `path` exists."""
    namespace = {"__name__": module}
    exec(compile("def increment(x): return x + 1", str(path), "exec"), namespace)
    return namespace["increment"]


def test_kernel_runs_without_cache_directory(caplog):
    jit._warn_about_missing_cache.cache_clear()
    kernels = [jit.kernel(define_function(__name__, "<generated>")) for _ in range(2)]
    assert kernels[0](1) == 2
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


@pytest.mark.parametrize(
    "module, has_cache, expected_counts",
    [
        ("lidarseg_ros.errors", True, (1, 1)),
        ("lidarseg_ros.errors", False, (1, 0)),
        (__name__, True, (0, 0)),
    ],
)
def test_only_first_compilation_of_own_kernel_is_announced(
    monkeypatch, tmp_path, module, has_cache, expected_counts
):
    if has_cache:
        (tmp_path / "example.py").touch()
    monitor, calls, messages = jit.CompilationMonitor(), [], []
    monitor.on_first_cache_miss = lambda: calls.append(module)
    monkeypatch.setattr(jit.compilation_monitor, "on_start", monitor.on_start)
    monkeypatch.setattr(jit.compilation_monitor, "on_end", monitor.on_end)
    monkeypatch.setattr(jit._logger, "info", lambda message, *_: messages.append(message))
    increment = jit.kernel(define_function(module, tmp_path / "example.py"))
    assert (increment(1), increment(1.5)) == (2, 2.5)
    assert (sum("cache" in message for message in messages), len(calls)) == expected_counts
    assert gc.isenabled()


def test_compiler_process_ignores_modules_in_working_directory(tmp_path, monkeypatch):
    (tmp_path / "numpy.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    assert start_compiler_process().wait(timeout=300) == 0


def test_cached_kernel_is_recompiled_after_a_change_in_another_file(tmp_path):
    package = tmp_path / "lidarseg_ros"
    shutil.copytree(Path(jit.__file__).parents[1], package, ignore=shutil.ignore_patterns("*.nb?"))
    imports = "from lidarseg_ros.runtime.jit import kernel\nfrom lidarseg_ros.value import VALUE\n"
    (package / "example.py").write_text(f"{imports}@kernel\ndef get_value(): return VALUE")
    code = "from lidarseg_ros.example import get_value as f; print(f(), len(f.stats.cache_hits))"
    for value, expected in ((1, "1 0"), (1, "1 1"), (22, "22 0")):
        (package / "value.py").write_text(f"VALUE = {value}")
        output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
        assert output.strip() == expected


def test_no_kernel_is_loaded_after_warm_up(simulated, tmp_path):
    scans = simulated[:3]
    np.savez(tmp_path / "scans.npz", *(s.points for s in scans), poses=[s.pose for s in scans])
    command = [sys.executable, "-c", LIST_LATE_KERNELS]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)
    assert output == "[]\n"
