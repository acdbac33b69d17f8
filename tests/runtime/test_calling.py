"""The calling convention: arguments, results, sizes, and who owns which memory."""

import collections
import dataclasses
import math

import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import fake_programs
from fake_programs import LEAF, executable, f32, one_step
from offramp import Program
from offramp._ir.dims import apply, symbol
from offramp._ir.executable import Symbol, Tree
from offramp._ir.values import BIT_DTYPES, NUMPY_DTYPES
from offramp._runtime.tensors import to_array, to_tensor
from offramp.sdk import InputError, Value

N, M = symbol("n"), symbol("m")
X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def engine(monkeypatch):
    yield from fake_programs.installed(monkeypatch)


def doubling(*shape, **options):
    return Program(
        one_step(lambda x: [x * 2], [f32(*shape)], [f32(*shape)], results=LEAF, **options)
    )


def echo(*values, **signature):
    return Program(executable(values, values, **signature))


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


@pytest.mark.parametrize(
    "x",
    [
        X,
        np.asfortranarray(X),
        X[::-1, ::-1],
        np.broadcast_to(X[0], (2, 3)),
        X.astype(">f4"),
        read_only(X),
        np.frombuffer(b"\0" + X.tobytes(), "f4", offset=1).reshape(2, 3),
        X.view(np.memmap),
        np.float32(3),
        np.empty((0, 3), "f4"),
    ],
)
def test_any_array_gives_an_array(x):
    result = doubling(*x.shape)(x)
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, np.asarray(x * 2, "f4"), strict=True)


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor(X),
        torch.tensor(X).T,
        torch.ones(3).expand(2, 3),
        torch.tensor(X, requires_grad=True),
        torch.nn.Parameter(torch.tensor(X)),
        torch.tensor([1 + 2j]).conj().imag,
        torch.tensor(3.0),
        torch.empty(0, 3),
    ],
)
def test_any_tensor_gives_a_tensor(x):
    torch.testing.assert_close(doubling(*x.shape)(x), x * 2)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", sorted({*NUMPY_DTYPES, *BIT_DTYPES}))
def test_every_dtype_passes_through(dtype):
    x = torch.tensor([1, 2, 4]).to(getattr(torch, dtype))
    program = echo(Value(dtype, (3,)))
    (result,) = program(x)
    assert result.dtype == x.dtype
    assert torch.equal(result.view(torch.uint8), x.view(torch.uint8))
    np.testing.assert_array_equal(program(to_array(x))[0], to_array(x), strict=True)


def test_an_integer_tensor_is_not_taken_for_bits():
    with pytest.raises(InputError, match="dtype uint16, but the model was exported for bfloat16"):
        echo(Value("bfloat16", (1,)))(torch.ones(1, dtype=torch.uint16))


@pytest.mark.parametrize(
    ("args", "kwargs", "problem"),
    [
        ((), {}, r"input 'x' is missing; the program takes \(x\)"),
        ((X, X), {}, "too many positional inputs: 2"),
        ((X,), {"x": X}, "'x' is given twice"),
        ((X,), {"self": 1}, "without an input 'self'"),
        ((X.astype("f8"),), {}, "'x' has dtype float64, but the model was exported for float32"),
        ((torch.ones(2, 3).int(),), {}, "'x' has dtype int32"),
        ((X.T,), {}, r"'x' has shape \[3, 2\], but the model was exported for \[2, 3\]"),
        ((X[0],), {}, r"'x' has shape \[3\]"),
        ((X.tolist(),), {}, "'x' must be a tensor or a NumPy array.* not a list"),
        ((None,), {}, "not a NoneType"),
        ((torch.ones(2, 3, device="meta"),), {}, "'x' is not a dense tensor"),
        ((torch.ones(2, 3).to_sparse(),), {}, "'x' is not a dense tensor"),
    ],
)
def test_a_wrong_argument_is_named(args, kwargs, problem):
    with pytest.raises(InputError, match=problem):
        doubling(2, 3)(*args, **kwargs)


def test_keywords_bind_by_name():
    arguments = Tree("dict", (LEAF, LEAF), ("second", "first"))
    program = echo(f32(), f32(), arguments=arguments, positional=("first", "second", "third"))
    one, two = np.float32(1), np.float32(2)
    assert program(one, two) == program(one, second=two) == program(first=one, second=two) == (2, 1)
    with pytest.raises(InputError, match="without an input 'third'"):
        program(one, two, two)


def taking(tree, *values):
    return echo(*values, arguments=Tree("dict", (tree,), ("x",)), positional=("x",))


def test_nested_arguments_are_checked_and_named():
    program = taking(Tree("dict", (Tree("list", (LEAF, LEAF)),), ("pair",)), f32(2, 3), f32(3))
    assert program({"pair": (X, X[1])})[1].tolist() == [3, 4, 5]
    for bad, problem in [
        ({"pair": [X, X]}, r"x\['pair'\]\[1\]. has shape"),
        ({"pair": [X]}, "must be a list of 2, as it was in the export, not a list of 1"),
        ({"pair": [X, X[1]], "more": 1}, r"not a dict with \['pair', 'more'\]"),
        ([[X, X[1]]], "must be a dict"),
    ]:
        with pytest.raises(InputError, match=problem):
            program(bad)


@pytest.mark.parametrize(
    ("exported", "same", "others"),
    [
        (2, np.int64(2), [3, 2.0, "2", None, np.array([2, 2])]),
        (1, 1, [True]),
        (True, np.True_, [1, False]),
        (0.0, 0.0, [-0.0, 0]),
        (math.nan, float("nan"), [0.0]),
        ("mean", "mean", ["sum"]),
        (None, None, [X, 0]),
    ],
)
def test_a_literal_must_be_the_exported_one(exported, same, others):
    program = taking(Tree("literal", literal=exported))
    assert program(same) == ()
    for other in others:
        with pytest.raises(InputError, match=r"(?s)input 'x' is .* the export fixed it"):
            program(other)


def test_only_none_may_be_left_out():
    assert taking(Tree("literal"))() == ()
    with pytest.raises(InputError, match="'x' is missing"):
        taking(Tree("literal", literal=2))()


Bounds = collections.namedtuple("Bounds", "low high")


@dataclasses.dataclass
class Sample:
    data: object
    mask: object = None


torch.export.register_dataclass(Sample, serialized_type_name="tests.Sample")
SAMPLE = Tree("object", (LEAF,), ("data",), "tests.Sample", '[["data"], ["mask"]]')


def giving(tree):
    return echo(f32(2, 3), results=tree)(X)


def test_results_have_the_classes_that_the_process_knows():
    assert type(giving(SAMPLE)) is Sample
    bounds = giving(
        Tree("namedtuple", (LEAF, Tree("literal", literal=1)), Bounds._fields, "Bounds")
    )
    assert (type(bounds), bounds.high) == (Bounds, 1)
    top = giving(Tree("namedtuple", (LEAF, Tree("literal")), ("values", "indices"), "topk"))
    assert type(top) is torch.return_types.topk


def test_an_unknown_class_has_a_stand_in_and_is_not_imported(capsys):
    record = giving(dataclasses.replace(SAMPLE, name="this.Zen"))
    assert record.data is record["data"] is record[0] is record[:1][0] is record.to_tuple()[0]
    assert not hasattr(record, "mask")
    name = pytree.SUPPORTED_SERIALIZED_TYPES[collections.defaultdict].serialized_type_name
    context = '{"default_factory_module": "this", "default_factory_name": "s", "dict_context": []}'
    giving(Tree("object", (LEAF,), ("data",), name, context))
    assert "Zen of Python" not in capsys.readouterr().out
    assert giving(Tree("namedtuple", (LEAF,), ("field",), "Unknown")).field.shape == (2, 3)
    assert type(giving(Tree("namedtuple", (LEAF,), ("a=1): #",), "not a name"))) is tuple


def test_arguments_of_the_models_classes():
    program = taking(SAMPLE, f32(2, 3))
    assert program(Sample(X))[0].tolist() == program({"data": X})[0].tolist() == X.tolist()
    with pytest.raises(InputError, match=r"must be a tests\.Sample"):
        program(Sample(None, mask=X))
    program = taking(Tree("namedtuple", (LEAF, LEAF), Bounds._fields, "Bounds"), f32(2, 3), f32(3))
    assert program(Bounds(X, X[0]))[1].shape == (3,)
    with pytest.raises(InputError, match="must be a Bounds"):
        program(collections.namedtuple("Bounds", "high low")(X, X[0]))


def test_without_tensor_inputs_results_are_tensors_since_torch_is_imported():
    (result,) = Program(executable([], [Value.of(X)]))()
    torch.testing.assert_close(result, torch.tensor(X))


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_results_share_memory_with_nothing(convert):
    weight = read_only(X + 10)

    def views(x):
        fresh = x + 1
        through_torch = [to_array(to_tensor(array, "float32")[:]) for array in (x, weight, fresh)]
        return [x[:], weight[:], fresh, fresh[:], *through_torch]

    x, made, constant = f32(2, 3), [f32(2, 3) for _ in range(7)], Value.of(X + 20)
    outputs = [*made, made[2], x, constant]
    program = Program(executable([x], outputs, [fake_programs.step(views, [x], made)]))
    given = convert(X)
    for _ in range(2):
        for result, offset in zip(program(given), [0, 10, 1, 1, 0, 10, 1, 1, 0, 20], strict=True):
            assert result.tolist() == (X + offset).tolist()
            result[...] = -1
    assert given.tolist() == X.tolist()


def test_a_fresh_result_is_not_copied():
    made = []
    program = Program(one_step(lambda x: made.append(x + 1) or made, [f32(2, 3)], [f32(2, 3)]))
    assert program(X)[0] is made[0]


def accumulating():
    """y += x; return y"""
    x, y, total = f32(3), f32(3), f32(3)
    add = fake_programs.step(lambda x, y: [x + y], [x, y], [total])
    return Program(executable([x, y], [total, total], [add], mutated=(1,)))


@pytest.mark.parametrize("convert", [np.array, lambda x: x.astype(">f4"), torch.tensor])
def test_a_mutated_input_is_written_back(convert):
    program, matrix = accumulating(), convert(X.T.copy())
    (first,) = program(matrix[:, 0], matrix[:, 1])
    program(matrix[:, 0], matrix[:, 1])
    assert matrix.T.tolist() == [[0, 1, 2], [3, 6, 9]]
    assert first.tolist() == [3, 5, 7]


def test_autograd_learns_of_a_mutation():
    weight, total = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (weight * total).sum()
    accumulating()(torch.ones(3), total)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inputs_can_swap_their_contents():
    x, y = f32(3), f32(3)
    a, b = X[0].copy(), X[1].copy()
    Program(executable([x, y], [y, x], mutated=(0, 1)))(a, b)
    assert [b.tolist(), a.tolist()] == X.tolist()


def test_an_input_that_cannot_be_mutated_is_refused():
    row = torch.zeros(4)
    for x, y, problem in [
        (row[:3], row[1:], "it shares memory with input 'x'"),
        (X[0], read_only(X[1]), "it cannot be written to"),
        (X[0], row[:1].expand(3), "its elements share memory"),
    ]:
        with pytest.raises(InputError, match=f"'y' is changed by the model, but {problem}"):
            accumulating()(x, y)
    assert not row.any()


def ones(*shapes):
    return [np.ones(shape, "f4") for shape in shapes]


def test_symbols_are_solved_in_any_order():
    symbols = Symbol("n", 1, 8), Symbol("m", 2)
    program = echo(f32(N * M), f32(2 * N + 1), f32(M, N), symbols=symbols)
    for n, m in [(1, 2), (8, 50), (1, 2)]:
        assert program(*ones(n * m, 2 * n + 1, (m, n)))[2].shape == (m, n)
    for shapes, problem in [
        ((18, 19, (2, 9)), "'y' has size 19 on axis 0, outside the range .*: 3 to 17"),
        ((3, 7, (1, 3)), "'z' has size 1 on axis 0, outside the range .*: 2 or more"),
        ((6, 7, (2, 4)), "'z' has size 4 on axis 1, but it must be n = 3, since input 'y' has"),
        ((6, 8, (2, 3)), r"'y' has size 8 on axis 0, but it must be 2\*n \+ 1 = 7"),
    ]:
        with pytest.raises(InputError, match=problem):
            program(*ones(*shapes))


def test_a_size_of_the_wrong_form_is_named():
    with pytest.raises(InputError, match=r"size 5 on axis 0, but it must be of the form 2\*n"):
        doubling(2 * N, symbols=(Symbol("n"),))(*ones(5))


def test_a_guard_is_checked():
    program = doubling(N, symbols=(Symbol("n"),), guards=(apply("==", N % 4, 0),))
    assert program(*ones(8)).shape == (8,)
    with pytest.raises(InputError, match=r"condition .*n % 4.* input 'x' has size 6 on axis 0"):
        program(*ones(6))


def test_a_dynamic_int_binds_its_symbol():
    inputs = [f32(3), Value("py_int", ())]
    options = {"symbols": (Symbol("n", 0, 3),), "integers": ((1, "n"),)}
    program = Program(
        one_step(lambda x, n: [x[:n], n], inputs, [f32(N), Value("py_int", ())], **options)
    )
    head, count = program(torch.ones(3), np.int64(2))
    assert (head.tolist(), count, type(count)) == ([1, 1], 2, int)
    with pytest.raises(InputError, match=r"'y' is 4, outside the range .*: 0 to 3"):
        program(torch.ones(3), 4)
    with pytest.raises(InputError, match="'y' must be a Python int, not a float"):
        program(torch.ones(3), 2.0)


def test_an_empty_batch_does_not_reach_the_engine():
    program = Program(one_step(None, [f32(N, 3)], [f32(N, 5)], symbols=(Symbol("n"),)))
    assert program(X[:0])[0].shape == (0, 5)
