import ctypes
import gc
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import offramp
from cases import net
from offramp_enn import binding, compiler, legalize
from offramp_enn.binding import litecore


def build(source, library, *flags):
    library.parent.mkdir(parents=True, exist_ok=True)
    source = Path(__file__).with_name(source)
    subprocess.run(["cc", "-shared", "-fPIC", source, *flags, "-o", library], check=True)
    return library


def build_sdk(root, *flags):
    first, second = (root / "lib" / "x86_64-linux" / name for name in litecore.LIBRARIES)
    shutil.copy(build("fake_litecore.c", first, *flags), second)
    return root


@pytest.fixture(scope="session")
def fakes(tmp_path_factory):
    root = tmp_path_factory.mktemp("enn") / "Exynos AI é"
    binder = build("fake_binder.c", root / "libbinder_ndk.so")
    return {
        "sdk": build_sdk(root / "sdk"),
        "faulty": build_sdk(root / "faulty", "-DFAULTY"),
        "runtime": build("fake_runtime.c", root / "runtime.so", binder),
    }


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch):
    monkeypatch.delenv(compiler.ROOT_VARIABLE, raising=False)
    monkeypatch.delenv(binding.LIBRARY_VARIABLE, raising=False)


@pytest.fixture
def sdk(fakes, monkeypatch):
    monkeypatch.setenv(compiler.ROOT_VARIABLE, str(fakes["sdk"]))


@pytest.fixture
def faulty_sdk(fakes, monkeypatch):
    monkeypatch.setenv(compiler.ROOT_VARIABLE, str(fakes["faulty"]))


@pytest.fixture
def custom_sdk(tmp_path, monkeypatch):
    """A function that builds an SDK with these macros, and returns the folder of its libraries."""

    def configure(**macros):
        flags = [f'-D{name}="{text}"' for name, text in macros.items()]
        root = build_sdk(tmp_path / "exynos-ai-litecore-v1.2.0", *flags)
        monkeypatch.setenv(compiler.ROOT_VARIABLE, str(root))
        return root / "lib" / "x86_64-linux"

    return configure


class Phone:
    """The controls of fake_runtime.c."""

    def __init__(self, path):
        library = ctypes.CDLL(str(path))
        self.log = (ctypes.c_char * 4096).in_dll(library, "calls")
        self.failing = (ctypes.c_char * 64).in_dll(library, "failing")
        self.slack = ctypes.c_int.in_dll(library, "slack")
        ctypes.c_bool.in_dll(library, "thread_pool_started").value = False
        self.log.value, self.failing.value, self.slack.value = b"", b"", 0

    @property
    def calls(self):
        return self.log.value.decode().split()


@pytest.fixture
def phone(fakes, monkeypatch):
    monkeypatch.setenv(binding.LIBRARY_VARIABLE, str(fakes["runtime"]))
    fake = Phone(fakes["runtime"])
    yield fake
    if fake.calls[-1:] not in ([], ["EnnDeinitialize"]):
        gc.collect()  # A program closes its models when it is collected.
    assert "MISUSE" not in fake.calls


@pytest.fixture
def delegates(monkeypatch):
    """The partitions that lowering has handed to the compiler's hook."""
    seen = []
    original = compiler.compile_if_possible
    monkeypatch.setattr(compiler, "compile_if_possible", lambda d: seen.append(d) or original(d))
    return seen


@pytest.fixture
def recorded(delegates):
    """A function that gives the operations of the latest partition, or those of one type."""
    return lambda type=None: [
        op for op in legalize.engine_graph(delegates[-1]).ops if type in (None, op.type)
    ]


@pytest.fixture
def lower():
    """`offramp.lower` on ENN, for a plain function."""

    def lower(function, *args, backend="enn", **options):
        module = net(lambda module, *inputs: function(*inputs)).eval()
        return offramp.lower(module, args, backends=[backend], **options)

    return lower


@pytest.fixture
def compiled_ops(tmp_path):
    """A function that reads back what fake_litecore.c was told about a program's one partition."""

    def parameter(code, scalar, data):
        if code == "10":
            return bytes.fromhex(data).decode()
        dtype = {"4": "int32", "11": "bool", "12": "float64", "13": "float32"}[code]
        items = np.frombuffer(bytes.fromhex(data), dtype).tolist()
        return items[0] if scalar == "1" else items

    def read(program):
        (path,) = program.export_native(tmp_path / "native")
        tensors, ops = [], []
        for line in path.read_text().splitlines():
            match line.split():
                case ["tensor", dtype, layout, _, *dims]:
                    sizes = list(map(int, dims))
                    tensors.append({"dtype": dtype, "layout": layout, "dims": sizes, "data": None})
                case ["data", tensor, data]:
                    tensors[int(tensor)]["data"] = data
                case ["scales" | "zero_points" as key, tensor, code, data]:
                    tensors[int(tensor)][key] = parameter(code, "0", data)
                case ["op", type, count, *ids]:
                    inputs, outputs = ids[: int(count)], ids[int(count) + 1 :]
                    inputs, outputs = (
                        [tensors[int(i)] for i in side] for side in (inputs, outputs)
                    )
                    ops.append(
                        {"type": type, "parameters": {}, "inputs": inputs, "outputs": outputs}
                    )
                case ["parameter", op, key, *rest]:
                    ops[int(op)]["parameters"][key] = parameter(*rest)
        return ops

    return read
