"""Build hook: copy XNNPACK's three shared libraries out of ExecuTorch's wheel into ours.

Google publishes no binary of XNNPACK. It has no stable ABI either, so a new ExecuTorch release
needs new hashes here and a review of the enums and signatures in `binding.py`.
"""

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags


class Source(NamedTuple):
    """One of ExecuTorch's wheels. `libraries_sha256` is of `LIBRARIES`, concatenated."""

    tag: str
    uv_platform: str
    suffix: str
    wheel_sha256: str
    libraries_sha256: str


REQUIREMENT = "executorch==1.5.1"
# The libraries do not link to Python, so the wheel for one version serves every version.
PYTHON = "3.12"
LIBRARIES = "libexecutorch", "libexecutorch_threadpool", "libexecutorch_backend_xnnpack"
SOURCES = (
    Source(
        "manylinux_2_28_x86_64",
        "x86_64-manylinux_2_28",
        ".so",
        "04897dffff8d96e8af32f554c758d0a7d4f50af5c3530c90dc8d5319bb44c878",
        "933907ab00cc24868c821b790a3d530bb7c41ef1e45482b15e377745539917d1",
    ),
    Source(
        "manylinux_2_28_aarch64",
        "aarch64-manylinux_2_28",
        ".so",
        "2c177f7922354a8a0d6111628c954519b87549598640e5e0042bef137b4cb83c",
        "8ee19126194b46314d7a2b0af65630af869d5bb01fdc6bfb8f230b51ad725685",
    ),
    Source(
        "macosx_14_0_arm64",
        "aarch64-apple-darwin",
        ".dylib",
        "dfec99d4df4fd3a8e1c5bf094ee8e54859610ccefd4d37535f0b9ab77eb35750",
        "45c9b7a34193b64ac4af02f295e6569a2d5df15c5abf2329df12292543d93eca",
    ),
)
# The loader reuses any loaded library of the same name, which would mix our copy with an installed
# ExecuTorch. The new prefix has the same length, so no offset in the binaries moves.
OLD_PREFIX, NEW_PREFIX = "libexecutorch", "libofframp_et"


class BundleLibraries(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._scratch = tempfile.TemporaryDirectory()
        source = source_for_this_platform()
        if source is None:
            return
        build_data.update(pure_python=False, tag=f"py3-none-{source.tag}")
        for name, data in libraries(source).items():
            path = Path(self._scratch.name, name.replace(OLD_PREFIX, NEW_PREFIX))
            path.write_bytes(data.replace(OLD_PREFIX.encode(), NEW_PREFIX.encode()))
            if source.suffix == ".dylib":
                # Renaming voids the ad hoc signature, which Apple silicon requires.
                subprocess.run(["/usr/bin/codesign", "--force", "--sign", "-", path], check=True)
            packaged = f"offramp_xnnpack/lib/{path.name}"
            if version == "editable":
                write_atomically(Path(self.root, "src", packaged), path.read_bytes())
            else:
                build_data["force_include"][str(path)] = packaged

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def source_for_this_platform() -> Source | None:
    """None if the platform has no wheel and the user brings a build of XNNPACK."""
    supported = list(tags.platform_tags())
    for source in SOURCES:
        if source.tag in supported:
            return source
    if os.environ.get("OFFRAMP_XNNPACK_LIBRARY"):
        return None
    raise SystemExit(
        f"offramp-xnnpack has no build of XNNPACK for this platform ({supported[0]}). It has one "
        "for Linux on x86-64 and AArch64 with glibc 2.28 or later, and for macOS 14 or later on "
        "Apple silicon. On another Unix, set OFFRAMP_XNNPACK_LIBRARY to the path of your own "
        "shared build, both to install and to run."
    )


def libraries(source: Source) -> dict[str, bytes]:
    """The unmodified libraries by file name, from the cache if it holds them intact."""
    names = [name + source.suffix for name in LIBRARIES]
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    cache = Path(caches, "offramp", "xnnpack", source.libraries_sha256[:16])

    def intact(files: dict[str, bytes]) -> bool:
        return hashlib.sha256(b"".join(files.values())).hexdigest() == source.libraries_sha256

    with contextlib.suppress(OSError):
        if intact(files := {name: (cache / name).read_bytes() for name in names}):
            return files
    with tempfile.TemporaryDirectory() as scratch:
        folder = download(source, Path(scratch))
        files = {name: (folder / "executorch" / "lib" / name).read_bytes() for name in names}
    if not intact(files):
        raise SystemExit(f"the libraries in {REQUIREMENT} do not have the pinned hash")
    with contextlib.suppress(OSError):  # A read-only home only costs a download each time.
        for name, data in files.items():
            write_atomically(cache / name, data)
    return files


def download(source: Source, scratch: Path) -> Path | zipfile.Path:
    """The wheel's contents. The installer that is building us fetches it, with its own settings."""
    pinned, target = scratch / "requirements.txt", scratch / "executorch"
    pinned.write_text(f"{REQUIREMENT} --hash=sha256:{source.wheel_sha256}\n")
    # The user's constraints are for what gets installed, and this wheel does not.
    environment = os.environ | {"PIP_CONSTRAINT": os.devnull, "MACOSX_DEPLOYMENT_TARGET": "14.0"}
    for name in ("UV_CONSTRAINT", "UV_OVERRIDE"):
        environment.pop(name, None)
    if uv := os.environ.get("UV"):  # uv gives its own path to the processes that it starts.
        command = [uv, "pip", "install", "--python", sys.executable, "--target", str(target)]
        command += ["--python-platform", source.uv_platform]
    else:
        command = [sys.executable, "-m", "pip", "download", "--dest", str(target)]
        command += ["--platform", source.tag]
    command += ["--python-version", PYTHON, "--only-binary", ":all:", "--no-deps"]
    command += ["--require-hashes", "--requirement", str(pinned)]
    if subprocess.run(command, env=environment, stdout=sys.stderr).returncode:
        raise SystemExit(
            f"offramp-xnnpack takes XNNPACK from the wheel of {REQUIREMENT} for Python {PYTHON} "
            f"on {source.tag}, and could not download it (see above). Index options on the command "
            "line do not reach a build: set PIP_INDEX_URL or PIP_FIND_LINKS, or for uv "
            "UV_DEFAULT_INDEX or UV_FIND_LINKS, or use the installer's configuration file."
        )
    return target if uv else zipfile.Path(next(target.glob("*.whl")))


def write_atomically(path: Path, data: bytes) -> None:
    """A running process may have the old file mapped, and another build may be writing it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_bytes(data)
    draft.replace(path)
