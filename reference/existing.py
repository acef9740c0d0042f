"""Array functions of public libraries, by name, with arguments of the usual sizes, for `actkit.fuse` to wrap."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

IMAGE, SPECTROGRAM, AUDIO, ACTIVATIONS, BOXES = (384, 512, 3), (80, 3000), (30 * 16_000,), (512, 768), (25_200, 4)


class Existing(NamedTuple):
    path: str  # module:attribute
    arguments: Callable  # gives new positional arguments; a dictionary at their end holds the keywords
    writes: bool = False  # to its arguments

    def load(self):
        module, _, name = self.path.partition(":")
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))

    def new_arguments(self):
        args = self.arguments()
        return (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {})


def uniform(shape, low=0, high=1, dtype="float32", seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape).astype(dtype)


def photo(seed=0):
    return uniform(IMAGE, 0, 256, "uint8", seed)


def picture(seed=0):
    return uniform(IMAGE, seed=seed)


def lab(seed=0):
    return picture(seed) * np.float32([70, 60, 60]) + np.float32([20, -30, -30])


def activations(seed=0):
    return uniform(ACTIVATIONS, -4, 4, seed=seed)


def probabilities(seed=0):
    x = uniform(ACTIVATIONS, 0.01, seed=seed)
    return x / x.sum(-1, keepdims=True)


def one_hot():
    return np.eye(ACTIVATIONS[1], dtype=np.float32)[: ACTIVATIONS[0]]


def audio(seed=0):
    return uniform(AUDIO, -1, seed=seed)


def powers(shape=SPECTROGRAM):
    return 10 ** uniform(shape, -12, 2)


def fitted(name):
    return getattr(importlib.import_module("sklearn.preprocessing"), name)().fit(activations(1))


def _rows(module, arguments, names, writes=False):
    prefix = module.partition(".")[0]
    return {f"{prefix}/{name}": Existing(f"{module}:{name}", arguments, writes) for name in names.split()}


_NETWORK, _IMAGES, _AUDIO = "sklearn.neural_network._base", "transformers.image_transforms", "transformers.audio_utils"
_MEAN, _STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]

EXISTING = {
    **_rows(_NETWORK, lambda: (activations(),), "inplace_logistic inplace_relu inplace_softmax", writes=True),
    **_rows(_NETWORK, lambda: (np.tanh(activations()), activations(1)), "inplace_logistic_derivative", writes=True),
    **_rows(_NETWORK, lambda: (np.tanh(activations()), activations(1)), "inplace_tanh_derivative", writes=True),
    **_rows(_NETWORK, lambda: (activations().clip(0), activations(1)), "inplace_relu_derivative", writes=True),
    **_rows(_NETWORK, lambda: (one_hot(), probabilities()), "squared_loss log_loss binary_log_loss poisson_loss"),
    **_rows("sklearn.utils.extmath", lambda: (activations(),), "softmax"),
    **_rows("sklearn.preprocessing", lambda: (activations(),), "scale normalize minmax_scale maxabs_scale binarize"),
    **_rows("sklearn.preprocessing", lambda: (fitted("StandardScaler"), activations()), "StandardScaler.transform"),
    **_rows("sklearn.metrics", lambda: (audio(), audio(1)), "mean_absolute_error r2_score"),
    **_rows("scipy.special", lambda: (activations(), {"axis": -1}), "softmax log_softmax logsumexp"),
    **_rows("scipy.stats", lambda: (activations(), {"axis": -1}), "zscore skew kurtosis"),
    **_rows("scipy.stats", lambda: (probabilities(), {"axis": -1}), "gmean entropy"),
    **_rows("scipy.cluster.vq", lambda: (activations(),), "whiten"),
    **_rows("scipy.spatial.distance", lambda: (audio(), audio(1)), "canberra braycurtis cityblock chebyshev"),
    **_rows("scipy.integrate", lambda: (powers(),), "trapezoid"),
    **_rows("skimage.color", lambda: (photo(),), "rgb2gray rgb2hsv rgb2lab rgb2xyz rgb2ycbcr rgb2hed"),
    **_rows("skimage.color", lambda: (picture(),), "xyz2rgb xyz2luv"),
    **_rows("skimage.color", lambda: (lab(),), "lab2rgb lab2lch"),
    **_rows("skimage.color", lambda: (lab(), lab(1)), "deltaE_cie76 deltaE_ciede94"),
    **_rows("skimage.color", lambda: (uniform((*IMAGE[:2], 4)),), "rgba2rgb"),
    **_rows("skimage.exposure", lambda: (picture(), 0.8), "adjust_gamma"),
    **_rows("skimage.exposure", lambda: (picture(),), "adjust_log adjust_sigmoid"),
    **_rows("skimage.exposure", lambda: (photo(), {"in_range": (20, 200)}), "rescale_intensity"),
    **_rows("skimage.util", lambda: (photo(),), "img_as_float32"),
    **_rows("skimage.util", lambda: (picture(),), "img_as_ubyte"),
    **_rows("skimage.metrics", lambda: (photo(), photo(1)), "mean_squared_error peak_signal_noise_ratio"),
    **_rows(_IMAGES, lambda: (photo(), 1 / 255), "rescale"),
    **_rows(_IMAGES, lambda: (picture(), _MEAN, _STD), "normalize"),
    **_rows(_IMAGES, lambda: (uniform(BOXES, 0, 640),), "center_to_corners_format corners_to_center_format"),
    **_rows(_IMAGES, lambda: (photo(),), "rgb_to_id"),
    **_rows(_AUDIO, lambda: (powers(), {"db_range": 80}), "power_to_db amplitude_to_db"),
    **_rows(_AUDIO, lambda: (powers((8, *SPECTROGRAM)), {"db_range": 80}), "power_to_db_batch"),
    **_rows(_AUDIO, lambda: (uniform(SPECTROGRAM, 1, 8000), "slaney"), "hertz_to_mel"),
    **_rows(_AUDIO, lambda: (uniform(SPECTROGRAM, 0, 45), "slaney"), "mel_to_hertz"),
    **_rows("transformers.pipelines.text_classification", lambda: (activations(),), "sigmoid softmax"),
    **_rows(
        "transformers.models.wav2vec2.feature_extraction_wav2vec2",
        lambda: ([audio()], None),
        "Wav2Vec2FeatureExtractor.zero_mean_unit_var_norm",
    ),
}
