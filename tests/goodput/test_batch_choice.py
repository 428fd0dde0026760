import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from psstrategy.consistency.batch_size import BatchSizeController
from psstrategy.goodput.batch_choice import BatchConfig, BatchSizeLimits, BatchSizeOptimizer
from psstrategy.goodput.noise import GradientNoise

WORKER_COUNT = 2


def get_step_seconds(config):
    return 1e-3 + config.accumulation_steps * (1e-4 + 2e-6 * config.batch_size)


def compute_goodput(config, noise):
    return noise.compute_gain(WORKER_COUNT * config.sample_count, 1) / get_step_seconds(config)


def simulate_leases(controller, noise, jitter=0.03, lease_count=300, seed=0, epoch_size=10**6):
    """Return the controller's config at each lease, given simulated noisy timings."""
    rng, configs = np.random.default_rng(seed), []
    controller.noise = noise
    for _ in range(lease_count):
        for _ in range(
            controller.plan_batches(WORKER_COUNT, 8, epoch_size)
            // controller.config.accumulation_steps
        ):
            duration = get_step_seconds(controller.config) * (1 + jitter * rng.standard_normal())
            controller.record_step_time(WORKER_COUNT * controller.config.sample_count, duration)
        configs.append(controller.config)
    return configs


@pytest.mark.parametrize("scale", [3, 100, 3000, 100_000])
@pytest.mark.parametrize("max_atomic_size", [128, 8192])
def test_size_converges_to_best_goodput_despite_noisy_timings(scale, max_atomic_size):
    limits, noise = BatchSizeLimits(16, 8192, max_atomic_size), GradientNoise(1, scale)
    configs = simulate_leases(BatchSizeController(limits), noise, seed=scale)
    best = max(compute_goodput(limits.split_step(size), noise) for size in range(16, 8193, 8))
    assert compute_goodput(configs[-1], noise) > best / 1.07
    assert len(set(configs[10:])) == 1


def test_size_changes_only_for_a_gain_above_five_percent():
    limits, current, optimizer = (
        BatchSizeLimits(16, 8192, 8192),
        BatchConfig(512, 1),
        BatchSizeOptimizer(500),
    )
    for size in (32, 128, 2048, 512):
        for _ in range(30):
            optimizer.record_step_time(BatchConfig(size, 1), get_step_seconds(BatchConfig(size, 1)))
    for scale in np.geomspace(30, 30_000, 40):
        noise = GradientNoise(1, scale)
        best = max(compute_goodput(BatchConfig(size, 1), noise) for size in range(128, 4097, 16))
        gain, has_changed = (
            best / compute_goodput(current, noise),
            optimizer.choose_config(current, limits, noise, WORKER_COUNT) != current,
        )
        assert has_changed == (gain > 1.05) or 1.035 < gain < 1.065


def test_size_decreases_with_the_noise_scale():
    controller = BatchSizeController(BatchSizeLimits(16, 8192, 8192))
    assert (
        simulate_leases(controller, GradientNoise(1, 10_000), lease_count=20)[-1].sample_count > 800
    )
    assert simulate_leases(controller, GradientNoise(1, 2), lease_count=20)[-1].sample_count < 64


def test_larger_size_is_retried_after_transient_load():
    controller = BatchSizeController(BatchSizeLimits(16, 8192, 8192))
    controller.noise = GradientNoise(1, 3000)
    for lease_index in range(25):
        for _ in range(controller.plan_batches(WORKER_COUNT, 8, 10**6)):
            slowdown = 30 if lease_index in (1, 2) else 1
            controller.record_step_time(
                WORKER_COUNT * controller.config.sample_count,
                slowdown * get_step_seconds(controller.config),
            )
    assert controller.config.sample_count > 400


def test_round_never_exceeds_the_epoch():
    assert simulate_leases(
        BatchSizeController(BatchSizeLimits(16, 8192, 8192)),
        GradientNoise(1, 1e6),
        lease_count=20,
        epoch_size=600,
    )[-1] == (300, 1)


def test_size_is_constant_without_a_noise_estimate():
    assert set(
        simulate_leases(BatchSizeController(BatchSizeLimits(16, 512, 512)), None, lease_count=20)
    ) == {BatchConfig(16, 1)}


@given(
    st.integers(1, 50),
    st.integers(1, 500),
    st.integers(0, 99),
    st.integers(1, 3),
    st.floats(0, 1e4),
)
def test_split_step_respects_the_limits(
    first_size, extra_size, extra_atomic_size, accumulation_steps, requested_size
):
    limits = BatchSizeLimits(
        first_size * accumulation_steps,
        (first_size + extra_size) * accumulation_steps,
        first_size + extra_atomic_size,
        accumulation_steps,
    )
    config = limits.split_step(requested_size)
    assert 1 <= config.batch_size <= limits.max_atomic_batch_size
    assert config.accumulation_steps >= accumulation_steps
    assert config.sample_count <= limits.max_samples
    assert limits.split_step(0) == (first_size, accumulation_steps)
