"""The build hook, and the bundled libraries in one process with an installed ExecuTorch."""

import hashlib
import importlib.util
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging import tags

import offramp
from offramp_xnnpack import binding, installation

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's loader")

BESIDE_EXECUTORCH = """
import ctypes, sys
from offramp_xnnpack.selftest import tested_library

path, order, mode = sys.argv[1:]
loaders = {"ours": tested_library, "theirs": lambda: ctypes.CDLL(path, int(mode))}
loaded = {name: loaders[name]() for name in order.split()}
tested_library.__wrapped__()
for name in "xnn_initialize", "pthreadpool_create", "_ZN10executorch7runtime12runtime_initEv":
    assert len({ctypes.cast(lib[name], ctypes.c_void_p).value for lib in loaded.values()}) == 2
# Each copy registers XnnpackBackend as it loads, and must do so in its own runtime.
for library in loaded.values():
    assert library["_ZN10executorch7runtime27get_num_registered_backendsEv"]() == 1
"""


@linux
@pytest.mark.parametrize("order", ["ours theirs", "theirs ours"])
@pytest.mark.parametrize("mode", [0, 0x100], ids=["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_an_installed_executorch_shares_nothing_with_our_copy(order, mode):
    if not (spec := importlib.util.find_spec("executorch")):
        pytest.skip("needs executorch")
    path = Path(next(iter(spec.submodule_search_locations)), "lib/libexecutorch_backend_xnnpack.so")
    subprocess.run([sys.executable, "-c", BESIDE_EXECUTORCH, path, order, str(mode)], check=True)


def test_a_missing_library_says_to_reinstall(monkeypatch, tmp_path):
    monkeypatch.setattr(installation, "_BUNDLED", tmp_path / "missing.so")
    with pytest.raises(offramp.EngineError, match="reinstall offramp-xnnpack"):
        installation.locate()
    assert not installation.availability().native


@pytest.fixture
def hook(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name in "UV", binding.LIBRARY_VARIABLE:
        monkeypatch.delenv(name, raising=False)
    spec = importlib.util.spec_from_file_location(
        "hook", Path(__file__).parents[1] / "hatch_build.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def source(hook, monkeypatch, tmp_path):
    """A small wheel in ExecuTorch's place, which only pip's settings lead to."""
    source = hook.SOURCES[0]
    version = hook.REQUIREMENT.partition("==")[2]
    path = tmp_path / f"executorch-{version}-py3-none-{source.tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        info = f"executorch-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: executorch\nVersion: {version}\n"
        wheel.writestr(f"{info}/METADATA", metadata)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\n")
        for name in hook.LIBRARIES:
            wheel.writestr(f"executorch/lib/{name}.so", name)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri())
    return source._replace(
        wheel_sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
        libraries_sha256=hashlib.sha256("".join(hook.LIBRARIES).encode()).hexdigest(),
    )


def test_the_download_is_cached_and_a_damaged_cache_is_replaced(hook, source, tmp_path):
    expected = {f"{name}.so": name.encode() for name in hook.LIBRARIES}
    cache = tmp_path / "cache/offramp/xnnpack" / source.libraries_sha256[:16]
    cache.mkdir(parents=True)
    for name in expected:
        (cache / name).write_text("damaged")
    assert hook.libraries(source) == expected
    next(tmp_path.glob("*.whl")).unlink()
    assert hook.libraries(source) == expected


def test_a_wheel_with_another_hash_is_rejected(hook, source, capfd):
    with pytest.raises(SystemExit, match="could not download"):
        hook.libraries(source._replace(wheel_sha256="0" * 64))
    assert "DO NOT MATCH THE HASHES" in capfd.readouterr().err


@pytest.mark.parametrize(
    "platform", ["win_amd64", "musllinux_1_2_x86_64", "manylinux_2_17_x86_64", "macosx_15_0_x86_64"]
)
def test_another_platform_needs_the_users_own_build(hook, platform, monkeypatch):
    monkeypatch.setattr(tags, "platform_tags", lambda: [platform])
    with pytest.raises(SystemExit, match=rf"no build.*{platform}.*{binding.LIBRARY_VARIABLE}"):
        hook.source_for_this_platform()
    monkeypatch.setenv(binding.LIBRARY_VARIABLE, "libXNNPACK.so")
    assert hook.source_for_this_platform() is None
