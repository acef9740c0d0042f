"""A refused integer total changes nothing. tests/trace/test_wide_data.py checks which totals are refused."""

import numpy as np
import pytest

import actkit

FITS, OVERFLOWS = np.int64([[2**62, 5], [1, 2]]), np.int64([[1, 2], [2**62, 2**62]])
total = actkit.kernel(lambda x: x.sum(-1))


@pytest.mark.parametrize("backend", ["numpy", "cupy", "array-api", "torch"], indirect=True)
def test_every_out_keeps_its_values(backend):
    both = actkit.kernel(lambda x: (x.sum(-1), x > 1))
    for _ in range(2):  # the second round runs from the dispatch cache
        outs = backend.array(np.int64([7, 8])), backend.array(np.zeros((2, 2), bool))
        with pytest.raises(ValueError, match="has no int64 value"):
            both(backend.array(OVERFLOWS), out=outs)
        assert backend.numpy(outs[0]).tolist() == [7, 8] and not backend.numpy(outs[1]).any()
        assert both(backend.array(FITS), out=outs)[0] is outs[0]
        assert backend.numpy(outs[0]).tolist() == [2**62 + 5, 3]


def test_a_masked_out_keeps_its_values_and_its_mask():
    out = np.ma.MaskedArray(np.int64([7, 8]), [True, False])
    with pytest.raises(ValueError, match="has no int64 value"):
        total(np.ma.MaskedArray(OVERFLOWS), out=out)
    assert out.data.tolist() == [7, 8] and out.mask.tolist() == [True, False]
