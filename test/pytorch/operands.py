"""Operands whose products and sums are exact, so that results can be compared bit for bit."""

import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def codes(device, *shape, dtype=E4M3):
    return torch.randint(-4, 5, shape).float().to(dtype).to(device)


def scales(device, *shape):
    return (2.0 ** torch.randint(-2, 3, shape)).to(device)


def row_scaled(device, m, n=40, k=64):
    """`scaled_mm`'s first four arguments."""
    return codes(device, m, k), codes(device, n, k).t(), scales(device, m, 1), scales(device, 1, n)


def product(a, b, scale_a, scale_b):
    """In float64, of scales that broadcast."""
    return (a.cpu().double() * scale_a.cpu()) @ (b.cpu().double() * scale_b.cpu())


def assert_equal(result, exact):
    assert result.shape == exact.shape
    torch.testing.assert_close(
        result.cpu().double(), exact.to(result.dtype).double(), rtol=0, atol=0
    )
