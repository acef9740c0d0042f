"""The test cases that ONNX publishes for each operator: they pass, or ask for something that is refused by name."""

import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import actkit
from tests.onnx.test_operators import onnx

pytestmark = pytest.mark.slow

REFUSED = {
    r"_training_mode": (ValueError, "training is not implemented"),
    r"quantizelinear_(float[46]e|u?int2\b)": (TypeError, r"holds \w+ data; convert it"),
}


@pytest.fixture(scope="module")
def cases():
    """Those of a single node. The others spell an operator out in simpler ones."""
    loader = pytest.importorskip("onnx.backend.test.case.node", reason="it makes the cases")
    with warnings.catch_warnings(action="ignore"):
        return [case for case in loader.collect_testcases(None) if len(case.model.graph.node) == 1]


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def run(case, inputs):
    (node,) = case.model.graph.node
    operator = actkit.onnx.lookup(node.op_type, opset=case.model.opset_import[0].version)
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type == "LayerNormalization":
        attributes["outputs"] = len(node.output)
    given = map(as_array, inputs)
    results = operator(*(next(given) if name else None for name in node.input), **attributes)
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("op_type", sorted(actkit.onnx.OPERATORS))
def test_an_operator_passes_its_node_cases(cases, op_type):
    own = [case for case in cases if case.model.graph.node[0].op_type == op_type]
    assert own
    for case in own:
        refusal = next((refusal for pattern, refusal in REFUSED.items() if re.search(pattern, case.name)), None)
        for inputs, outputs in case.data_sets:
            if refusal:
                with pytest.raises(refusal[0], match=refusal[1]):
                    run(case, inputs)
                continue
            for result, expected in zip(run(case, inputs), map(as_array, outputs), strict=True):
                if expected.itemsize == 1 or expected.dtype.kind in "iu":
                    assert_array_equal(result, expected, err_msg=case.name, strict=True)
                else:
                    assert_allclose(result, expected, case.rtol, case.atol, err_msg=case.name, strict=True)
