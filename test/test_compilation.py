"""The kernels' compilation: its progress, its cache, and its completeness after `warm_up`."""

import gc
import logging
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np

from lidarseg_ros.precompilation import start_compiler_process
from lidarseg_ros.runtime import jit

COUNT_COMPILER_CALLS = """
import numpy as np
from numba.core import event
from lidarseg_ros import Segmenter

def count_compiler_calls(action):
    '''numba takes this lock both to compile a kernel and to load one from the cache.'''
    with event.install_recorder("numba:compiler_lock") as recorder:
        action()
    return len(recorder.buffer)

def label_drives():
    for has_poses, has_times in ((True, False), (False, False), (False, True), (True, True)):
        segmenter.reset()
        for index, pose in enumerate(scans["poses"]):
            points = scans[f"arr_{index}"]
            times = np.linspace(0, 0.1, len(points), dtype="f4") if has_times else None
            ring = np.arange(len(points), dtype="u2") % 64 if has_times else None
            segmenter(points, pose if has_poses else None, 0.1 * index, ring, times)
        segmenter.get_map()

segmenter, scans = Segmenter(device="cpu"), np.load("scans.npz")
print(count_compiler_calls(segmenter.warm_up), count_compiler_calls(label_drives))
"""


def define_function(path):
    """Return a function that numba can cache only if the file `path` exists."""
    namespace = {"__name__": __name__}
    exec(compile("def increment(x): return x + 1", str(path), "exec"), namespace)
    return namespace["increment"]


def test_kernel_runs_without_cache_directory(caplog):
    jit._warn_about_missing_cache.cache_clear()
    kernels = [jit.kernel(define_function("<generated>")) for _ in range(2)]
    assert kernels[0](1) == 2
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_only_kernel_absent_from_cache_needs_compilation(tmp_path):
    (path := tmp_path / "example.py").touch()
    increment = jit.kernel(define_function(path))
    assert jit.needs_compilation(increment)
    assert increment(1) == 2
    assert not jit.needs_compilation(increment)
    assert not jit.needs_compilation(jit.kernel(define_function(path)))


def test_compilation_is_logged_only_within_report(tmp_path, monkeypatch, caplog):
    (path := tmp_path / "example.py").touch()
    monkeypatch.setattr(jit, "_PROGRESS_INTERVAL", -1)
    caplog.set_level(logging.INFO, "lidarseg_ros")
    increment = jit.kernel(define_function(path))
    with jit.report_compilation():
        assert (increment(1), increment(1.5)) == (2, 2.5)
    assert "cache" in caplog.messages[0] and caplog.messages[-1] == "Compiling kernels: 1 done"
    assert gc.isenabled()
    caplog.clear()
    assert increment(1j) == 1 + 1j and not caplog.messages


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
    command = [sys.executable, "-c", COUNT_COMPILER_CALLS]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=600)
    warm_up_count, later_count = map(int, output.split())
    assert warm_up_count > 0 and later_count == 0


def test_cache_index_of_another_version_is_not_unpickled(tmp_path, monkeypatch):
    def get_one():
        return 1

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    function = jit.kernel(get_one)
    with Path(function._cache._cache_file._index_path).open("wb") as file:
        pickle.dump(numba.__version__, file)
        file.write(b"clidarseg_ros.removed_module\nRemovedType\n.")
    assert function() == 1
