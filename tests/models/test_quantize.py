import ml_dtypes
import numpy as np
import pytest

from nibble_models.quantize import quantize
from nibble_models.quantized import Form

INT4 = Form(4, 32)


@pytest.mark.parametrize("bits", [4, 8])
def test_searched_scales_beat_plain_rounding_and_weights_take_the_nearest_step(bits):
    zero = 2 ** (bits - 1)
    blocks = np.random.default_rng(0).normal(size=(9000, 32)).astype(ml_dtypes.bfloat16).astype(np.float32)
    result = quantize(blocks.reshape(-1, 96), Form(bits, 32))
    codes = result.codes if bits == 8 else np.stack([result.codes & 15, result.codes >> 4], axis=-1)
    scales = result.scales.reshape(-1, 1)
    errors = (codes.reshape(blocks.shape) - float(zero)) * scales - blocks

    def errors_with(scales):
        return np.rint(blocks / scales).clip(-zero, zero - 1) * scales - blocks

    assert np.all(np.abs(errors) <= np.abs(errors_with(scales)) + 1e-6)
    plain = errors_with(np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) / -zero)
    assert np.all((errors**2).sum(axis=1) <= (plain**2).sum(axis=1) + 1e-5)
    assert (errors**2).sum() < 0.92 * (plain**2).sum()


def test_4_bit_scales_fit_16_bits():
    scales = quantize(np.random.default_rng(0).normal(size=(50, 64)), INT4).scales
    np.testing.assert_array_equal(scales.astype(ml_dtypes.bfloat16).astype(np.float32), scales)


def test_the_weights_of_large_inputs_are_kept_closest():
    weights = np.random.default_rng(0).normal(size=(3000, 96)).astype(np.float32)
    sizes = np.ones(96, np.float32)
    sizes[[5, 40, 90]] = -10, 10, 10

    def error(result):
        return (((result.dequantize() - weights) * sizes) ** 2).sum()

    assert error(quantize(weights, INT4, sizes**2)) < 0.6 * error(quantize(weights, INT4))
    assert error(quantize(weights, INT4, 0 * sizes)) == pytest.approx(error(quantize(weights, INT4)), rel=1e-2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [0, 1e-45, 1e-30, 1e30])
def test_any_magnitude_is_quantized(size):
    weights = (np.linspace(-1, 1, 32) * size).astype(np.float32)[None]
    assert np.abs(quantize(weights, INT4).dequantize() - weights).max() <= max(size / 6, 2e-45)
