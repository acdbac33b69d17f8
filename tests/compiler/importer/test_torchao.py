"""Models whose weights are tensor subclasses, above all those of torchao's `quantize_`."""

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import offramp
from cases import net
from lowering_checks import assert_close, owners, reloaded
from offramp._torch_internals.pt2 import load_pt2
from offramp.sdk import pack_int4
from pte_files import assert_runs
from quantization_checks import ran_in_float, relative_l2

ao = pytest.importorskip("torchao.quantization")

ASYMMETRIC = ao.MappingType.ASYMMETRIC
WEIGHTS = 2 * 64 * 128
# Rounding the activations in another way than eager does moves a result by about 1%.
EXACT, ROUNDED = 1e-5, 0.02


def static(**options):
    return ao.Int8StaticActivationInt8WeightConfig(
        act_quant_scale=torch.full((1, 1, 1), 0.03), granularity=ao.PerTensor(), **options
    )


def weight_only(dtype, group, **options):
    granularity = ao.PerGroup(group) if group else ao.PerAxis(0)
    return ao.IntxWeightOnlyConfig(dtype, granularity, **options)


def dynamic(dtype, group, **options):
    return ao.Int8DynamicActivationIntxWeightConfig(dtype, ao.PerGroup(group), **options)


# Each config, the bits that a weight takes in the file, and the error against eager.
CONFIGS = {
    "w8": (ao.Int8WeightOnlyConfig(), 8, EXACT),
    "w8 tensor": (ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()), 8, EXACT),
    "w8 groups": (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), 8, EXACT),
    "w4": (weight_only(torch.int4, None), 4, EXACT),
    "w4 groups": (weight_only(torch.int4, 32), 4, EXACT),
    "w3 asymmetric": (weight_only(torch.int3, 32, mapping_type=ASYMMETRIC), 4, EXACT),
    "8da8w": (ao.Int8DynamicActivationInt8WeightConfig(), 8, ROUNDED),
    "8da8w asymmetric": (
        ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC),
        8,
        ROUNDED,
    ),
    "8da8w 7 bits": (ao.Int8DynamicActivationInt8WeightConfig(reduce_range=True), 8, 2 * ROUNDED),
    "8da4w": (dynamic(torch.int4, 32), 4, ROUNDED),
    "8da4w asymmetric": (dynamic(torch.int4, 32, weight_mapping_type=ASYMMETRIC), 4, ROUNDED),
    "8da6w": (dynamic(torch.int6, 16), 8, ROUNDED),
    "static": (static(), 8, EXACT),
    "static asymmetric": (
        static(
            act_mapping_type=ASYMMETRIC,
            act_quant_zero_point=torch.full((1, 1, 1), 5, dtype=torch.int8),
        ),
        8,
        EXACT,
    ),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)).eval()


def quantized(name, model=None, **options):
    model = model or mlp()
    ao.quantize_(model, CONFIGS[name][0], **options)
    return model


def on_integers(*given, **options):
    program = offramp.lower(*given, backends=["xnnpack"], fallback=False, **options)
    assert owners(program) == ["xnnpack"] and not ran_in_float(program), program.plan
    return program


def error(program, model, x):
    with torch.no_grad():
        return relative_l2(program(x).float(), model(x).float())


def saved(program, tmp_path):
    program.save(tmp_path / "model.offramp")
    return (tmp_path / "model.offramp").read_bytes()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_config_runs_on_the_integer_kernels(name, tmp_path):
    model, x, (_, bits, tolerance) = quantized(name), randn(2, 4, 64), CONFIGS[name]
    program = on_integers(model, (x,), verify=True)
    assert error(reloaded(program), model, x) < tolerance
    # The scales, the biases and the graph take the rest.
    assert len(saved(program, tmp_path)) < WEIGHTS * bits // 8 + 14_000


@pytest.mark.parametrize("name", ["w8", "8da8w", "8da4w", "w4 groups"])
def test_the_file_holds_the_checkpoints_own_integers_and_scales(name, tmp_path):
    model = quantized(name)
    contents = saved(on_integers(model, (randn(4, 64),)), tmp_path)
    for layer in model[::2]:
        integers, scale = layer.weight.qdata.numpy(), layer.weight.scale.detach().numpy()
        count = scale.shape[1] if name == "w4 groups" else 1
        for block, scales in zip(np.hsplit(integers, count), np.hsplit(scale, count), strict=True):
            assert (pack_int4(block) if CONFIGS[name][1] == 4 else block).tobytes() in contents
            assert scales.tobytes() in contents


@pytest.mark.parametrize("name", ["8da8w", "w3 asymmetric"])
def test_an_exported_program_with_dynamic_sizes_is_left_as_it_was(name):
    model = quantized(name)
    weights = dict(model.named_parameters())
    exported = torch.export.export(
        model, (randn(2, 4, 64),), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},)
    )
    code, program = exported.graph_module.code, on_integers(exported)
    assert error(program, model, randn(3, 7, 64)) < CONFIGS[name][2]
    assert exported.graph_module.code == code and exported.state_dict.keys() == weights.keys()
    assert type(model[0]) is nn.Linear
    assert all(model.get_parameter(key) is weight for key, weight in weights.items())


def test_a_saved_program_and_unwrapped_weights(tmp_path):
    from torchao.utils import unwrap_tensor_subclass

    model, x, path = quantized("w8"), randn(4, 64), tmp_path / "model.pt2"
    torch.export.save(torch.export.export(model, (x,)), path)
    with path.open("rb") as file:
        assert error(on_integers(load_pt2(file, trusted=True)), model, x) < EXACT
    unwrap_tensor_subclass(model)
    assert error(on_integers(model, (x,)), model, x) < EXACT


@pytest.mark.parametrize("name", ["8da4w", "w3 asymmetric"])
def test_a_pte_file(name):
    pytest.importorskip("executorch")
    tolerance = max(1e-4, CONFIGS[name][2])
    plan = assert_runs(quantized(name), randn(4, 64), tolerance=tolerance, fallback=False)
    assert [partition.backend for partition in plan.partitions] == ["xnnpack"]
    assert not plan.refusals


@pytest.mark.parametrize("name", ["w8", "8da8w", "8da4w"])
def test_bfloat16_scales(name, tmp_path):
    model, x = quantized(name, mlp().bfloat16()), randn(4, 64).bfloat16()
    program = offramp.lower(model, (x,), backends=["xnnpack"], fallback=False)
    assert owners(program).count("xnnpack") == 1 and not ran_in_float(program), program.plan
    assert program(x).dtype == torch.bfloat16 and error(program, model, x) < ROUNDED
    assert len(saved(program, tmp_path)) < 2 * WEIGHTS


def test_an_embedding_tied_to_the_output_layer_is_stored_once(tmp_path):
    model = nn.Sequential(nn.Embedding(256, 64), nn.Linear(64, 256, bias=False)).eval()
    quantized("w8", model, filter_fn=lambda module, _: module is model[0])
    model[1].weight, ids = model[0].weight, torch.randint(256, (2, 5))
    program = offramp.lower(model, (ids,), backends=["xnnpack"], fallback=False)
    assert owners(program) == ["host", "xnnpack"] and not ran_in_float(program)
    assert error(program, model, ids) < EXACT
    assert saved(program, tmp_path).count(model[0].weight.qdata.numpy().tobytes()) == 1


def test_a_weight_only_convolution_runs_in_float_and_says_so():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3)).eval(), randn(1, 8, 6, 6)
    quantized("w4", model, filter_fn=lambda module, _: module is model[0])
    program = offramp.lower(model, (x,), backends=["xnnpack"], fallback=False)
    assert owners(program) == ["xnnpack"] and ran_in_float(program)
    assert error(program, model, x) < EXACT


def test_quantize_takes_only_the_layers_that_are_still_float(tmp_path):
    model, x = quantized("w4", filter_fn=lambda _, name: name == "0"), randn(4, 64)
    program = on_integers(model, (x,), quantize="int8-dynamic")
    assert program.plan.quantization.layers == 1 and error(program, model, x) < ROUNDED
    assert pack_int4(model[0].weight.qdata.numpy()).tobytes() in saved(program, tmp_path)
    with pytest.raises(offramp.OfframpError, match="Leave quantize out"):
        on_integers(quantized("w8"), (x,), quantize="int8-dynamic")


def test_an_excluded_layer_runs_in_pytorch():
    model, x = quantized("w8"), randn(4, 64)
    program = offramp.lower(model, (x,), backends=["xnnpack"], exclude_modules=["0"])
    assert owners(program) == ["torch", "xnnpack"] and error(program, model, x) < EXACT


@pytest.mark.parametrize("shape", [(8,), (8, 1), (1,)], ids=["columns", "rows", "one"])
def test_integer_weights_written_by_hand(shape, tmp_path):
    weight = torch.randint(-128, 128, (8, 64), dtype=torch.int8)
    model = net(lambda m, x: nn.functional.linear(x, m.weight.float()) * m.scale).eval()
    model.weight, model.scale, x = weight, torch.rand(shape), randn(8, 64)
    program = on_integers(model, (x,))
    assert error(program, model, x) < EXACT
    assert (weight.numpy().tobytes() in saved(program, tmp_path)) == (shape != (8, 1))


class Scaled(torch.Tensor):
    """It implements the pieces of `linear`, such as `t` and `addmm`, and not the whole."""

    def __new__(cls, inner, factor):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=factor.dtype)

    def __init__(self, inner, factor):
        self.inner, self.factor = inner, factor

    def __tensor_flatten__(self):
        return ["inner", "factor"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Scaled(**tensors)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        assert name != "linear"
        if name in ("detach", "clone", "t"):
            return Scaled(op(args[0].inner), args[0].factor)
        plain = [a.inner * a.factor if isinstance(a, Scaled) else a for a in args]
        return op(*plain, **kwargs or {})


@pytest.mark.parametrize("kind", ["float8", "nf4", "by hand"])
def test_other_subclasses_are_unwrapped(kind):
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

    model, x = mlp(), randn(4, 64)
    floats = model[0].weight.detach()
    if kind == "float8":
        ao.quantize_(model, ao.Float8WeightOnlyConfig())
    else:
        weight = to_nf4(floats, 32, 2) if kind == "nf4" else Scaled(floats, torch.tensor(0.3))
        model[0].weight = nn.Parameter(weight, requires_grad=False)
        quantized("w8 groups", model, filter_fn=lambda _, name: name == "2")
    program = offramp.lower(model, (x,), backends=["xnnpack"], fallback=False)
    assert owners(program) == ["xnnpack"] and not ran_in_float(program)
    assert_close(program(x), model(x).detach())


def test_state_beside_quantized_weights():
    model = net(lambda m, x: m.total.add_(m.mlp(x)) * 2, mlp=quantized("w8")).eval()
    model.register_buffer("total", torch.zeros(4, 64))
    program = on_integers(model, (x := randn(4, 64),))
    assert error(program, model, x) < EXACT and error(program, model, -x) < EXACT
