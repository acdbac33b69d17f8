"""`offramp.to_pte`, with every file run in ExecuTorch's own runtime."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn, randn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim
from torch.utils import _pytree as pytree

import offramp
from cases import CASES, net
from lowering_checks import as_module, assert_close, owners
from offramp._tools.cli import main
from pte_files import assert_runs, delegates, load
from toy_backend import toy_installed  # noqa: F401

REFUSED = {
    "channels_last_into_fallback": "is not contiguous",
    "dynamic_without_upper_bound": "axis 0 of input 'input' has no upper bound",
    "while_loop_trip_count": r"cannot hold the loop .*cases\.py:\d+",
    "custom_op_between_linears": "cannot run backend_cases.reverse_and_scale",
}
QUICK = {"buffer_with_initial_value", "nested_inputs_and_outputs", "dynamic_without_upper_bound"}
MODELS = (
    "mobilenet_v2 resnet50 convnext_tiny dinov2_small minilm whisper_tiny_enc distilgpt2 smollm2"
)
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle 1.pte"


def write(function, *args, path, backends=("xnnpack",), **options):
    return offramp.to_pte(as_module(function), args, path=path, backends=list(backends), **options)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=slow) for name in CASES]
)
def test_each_case_is_right_or_refused(name, path):
    case, eager = CASES[name](), CASES[name]()
    options = {"path": path, "backends": ["xnnpack"], "dynamic_shapes": case.dynamic_shapes}
    if name in REFUSED:
        with pytest.raises(offramp.OfframpError, match=REFUSED[name]):
            offramp.to_pte(case.module, case.args, case.kwargs, **options)
        assert not list(path.parent.iterdir())
        return
    offramp.to_pte(case.module, case.args, case.kwargs, **options)
    run = load(path)
    for args, kwargs in eager.calls():
        flat = pytree.tree_leaves((args, [kwargs[key] for key in case.kwargs]))
        outputs = run(*flat)
        with torch.no_grad():
            results = pytree.tree_leaves(eager.module(*args, **kwargs))
        mutated = [flat[1]] if name == "input_mutated_and_returned" else []
        assert_close(outputs, mutated + results)


def test_a_node_without_a_kernel_is_named_and_the_old_file_stays(path):
    def forward(m, x):
        ordered = m.fc(x).sort().values
        return ordered * 2

    path.write_bytes(b"old")
    with pytest.raises(offramp.OfframpError, match=r"aten\.sort.*test_pte\.py:\d+\)"):
        write(net(forward, fc=nn.Linear(4, 4)), randn(2, 4), path=path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@slow
def test_a_kernel_that_fails_only_when_it_runs_is_named(path):
    model = nn.Sequential(nn.Tanh(), nn.Conv3d(1, 1, 2), nn.Tanh())
    with pytest.raises(offramp.OfframpError, match=r"cannot run aten\.conv3d"):
        write(model, randn(1, 1, 3, 3, 3), path=path, exclude_modules=[nn.Conv3d])


@slow
def test_a_file_that_is_wrong_on_its_examples_is_not_written(path, monkeypatch):
    from offramp._integrations.executorch import writing

    monkeypatch.setattr(writing._Trial, "_call", lambda *_: [torch.zeros(2)])
    x = torch.full((2,), torch.nan)
    with pytest.raises(offramp.OfframpError, match="result 0 differs in NaN"):
        write(nn.Tanh(), x, path=path)
    assert not path.exists()
    assert "was not run" in write(nn.Tanh(), x, path=path, verify=False).partitions[0].notes[0]


STRIDED = {
    "channels-last": lambda: randn(1, 3, 6, 6).to(memory_format=torch.channels_last),
    "permuted-from-hwc": lambda: randn(6, 6, 3).permute(2, 0, 1)[None],
    "transposed": lambda: randn(1, 3, 6, 6).mT,
    "sliced": lambda: randn(1, 3, 6, 12)[..., ::2],
    "expanded": lambda: randn(1, 1, 6, 6).expand(1, 3, 6, 6),
    "numpy": lambda: randn(1, 3, 6, 6).mT.numpy(),
}


@pytest.mark.parametrize("make", STRIDED.values(), ids=STRIDED)
def test_a_strided_example_is_refused(make, path):
    model, x = nn.Conv2d(3, 4, 3).eval(), make()
    calls = {r"args\[0\]": (model, (x,)), "'input'": (model, (), {"input": x})}
    if torch.is_tensor(x):
        calls["args"], bare = ([torch.export.export(model, (x,))] for _ in range(2))
        bare[0].example_inputs = None
        calls["input input"] = bare
    for name, call in calls.items():
        with pytest.raises(offramp.OfframpError, match=f"{name}.* is not contiguous"):
            offramp.to_pte(*call, path=path, verify=False)
    assert not list(path.parent.iterdir())


def test_channels_last_weights_and_an_example_that_is_a_contiguous_view(path):
    model = nn.Conv2d(3, 4, 3).eval().to(memory_format=torch.channels_last)
    x = randn(2, 108)[1].as_strided((1, 3, 6, 6), (1, 36, 6, 1))
    write(model, x, path=path)
    assert_close(load(path)(x), [model(x)])


def test_a_missing_kernel_that_feeds_only_a_device_delegate_is_named(path):
    def forward(m, x):
        return m.conv(torch.fake_quantize_per_tensor_affine(x, 0.03, 128, 0, 255))

    if not next(info for info in offramp.backends() if info.name == "qnn").can_compile:
        pytest.skip("QNN's compiler is not here")
    module = net(forward, conv=nn.Conv2d(3, 8, 3))
    with pytest.raises(offramp.OfframpError, match=r"cannot run aten\.fake_quantize"):
        write(module, randn(1, 3, 8, 8), path=path, backends=["qnn"])
    assert not path.exists()


def test_another_kind_of_file_is_neither_written_nor_replaced(tmp_path):
    program = offramp.lower(nn.ReLU().eval(), (randn(3),))
    program.save(tmp_path / "program")
    (tmp_path / "link.pte").symlink_to("program")
    (tmp_path / "notes").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in "m.offramp", "m.PT2", "m.tflite", "program", "link.pte", "notes":
        with pytest.raises(offramp.OfframpError, match="an ExecuTorch program"):
            write(nn.ReLU(), randn(3), path=tmp_path / name)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.usefixtures("toy_installed")
def test_a_backend_without_the_hook(path):
    with pytest.raises(offramp.OfframpError, match="'toy' has no delegate for ExecuTorch"):
        write(nn.ReLU(), randn(3), path=path, backends=["toy", "xnnpack"])
    assert owners(offramp.to_pte(nn.ReLU().eval(), (randn(3),), path=path)) == ["xnnpack"]


def test_without_executorch(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "executorch", None)
    assert importlib.util.find_spec("executorch") is None
    with pytest.raises(offramp.OfframpError, match="extra `pte`"):
        write(nn.ReLU(), randn(3), path=path)


def test_a_path_that_cannot_be_written(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "model.pte"):
        with pytest.raises(offramp.OfframpError, match="cannot write"):
            write(nn.ReLU(), randn(3), path=path)
    with pytest.raises(offramp.OfframpError, match="path must be"):
        write(nn.ReLU(), randn(3), path=None)


def test_a_dynamic_int_is_refused(path):
    module = net(lambda m, x, n: x * n)
    with pytest.raises(offramp.OfframpError, match="'n' is a dynamic Python int"):
        write(module, randn(3), 4, path=path, dynamic_shapes=(None, Dim.DYNAMIC))


def test_the_command(path):
    model, x, saved = nn.Linear(4, 2).eval(), randn(3, 4), path.with_suffix(".pt2")
    torch.export.save(torch.export.export(model, (x,)), saved)
    done = CliRunner().invoke(main, ["lower", str(saved), "-o", str(path), "--json"])
    assert done.exit_code == 0, done.output
    assert json.loads(done.stdout)["bytes"] == path.stat().st_size
    assert [delegate.id for delegate in delegates(path)[0]] == ["XnnpackBackend"]
    assert_close(load(path)(x), [model(x)])


@slow
def test_sizes_that_are_derived_and_that_a_delegate_never_sees_whole():
    def forward(m, x, y):
        halved = x[::2].cumsum(0)
        return m.fc(halved), (y[1:] + torch.arange(x.shape[0])[:, None]).relu() * x.shape[0]

    n = Dim("n", min=4, max=20)
    assert_runs(
        net(forward, fc=nn.Linear(3, 2)),
        *(randn(6, 3), randn(7, 3)),
        more=[(randn(size, 3), randn(size + 1, 3)) for size in (20, 5, 11)],
        dynamic_shapes=({0: n}, {0: n + 1}),
    )


@slow
def test_a_size_above_its_bound_is_an_error(path):
    write(nn.Linear(2, 2), randn(3, 2), path=path, dynamic_shapes=({0: Dim.DYNAMIC(max=5)},))
    assert load(path)(randn(5, 2))[0].shape == (5, 2)
    with pytest.raises(RuntimeError):
        load(path)(randn(6, 2))


def test_a_size_that_the_export_does_not_hold_for_is_an_error(path):
    def forward(x):
        return x * 2 if x.shape[0] % 3 != 0 and x.shape[1] > 3 else -x

    shapes = ({0: Dim.DYNAMIC(max=9), 1: Dim("n", min=4, max=9)},)
    write(net(lambda m, x: forward(x)), randn(4, 5), path=path, dynamic_shapes=shapes)
    for shape in (1, 5), (2, 4), (8, 9):
        assert_close(load(path)(x := randn(shape)), [forward(x)])
    for shape in (6, 5), (4, 3):
        with pytest.raises(RuntimeError):
            load(path)(randn(shape))


@slow
def test_sizes_that_must_go_together_are_checked(path):
    module = net(lambda m, x, y, z: x.sum(0) + y.sum((0, 1)) / y.shape[1] + z.sum() / z.shape[0])
    n, k = Dim("n", max=9), Dim("k", max=4)
    shapes = {0: n}, {1: n}, {0: 2 * k}
    write(module, randn(4, 3), randn(2, 4, 3), randn(4), path=path, dynamic_shapes=shapes)
    for size in 1, 9:
        args = randn(size, 3), randn(2, size, 3), randn(6)
        assert_close(load(path)(*args), [module(*args)])
    for first, second, third in (4, 5, 4), (5, 4, 4), (4, 4, 5):
        with pytest.raises(RuntimeError):
            load(path)(randn(first, 3), randn(2, second, 3), randn(third))


@slow
def test_the_trial_compares_mutated_inputs_and_exact_integers(path, monkeypatch):
    def forward(x, y, count):
        y.add_(1)
        x.mul_(2)
        return count + 1, None

    from offramp._integrations.executorch import writing

    args = randn(3), randn(2), torch.arange(3)
    write(forward, *args, path=path)
    run = writing._Trial._call
    for position in range(3):

        def wrong(trial, file, position=position):
            outputs = run(trial, file)
            outputs[position] = outputs[position] + 9
            return outputs

        monkeypatch.setattr(writing._Trial, "_call", wrong)
        with pytest.raises(offramp.OfframpError, match=f"result {position}"):
            write(forward, *args, path=path)


@slow
def test_a_branch_with_a_dynamic_size():
    def forward(m, x):
        return torch.cond(x[0, 0] > 0, lambda t: m.fc(t), lambda t: t[:, :2].cumsum(0), (x,))

    assert_runs(
        net(forward, fc=nn.Linear(3, 2)),
        torch.rand(4, 3),
        more=[(-torch.rand(8, 3),), (torch.rand(2, 3),)],
        dynamic_shapes=({0: Dim("n", min=2, max=8)},),
    )


def test_map_and_scan_are_unrolled_around_their_delegates():
    def forward(m, xs, start):
        def step(carry, x):
            following = m.fc(carry + x).tanh()
            return following, following * 2

        return scan(step, start, map_rows(lambda x, other: x * other, xs, start), reverse=True)

    module = net(forward, fc=nn.Linear(4, 4).requires_grad_(False))
    plan = assert_runs(module, randn(3, 4), randn(4), more=[(randn(3, 4), randn(4))])
    assert owners(plan).count("xnnpack") >= 2


@slow
@pytest.mark.parametrize("rows", [None, {0: Dim("n", max=300)}], ids=["long", "dynamic"])
def test_a_loop_that_cannot_be_unrolled_is_refused(rows, path):
    module = net(lambda m, xs: map_rows(torch.tanh, xs))
    with pytest.raises(offramp.OfframpError, match="fixed length from 1 to 256"):
        write(module, randn(257, 2), path=path, dynamic_shapes=(rows,))


@slow
def test_state_that_is_swapped_and_returned():
    def forward(m, x):
        old = m.a.clone()
        m.a.copy_(m.b)
        m.b.copy_(old)
        m.count.add_(1)
        return old, old.view(1, 3), x * m.a + m.count

    state = {"a": randn(3), "b": randn(3), "count": torch.tensor(5)}
    assert_runs(net(forward, **state), randn(3), more=[(randn(3),)] * 3)


@slow
def test_a_key_value_cache():
    def forward(m, x, position):
        m.cache.index_copy_(1, position, m.key(x))
        seen = (torch.arange(6) <= position)[None]
        return F.scaled_dot_product_attention(x, m.cache, m.cache, seen)

    steps = [(randn(2, 1, 4), torch.tensor([i])) for i in range(6)]
    module = net(forward, key=nn.Linear(4, 4), cache=torch.zeros(2, 6, 4))
    assert_runs(module, *steps[0], more=steps[1:])


@slow
def test_grouped_queries_of_a_dynamic_length_stay_in_one_delegate():
    def forward(m, x):
        heads = (layer(x).unflatten(-1, (-1, 4)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        y = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return m.q(y.transpose(1, 2).flatten(2))

    plan = assert_runs(
        net(forward, q=nn.Linear(24, 24), k=nn.Linear(24, 8), v=nn.Linear(24, 8)),
        randn(1, 5, 24),
        more=[(randn(1, 12, 24),), (randn(1, 2, 24),)],
        dynamic_shapes=({1: Dim("length", min=2, max=12)},),
    )
    assert owners(plan) == ["host", "xnnpack"]


@slow
def test_without_any_backend():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Flatten(), nn.LayerNorm(12))
    assert "xnnpack" not in owners(assert_runs(model, randn(1, 2, 3, 3), backends=()))


@slow
def test_random_and_data_dependent_results(path):
    write(lambda x: x.tanh() + torch.rand(50), torch.zeros(50), path=path)
    (drawn,) = load(path)(torch.zeros(50))
    assert 0 <= drawn.min() < drawn.max() < 1
    assert_runs(lambda x: (x * 2 > 0).nonzero(), randn(9), more=[(randn(9),)])


ALONE = """
import sys, torch
from executorch.runtime import Runtime
inputs, expected = torch.load(sys.argv[2])
(actual,) = Runtime.get().load_program(sys.argv[1]).load_method("forward").execute(inputs)
assert not any(name.startswith("offramp") for name in sys.modules)
error = (actual - expected).abs().max() / expected.abs().max()
assert error <= 1e-4, error
"""


@slow
@pytest.mark.parametrize("name", MODELS.split())
def test_reference_model_in_a_process_without_offramp(name, path):
    from benchmarks import reference_models  # Importing transformers takes seconds.

    module, args = reference_models.MODELS[name]()
    assert owners(write(module, *args, path=path)).count("xnnpack") == 1
    with torch.no_grad():
        torch.save((args, module(*args)), example := path.with_suffix(".pt"))
    done = subprocess.run([sys.executable, "-c", ALONE, path, example], capture_output=True)
    path.unlink()
    assert done.returncode == 0, done.stderr.decode()
