"""Each codec against torch's own casts, and against its definition in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftrain._state import rounding
from ftrain._state.codecs import NEAREST, SIGNED, SQUARES, Corrected, Rounded
from ftrain._state.slots import SlotSpec

from ..cases import assert_identical

HALVES = [torch.bfloat16, torch.float16]
CODECS = [SIGNED, SQUARES, *(kind(dtype) for kind in (Rounded, Corrected) for dtype in HALVES)]


def round_trip(codec, values, noise=NEAREST):
    spec = SlotSpec.of(codec)
    numbers = spec.encode(values, noise)
    parts = [each.to(dtype) for each, (dtype, _) in zip(numbers, spec.parts)]
    assert_identical([part.float() for part in parts], numbers)
    return parts, spec.decode(parts)


def rows(seed, exponent, codec):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(16, 128, generator=generator) * 2 ** (exponent - 12 * torch.rand(16, 128, generator=generator))
    values[0] = 2.0**exponent * (1 + torch.arange(-64, 64) * 2.0**-13)  # across a power of two
    values[1], values[2, ::2] = 0, 0
    return values.abs() if codec is SQUARES else values


@pytest.mark.parametrize("codec", CODECS, ids=repr)
@given(st.integers(0, 99), st.integers(-24, 12))
def test_encoding_a_decoded_value_changes_nothing(codec, seed, exponent):
    parts, decoded = round_trip(codec, rows(seed, exponent, codec), torch.rand(16, 128))
    assert_identical(round_trip(codec, decoded), (parts, decoded))


@pytest.mark.parametrize("dtype", HALVES)
@given(st.integers(0, 99), st.integers(-24, 12))
def test_weights_have_torchs_half_copy_and_eight_more_bits(dtype, seed, exponent):
    values, info = rows(seed, exponent, None), torch.finfo(dtype)
    assert_identical(round_trip(Rounded(dtype), values)[0], [values.to(dtype)])
    (half, _), decoded = round_trip(Corrected(dtype), values)
    assert_identical([half, half], [values.to(dtype), decoded.to(dtype)])
    assert ((decoded - values).abs() <= values.abs().clamp(min=info.tiny) * info.eps / 256).all()


@pytest.mark.parametrize(("codec", "power", "lowest", "highest"), [(SIGNED, 4, 6, 132), (SQUARES, 8, 26, 280)])
def test_codes_stand_for_the_documented_levels(codec, power, lowest, highest):
    codes = torch.arange(1, highest - lowest + 2, dtype=torch.float64)
    expected = 3 * ((codes + lowest - 1) / highest) ** power
    torch.testing.assert_close(codec.decode(codes.float(), torch.tensor(3.0)).double(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("codec", CODECS, ids=repr)
def test_stochastic_rounding_is_unbiased(codec):
    values = (0.1 + torch.rand(1, 128)).expand(4096, 128)
    bits = rounding.random_bits(rounding.counters(torch.arange(4096, dtype=torch.int32) * 128))
    errors = (round_trip(codec, values, rounding.uniform(bits, 1))[1] - values).double()
    assert errors.mean(0).norm() < 0.05 * (round_trip(codec, values)[1] - values)[0].norm()


def test_the_noise_is_the_documented_hash_and_independent_between_buffers_and_steps():
    def by_hand(counter, number):
        bits = counter * 0x9E3779B1 % 2**32
        bits = (bits ^ bits >> 16) * 0x85EBCA6B % 2**32
        return (((bits ^ bits >> 13) * 0x915F77F5 ** (number + 1) + 2**31) % 2**32) / 2**32

    counters = torch.arange(-50_000, 50_000, dtype=torch.int32)
    noise = [
        rounding.uniform(rounding.random_bits(counters + shift), k) for shift, k in [(0, 0), (0, 1), (0, 2), (1, 0)]
    ]
    assert noise[1][::9973].tolist() == pytest.approx([by_hand(c, 1) for c in counters[::9973].tolist()], abs=1e-6)
    assert (torch.corrcoef(torch.stack(noise)) - torch.eye(4)).abs().max() < 0.015
