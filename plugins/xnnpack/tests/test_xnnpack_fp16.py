"""`fp16=True`: which kernels run, and that the limits of fp16 never give a wrong number."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import as_module, assert_close, owners
from offramp_xnnpack.runtime import adapter
from offramp_xnnpack.runtime.network import Network
from offramp_xnnpack.selftest import has_fp16_kernels
from pte_files import assert_runs, delegates, load

FP16 = [offramp.backend("xnnpack", fp16=True)]
LAYERS = "fully_connected", "convolution_2d", "deconvolution_2d"

pytestmark = pytest.mark.skipif(not has_fp16_kernels(), reason="this CPU has no fp16 kernels")


@pytest.fixture(autouse=True)
def _seeded_without_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def reruns(monkeypatch):
    """An entry for each call that ran again in float32."""
    calls, original = [], adapter.XnnpackAdapter.run

    def run(self, *arguments):
        if self._partition.fp16_checks is None:
            calls.append(self)
        return original(self, *arguments)

    monkeypatch.setattr(adapter.XnnpackAdapter, "run", run)
    return calls


def lowered(model, *args, **options):
    program = offramp.lower(model.eval(), args, backends=FP16, fallback=False, threads=1, **options)
    assert "xnnpack" in owners(program) and set(owners(program)) <= {"xnnpack", "host"}
    return program


def kernels(program, *args):
    """The operators that ran. XNNPACK's own profile decides which end in `_fp16`."""
    found, original = {}, Network.times
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Network, "times", lambda self: found.setdefault("first", original(self)))
        program.profile(*args)
    return [time.type for time in found["first"]]


def assert_fp16(program, model, *args, tolerance=1e-2):
    """Every layer ran in fp16, and the result is right."""
    names = kernels(program, *args)
    assert {f"{name}_fp16" for name in LAYERS} & set(names) and not set(LAYERS) & set(names), names
    assert_close(program(*args), model(*args), tolerance)
    return names


def cnn():
    def forward(m, x):
        x = F.relu6(m.stem(x))
        y = m.project(F.relu6(m.depthwise(x)))
        y = F.hardswish(m.large(y) + y)
        y = torch.cat([m.up(F.max_pool2d(y, 2)), m.deep(F.relu(m.wide(y)))], 1)
        return m.head(y.mean((2, 3))), y

    return net(
        forward,
        stem=nn.Conv2d(3, 16, 3, padding=1),
        depthwise=nn.Conv2d(16, 16, 3, padding=1, groups=16),
        project=nn.Conv2d(16, 8, 1),
        large=nn.Conv2d(8, 8, 7, padding=3, groups=8),
        up=nn.ConvTranspose2d(8, 4, 2, 2),
        wide=nn.Conv2d(8, 130, 1),
        deep=nn.Conv2d(130, 4, 3, padding=1),
        head=nn.Linear(8, 5),
    ).eval()


def transformer():
    def forward(m, x, mask):
        q, k, v = m.qkv(m.norm(x)).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        x = x + m.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + m.down(F.gelu(m.up(m.rms(x))))

    sizes = {"qkv": (32, 96), "out": (32, 32), "up": (32, 1100), "down": (1100, 32)}
    layers = {name: nn.Linear(*size) for name, size in sizes.items()}
    return net(forward, norm=nn.LayerNorm(32), rms=nn.RMSNorm(32), **layers).eval()


def tokens(length, scale=1.0, masked=-3.4e38):
    return randn(1, length, 32) * scale, torch.full((length, length), masked).triu(1)


def lengths():
    length = Dim("length", max=64)
    return {1: length}, {0: length, 1: length}


def test_convolutions_at_dynamic_sizes(reruns):
    model = cnn()
    shapes = ({0: Dim.DYNAMIC, 2: 2 * Dim("half", min=2, max=32)},)
    program = lowered(model, randn(2, 3, 8, 8), dynamic_shapes=shapes)
    for shape in (2, 3, 8, 8), (3, 3, 20, 8):
        names = assert_fp16(program, model, randn(shape))
    assert {"add_fp16", "hardswish_fp16", "deconvolution_2d_fp16"} <= set(names)
    assert not reruns


def test_norms_softmax_and_masks_stay_in_float32(reruns):
    model = transformer()
    program = lowered(model, *tokens(5), dynamic_shapes=lengths())
    for args in tokens(1), tokens(32, masked=-torch.inf), tokens(9, scale=1e6):
        names = assert_fp16(program, model, *args)
    assert {"softmax", "reduce_mean_squared", "batch_matrix_multiply"} <= set(names)
    assert not reruns


def test_weights_take_half_the_space(tmp_path):
    model, x = nn.Sequential(nn.Linear(256, 700), nn.ReLU(), nn.Linear(700, 256)), randn(32, 256)
    lowered(model, x).save(tmp_path / "m.offramp")
    assert (tmp_path / "m.offramp").stat().st_size < 0.52 * 4 * 2 * 256 * 700
    assert_fp16(offramp.load(tmp_path / "m.offramp"), model, x)


def test_the_default_has_no_fp16():
    model, x = nn.Linear(8, 8), randn(2, 8)
    assert kernels(offramp.lower(model, (x,), backends=["xnnpack"]), x) == ["fully_connected"]


def test_deep_dot_products_are_summed_in_float32(reruns):
    model, x = nn.Linear(20_000, 4), rand(3, 20_000)
    names = assert_fp16(lowered(model, x), model, x)
    assert names.count("fully_connected_fp16") == 40 and "add_fp16" not in names
    assert not reruns


@pytest.mark.parametrize("weight", [randn(4, 300) * 1e5, randn(4, 300) * 1e-5, rand(4, 300)])
def test_huge_or_tiny_weights_and_long_sums_stay_in_float32(weight):
    model, x = as_module(lambda x: F.linear(x, weight)), rand(2, 300)
    program = lowered(model, x)
    assert kernels(program, x) == ["fully_connected"]
    assert_close(program(x), model(x), 1e-5)


def saturating(depth=8):
    """Every result would be finite, and wrong, if an overflow went unnoticed."""

    def forward(m, x):
        return m.b(F.relu6(m.a(x))), (m.c(x) * 1e-6).tanh(), ((m.a(x) + m.c(x)) * 1e-6).sigmoid()

    model = net(forward, a=nn.Linear(depth, 8), b=nn.Linear(8, 2), c=nn.Linear(depth, 8))
    model.a.weight.normal_(), model.c.weight.normal_()
    return model.eval()


@pytest.mark.parametrize("depth", [8, 600])
def test_a_call_that_overflows_runs_again_in_float32(depth, reruns):
    model, x = saturating(depth), randn(4, depth)
    program = lowered(model, x)
    assert_fp16(program, model, x, tolerance=5e-2)
    assert not reruns
    one_nan = x.clone()
    one_nan[1, 2] = torch.nan
    for count, extreme in enumerate([x * 1e6, x.sign() * 6e4, one_nan], 1):
        assert_close(program(extreme), model(extreme), 1e-2)
        assert len(reruns) == count


def test_a_sum_of_two_layers_that_overflows(reruns):
    model = net(lambda m, x: (m.a(x) + m.b(x)).relu(), a=nn.Linear(1, 1), b=nn.Linear(1, 1))
    model.a.weight.fill_(1), model.b.weight.fill_(1)
    x = torch.tensor([[4e4]])
    assert_close(lowered(model, x)(x), model(x), 1e-4)
    assert reruns


def test_tiny_activations_run_again_in_float32():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 8, bias=False))
    program = lowered(model, x := randn(4, 8))
    for scale in 1e-2, 1e-4, 1e-7, 1e-25:
        assert_close(program(x * scale) / scale, model(x * scale) / scale, 1e-2)


def test_a_tiny_value_between_two_layers(reruns):
    model = nn.Sequential(nn.Linear(2, 8, bias=False), nn.ReLU(), nn.Linear(8, 8, bias=False))
    model[0].weight.normal_(std=2e-3), model[2].weight.normal_(std=1e3)
    x = randn(4, 2) * 0.05
    assert_close(lowered(model, x)(x), model(x), 1e-2)
    assert reruns


def test_a_clamp_keeps_limits_that_fp16_lacks():
    model, x = net(lambda m, x: m.a(x).clamp(min=1e-12), a=nn.Linear(8, 8)), randn(4, 8)
    assert lowered(model, x)(x).min() == torch.tensor(1e-12)


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "int4"])
def test_layers_that_are_not_quantized_run_in_fp16(scheme):
    depthwise = nn.Conv2d(32, 32, 7, padding=3, groups=32)
    model = net(lambda m, x: m.b(m.a(x).mean((2, 3))), a=depthwise, b=nn.Linear(32, 64))
    x = randn(2, 32, 4, 4)
    calibration = {"calibration": [(x,)]} if scheme == "int8" else {}
    program = lowered(model, x, quantize=scheme, **calibration)
    assert {"convolution_2d_fp16", "fully_connected"} <= set(kernels(program, x))
    assert_close(program(x), model(x), 0.15)


def test_a_cpu_without_fp16_kernels_runs_in_float32(monkeypatch):
    monkeypatch.setattr(adapter, "has_fp16_kernels", lambda: False)
    model, x = cnn(), randn(2, 3, 8, 8)
    program = lowered(model, x)
    assert not any(name.endswith("_fp16") for name in kernels(program, x))
    assert_close(program(x * 1e6), model(x * 1e6), 2e-3)


@pytest.mark.slow
def test_pte_files():
    options = {"backends": FP16, "tolerance": 1e-2}
    assert owners(assert_runs(cnn(), randn(2, 3, 8, 8), **options)) == ["xnnpack"]
    more = [tokens(2), tokens(40, scale=1e6)]
    plan = assert_runs(transformer(), *tokens(5), more=more, dynamic_shapes=lengths(), **options)
    assert not [refusal for refusal in plan.refusals if "linear" in str(refusal.node)]


@pytest.mark.slow
@pytest.mark.parametrize("depth", [8, 600])
def test_an_overflow_in_a_pte_gives_nan(depth, tmp_path):
    model, x, path = saturating(depth), randn(4, depth), tmp_path / "m.pte"
    shapes = ({0: Dim("rows", max=9000)},)
    offramp.to_pte(model, (x,), path=path, backends=FP16, dynamic_shapes=shapes)
    assert [delegate.id for delegate in delegates(path)[0]] == ["XnnpackBackend"]
    run = load(path)
    assert_close(run(x), list(model(x)), 5e-2)
    # The sum of these results is far beyond fp16, but each one fits.
    assert all(result.isfinite().all() for result in run(torch.full((9000, depth), 100.0)))
    x[3] = x[3].sign() * 6e4
    assert all(result.isnan().all() for result in run(x))


@pytest.mark.slow
def test_a_pte_has_16_bit_weights_and_scalar_results(tmp_path):
    model, x = net(lambda m, x: m.a(x).amax(), a=nn.Linear(256, 256)), randn(256)
    offramp.to_pte(model, (x,), path=tmp_path / "m.pte", backends=FP16)
    assert (tmp_path / "m.pte").stat().st_size < 0.55 * model.a.weight.nbytes
    assert_close(load(tmp_path / "m.pte")(x), [model(x)], 1e-2)
