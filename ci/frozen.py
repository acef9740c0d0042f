"""An application that uses the parts of actkit that are imported late. ci/frozen builds it with PyInstaller."""

import sys
import warnings

import array_api_strict
import numpy as np
import pandas as pd

import actkit


@actkit.fuse
def brighten(image, gain):
    return np.clip(image / 255 * gain, 0, 1)


def main():
    import threadpoolctl

    x, image = np.float32([-1, 2]), np.full((480, 640), 51, np.uint8)
    assert actkit.backend_for(x).name == "numpy"
    assert actkit.kernel(lambda x: x * 2 + 1)(x).tolist() == [-1, 5]
    assert actkit.vjp(actkit.relu)(1, x).tolist() == [0, 1]
    assert actkit.relu(x, dtype="bfloat16").tolist() == [0, 2]
    assert float(actkit.sigmoid(array_api_strict.zeros(1))[0]) == 0.5
    assert actkit.relu(pd.DataFrame({"a": x, "b": [3, -4]})).to_dict("list") == {"a": [0, 2], "b": [3, 0]}
    assert actkit.moments(np.ma.array(x)) == (0.5, 2.25)
    assert (brighten(image, 2.5) == 0.5).all()
    with threadpoolctl.threadpool_limits(1):
        assert actkit.get_num_threads() == 1
    print(explained := brighten.explain(image, 2.5))
    assert "--fuses" not in sys.argv or "pass 1" in explained
    print("The frozen application works.")


if __name__ == "__main__":
    warnings.simplefilter("error")
    warnings.simplefilter("default", RuntimeWarning)  # or nothing is fused
    main()
