"""Samsung's own operator tests, read from ExecuTorch's wheel and run on the simulator.

They drive a `SamsungTester`, which would run each model on a phone. `Tester` takes its place.
"""

import ast
import importlib.metadata
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch

import lowering_checks

PACKAGE = "executorch.backends.samsung"


def samsungs_tests():
    for wheel in importlib.metadata.distributions(name="executorch"):
        folder = wheel.locate_file(f"{PACKAGE}.test.ops".replace(".", "/"))
        if paths := sorted(folder.glob("test_*.py")):
            return [
                pytest.param(path, case.name, test.name, id=f"{path.stem[5:]}-{test.name[5:]}")
                for path in paths
                for case in ast.parse(path.read_text()).body
                if isinstance(case, ast.ClassDef)
                for test in case.body
                if getattr(test, "name", "").startswith("test_")
            ]
    reason = "needs the wheel of executorch 1.5.1: that of 1.6.0 leaves Samsung's tests out"
    return [pytest.param(None, None, None, marks=pytest.mark.skip(reason=reason))]


class Tester:
    __test__ = False

    def __init__(self, module, inputs, compared):
        self.module, self.inputs, self.compared = module.eval(), inputs, compared
        self.is_quantized = False

    def quantize(self):
        from executorch.backends.samsung.quantizer import EnnQuantizer, Precision
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        quantizer = EnnQuantizer()
        quantizer.setup_quant_params(Precision.A8W8)
        observed = prepare_pt2e(torch.export.export(self.module, self.inputs).module(), quantizer)
        observed(*self.inputs)
        self.module, self.is_quantized = convert_pt2e(observed, fold_quantize=False), True
        return self

    def export(self, *args):
        """This and its aliases are steps that only concern ExecuTorch's own graphs."""
        return self

    check = check_not = check_count = to_executorch = export

    def to_edge_transform_and_lower(self):
        plan = lowering_checks.whole_graph_plan(self.module, self.inputs, "enn")
        assert lowering_checks.owners(plan) == ["enn"] and not plan.refusals, plan
        self.program = plan.lower(simulate=True)
        return self

    def run_method_and_compare_outputs(self, inputs=None, atol=1e-3, rtol=1e-3):
        inputs = inputs or self.inputs
        with torch.no_grad():
            actual, expected = self.program(*inputs), self.module(*inputs)
        torch.testing.assert_close(actual, expected, atol=atol, rtol=rtol, equal_nan=True)
        if not self.is_quantized:
            lowering_checks.assert_close(actual, expected)
        self.compared.append(self)
        return self


@pytest.mark.parametrize(("path", "case", "test"), samsungs_tests())
def test_is_wholly_delegated_and_right(path, case, test, monkeypatch):
    compared = []
    stand_ins = {
        "test.tester": {"SamsungTester": lambda module, args, _: Tester(module, args, compared)},
        "test.utils.utils": {"TestConfig": SimpleNamespace(chipset="E9955")},
        "serialization.compile_options": {"gen_samsung_backend_compile_spec": str},
    }
    with monkeypatch.context() as patch:
        for name, members in stand_ins.items():
            patch.setitem(sys.modules, f"{PACKAGE}.{name}", SimpleNamespace(**members))
        classes = runpy.run_path(str(path))
    torch.manual_seed(0)
    getattr(classes[case](test), test)()
    assert compared
