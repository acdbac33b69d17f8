"""`quantize=`, its error budget, and graphs from torchao's PT2E flow."""

import copy

import numpy as np
import pytest
import torch
from torch import nn, randn

import offramp
from cases import net
from lowering_checks import owners, reloaded
from offramp._compiler.exclusions import nothing_excluded
from offramp._compiler.quantize.replay import quantized_layers
from offramp._compiler.quantize.search import fewest_in_float
from offramp._compiler.reference import evaluate
from offramp._compiler.targets import target_of
from offramp.sdk import pack_int4
from quantization_checks import assert_quantizes, ran_in_float, relative_l2
from toy_backend import toy_installed  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def residual_net():
    def forward(m, x):
        y = m.pool(m.stem(x).relu())
        return m.head((y + m.conv(y)).relu().mean((2, 3)))

    layers = {"stem": nn.Conv2d(3, 8, 3), "pool": nn.MaxPool2d(2), "head": nn.Linear(8, 10)}
    return net(forward, conv=nn.Conv2d(8, 8, 3, padding=1), **layers).eval()


def tied_net():
    embed, head = nn.Embedding(4000, 128), nn.Linear(128, 4000, bias=False)
    head.weight = embed.weight
    return nn.Sequential(embed, nn.Linear(128, 128), nn.GELU(), head).eval()


def test_static_int8_leaves_the_integers_only_around_the_mean():
    program = assert_quantizes(residual_net(), randn(2, 3, 12, 12), scheme="int8")
    ops = [node.op for node in program.plan.partitions[0].nodes]
    assert ops.count("quant.quantize.default") == 2


def share_of_file(program, model, folder):
    program.save(folder / "q")
    return (folder / "q").stat().st_size / sum(p.nbytes for p in model.parameters())


@pytest.mark.parametrize(("scheme", "within"), [("int8", 0.05), ("int8-dynamic", 0.03)])
def test_a_tied_embedding_shrinks_and_is_stored_once(scheme, within, tmp_path):
    model, tokens = tied_net(), torch.randint(4000, (2, 9))
    program = assert_quantizes(model, tokens, scheme=scheme, within=within)
    assert share_of_file(program, model, tmp_path) <= 0.3


@pytest.mark.parametrize(("words", "scores", "bits"), [(4, 4000, 4.5), (4000, 4, 5)])
def test_a_block_of_32_four_bit_weights_has_one_scale(words, scores, bits, tmp_path):
    model = nn.Sequential(nn.Embedding(words, 128), nn.Linear(128, scores, bias=False)).eval()
    program = assert_quantizes(model, torch.randint(words, (2, 9)), scheme="int4", within=0.2)
    assert share_of_file(program, model, tmp_path) == pytest.approx(bits / 32, abs=0.005)


def test_a_tied_embedding_keeps_eight_bits_under_int4(tmp_path):
    embed, _, _, head = tied_net()
    model = nn.Sequential(embed, head).eval()
    program = assert_quantizes(model, torch.randint(4000, (2, 9)), scheme="int4", within=0.02)
    assert share_of_file(program, model, tmp_path) <= 0.3


@pytest.mark.parametrize(
    ("backend", "scheme"),
    [
        ("xnnpack", "int8"),
        ("xnnpack", "int8-dynamic"),
        ("mps", "int8"),
        ("qnn", "int8"),
        ("enn", "int8"),
    ],
)
def test_one_dimensional_convolutions_are_quantized(backend, scheme):
    model = nn.Sequential(nn.Conv1d(6, 8, 3, padding=1), nn.ReLU(), nn.Conv1d(8, 4, 3, 2)).eval()
    # Each item of the batch has a range of its own.
    x = randn(2, 6, 20) * torch.tensor([1.0, 2.0]).view(2, 1, 1)
    program = assert_quantizes(model, x, scheme=scheme, backend=backend)
    assert program.plan.quantization.layers == 2


def test_the_budget_keeps_the_sensitive_layer_in_float():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(5))).eval()
    # No scale passes this activation, so equalization cannot help.
    model[2] = nn.Sequential(model[2], nn.GELU()).eval()
    with torch.no_grad():
        # One huge channel, which the next layer scales back, swamps the others' share of 8 bits.
        model[2][0].bias[0] = 500
        model[3].weight[:, 0] *= 1e-4
    batches = [(randn(16, 32),) for _ in range(3)]
    options = {"backends": ["xnnpack"], "quantize": "int8-dynamic"}
    assert (
        offramp.lower(model, batches[0], calibration=batches, **options).plan.quantization.error
        > 0.1
    )

    program = reloaded(
        offramp.lower(model, batches[0], calibration=iter(batches), max_error=0.03, **options)
    )
    report, nodes = program.plan.quantization, program.plan.partitions[0].nodes
    assert [node.module for node in nodes if node.name in report.float_layers] == ["3"]
    actual, expected = (
        torch.cat([run(*batch) for batch in batches]).detach() for run in (program, model)
    )
    assert relative_l2(centred(actual), centred(expected)) == pytest.approx(report.error, rel=1e-3)
    assert report.error <= 0.03 and "1 in float, most sensitive first: 3" in str(program.plan)


@pytest.mark.parametrize("predictable", [True, False])
def test_the_search_meets_its_goal_in_few_runs(predictable):
    alone, tried = [1 / rank for rank in range(1, 201)], []

    def measure(kept):
        tried.append(kept)
        return np.linalg.norm(alone[kept:]) if predictable else float(kept < 150)

    kept, error = fewest_in_float(alone, measure, 0, measure(0), 0.2)
    assert len(tried) <= (2 if predictable else 13)
    assert error == measure(kept) <= 0.2 < measure(kept - 1)


def test_a_channel_with_a_bias_but_almost_no_weights_stays_on_integers():
    model = residual_net()
    with torch.no_grad():
        model.conv.weight[0] *= 1e-9
        model.head.weight[1] = 0
    assert_quantizes(model, randn(2, 3, 12, 12), scheme="int8")


def test_a_saved_report_replays_the_same_graph():
    model, x = residual_net(), randn(2, 3, 12, 12)
    options = {"quantize": "int8", "calibration": [(x,)], "max_error": 0.002}
    program = reloaded(offramp.lower(model, (x,), backends=["xnnpack"], **options))
    report = program.plan.quantization
    assert report.layers and report.float_layers
    graph = offramp.partition(model, (x,), backends=["xnnpack"])._planned[0].variants[0].model.graph
    replayed = quantized_layers(graph, report, [target_of("xnnpack")], nothing_excluded)
    (result,) = evaluate(replayed.graph(), [x], {})
    assert relative_l2(result, program(x)) < report.error / 2


def test_a_budget_that_nothing_meets_gives_the_float_model():
    model, x = residual_net(), randn(2, 3, 12, 12)
    program = offramp.lower(
        model, (x,), backends=["xnnpack"], quantize="int8", calibration=[(x,)], max_error=1e-5
    )
    assert program.plan.quantization.layers == 0
    assert relative_l2(program(x), model(x).detach()) < 1e-5


def test_an_excluded_module_stays_in_float():
    model, x = residual_net(), randn(2, 3, 12, 12)
    program = offramp.lower(
        model,
        (x,),
        backends=["xnnpack"],
        quantize="int8",
        calibration=[(x,)],
        exclude_modules=["conv"],
    )
    assert program.plan.quantization.layers == 2 and "torch" in owners(program)
    assert relative_l2(program(x), model(x).detach()) < 0.05


GOOD = (randn(2, 4),)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "needs an iterable of argument tuples"),
        ({"quantize": "int4", "max_error": 0.1}, "max_error needs an iterable"),
        ({"quantize": "int8", "calibration": GOOD[0]}, "needs an iterable"),
        ({"quantize": "int8", "calibration": []}, "calibration is empty"),
        ({"quantize": "int8", "calibration": GOOD}, "item 0 is a Tensor"),
        ({"quantize": "int8", "calibration": [GOOD, (randn(2, 5),)]}, "item 1 does not fit.*input"),
        ({"quantize": "int8", "calibration": [GOOD * 2]}, "item 0 does not fit"),
        ({"quantize": "int8", "calibration": [(GOOD[0] / 0,)]}, "NaN or infinity"),
        ({"quantize": "int3"}, "no quantization scheme 'int3'; it takes 'int8'"),
        ({"quantize": "int8", "backends": []}, "needs a vendor's backend"),
        ({"quantize": "int4", "max_error": -1}, "positive number"),
        ({"calibration": [GOOD]}, "needs a scheme"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(offramp.OfframpError, match=message):
        offramp.partition(nn.Linear(4, 2).eval(), GOOD, **{"backends": ["xnnpack"], **options})


def converted(model, args, **config):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as theirs
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    quantizer = theirs.XNNPACKQuantizer().set_global(
        theirs.get_symmetric_quantization_config(**config)
    )
    prepared = prepare_pt2e(torch.export.export(copy.deepcopy(model), args).module(), quantizer)
    prepared(*args)
    return convert_pt2e(prepared)


@pytest.mark.parametrize(
    "config", [{}, {"is_per_channel": True}, {"is_per_channel": True, "is_dynamic": True}], ids=str
)
def test_pt2e_graphs_run_on_integer_kernels(config):
    x = randn(2, 3, 12, 12)
    model = converted(residual_net(), (x,), **config)
    program = offramp.lower(model, (x,), backends=["xnnpack"], verify=True)
    assert owners(program) == ["xnnpack"] and not ran_in_float(program), program.plan
    assert relative_l2(reloaded(program)(x), model(x).detach()) < 0.02


def test_a_group_that_no_backend_takes_runs_in_float_and_says_so():
    x = randn(2, 3, 12, 12)
    model = converted(residual_net(), (x,), is_per_channel=True)
    program = offramp.lower(model, (x,), backends=["xnnpack"], exclude_ops=["conv2d"])
    assert relative_l2(reloaded(program)(x), model(x).detach()) < 0.02
    program = offramp.lower(model, (x,), backends=["toy"])
    assert [r.node.op for r in ran_in_float(program) if r.backend == "toy"][
        -1
    ] == "aten.linear.default"
    assert relative_l2(program(x), model(x).detach()) < 0.02


def test_packing_round_trips():
    integers = np.arange(-8, 8, dtype=np.int8).reshape(2, 8)
    assert pack_int4(integers)[0, 0] == 0x10
    halves = np.stack([pack_int4(integers) & 15, pack_int4(integers) >> 4], -1)
    np.testing.assert_array_equal(halves.reshape(integers.shape), integers + 8)


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize("mask", [0.0, -1e9, -torch.inf])
def test_neither_a_common_offset_nor_a_mask_hides_the_error(mask):
    torch.manual_seed(0)
    masked = torch.arange(40) >= 32
    model = net(
        lambda m, x: (m.head(x) - 100).masked_fill(masked, mask) if mask else m.head(x) - 100,
        head=nn.Linear(64, 40),
    ).eval()
    x = randn(256, 64)
    options = {"backends": ["xnnpack"], "quantize": "int4", "calibration": [(x,)]}
    kept = slice(32 if mask else None)
    actual, expected = offramp.lower(model, (x,), **options)(x), model(x).detach()
    true_error = relative_l2(centred(actual[:, kept]), centred(expected[:, kept]))
    assert true_error > 0.03
    report = offramp.partition(model, (x,), **options).quantization
    assert report.error == pytest.approx(true_error, rel=0.02)
    assert offramp.lower(model, (x,), max_error=0.02, **options).plan.quantization.layers == 0


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (nn.Linear(8, 8).double(), {}, r"float64\. Convert"),
        (nn.ReLU().double(), {}, "Leave quantize out"),
        (nn.Linear(8, 8), {"exclude_modules": [nn.Linear]}, "excluded modules"),
    ],
)
def test_finding_no_layer_to_quantize_is_an_error(model, options, reason):
    x = randn(2, 8, dtype=next(model.parameters(), randn(1)).dtype)
    with pytest.raises(offramp.OfframpError, match=f"finds no layer.*{reason}"):
        offramp.partition(model.eval(), (x,), backends=["xnnpack"], quantize="int4", **options)
