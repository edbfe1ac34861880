import pytest
import torch

from hopmix.training.ganhopper import metrics


def test_wilsons_interval():
    assert metrics.share(torch.arange(50) < 45) == pytest.approx((0.9, 0.786, 0.957), abs=1e-3)
    assert metrics.share(torch.ones(50)) == pytest.approx((1, 0.929, 1), abs=1e-3)


def test_kid_by_hand_and_with_rows_left_out():
    # With the kernel (ab + 1)³: 8 within x, 1 within y and 1 across.
    assert metrics.kid(torch.ones(3, 1), torch.zeros(3, 1))[0] == 7
    x, y = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    _, without_x, without_y = metrics.kid(x, y)
    assert without_x[0] == pytest.approx(metrics.kid(x[1:], y)[0])
    assert without_y[-1] == pytest.approx(metrics.kid(x, y[:-1])[0])


def test_the_gap_runs_from_the_inputs_to_fresh_real_photos():
    inputs, real, fresh = torch.randn(3, 200, 8, generator=torch.Generator().manual_seed(0))
    assert metrics.gap_closed(inputs + 1, inputs + 1, real) == (0, 0, 0)
    closed = metrics.gap_closed(inputs + 1, fresh, real)
    assert 0.95 < closed.low < 1 < closed.high < 1.05


def test_likeness_counts_outputs_that_are_nearest_their_own_input():
    inputs = torch.rand(4, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert metrics.likeness(inputs, inputs[[0, 1, 3, 2]] * 0.9).value == 0.5
    assert metrics.likeness(inputs, inputs * torch.linspace(0.02, 0.3, 32) - 0.9).value == 1


def test_the_frechet_distance_by_its_definition():
    x, y = torch.randn(2, 50, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = y @ torch.diag(torch.arange(1.0, 7)).double() + 1
    a, b = x.T.cov(), y.T.cov()
    root = torch.linalg.eigvals(a @ b).real.sqrt().sum()
    expected = (x.mean(0) - y.mean(0)).square().sum() + a.trace() + b.trace() - 2 * root
    assert (metrics.frechet(x, y), metrics.frechet(x, x)) == pytest.approx(
        (expected.item(), 0), abs=1e-6
    )


def test_rank_correlation_shares_ranks_among_ties():
    a = torch.tensor([1.0, 2, 3, 4])
    assert metrics.rank_correlation(a, a**3) == pytest.approx(1)
    assert metrics.rank_correlation(a, torch.tensor([1.0, 1, 0, 0])) == pytest.approx(-(0.8**0.5))
    assert metrics.rank_correlation(a, torch.ones(4)) == 0
