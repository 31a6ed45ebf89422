"""Generated events that `data.augment.synthetic` adds to a sample: what one short recording is unlikely to show."""

import numpy as np
import scipy

from segwright.data.esr.streams.events import Size

GENERATOR_PROBABILITIES = 0.2, 0.2, 0.6  # of noise, hot pixels and edges
# Ranges of log-uniform draws. Times are in windows, and lengths in output pixels.
NOISE_RATES = 0.002, 0.1  # events per pixel and polarity
HOT_PIXEL_RATES = 1, 60
MAX_HOT_PIXEL_COUNT = 8
EDGE_SPEEDS = 0.2, 5
EDGE_WIDTHS = 0.2, 3
EDGE_CONTRASTS = 1, 30  # events of each pixel that the edge passes
EDGE_LENGTHS = 1, 64


def sample_log_uniform(limits: tuple[float, float], rng: np.random.Generator) -> float:
    """Return a number between `limits` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(*np.log(limits))))


def generate_counts(
    ranges: np.ndarray, input_size: Size, scale: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Generate background noise, hot pixels or moving edges, and downsample them as `EventDownsampler` does.

    Args:
        ranges: Rows (start, end) of the windows, in any unit.
        input_size: Height and width (h, w) of the input grid.
        scale: The ratio of the output grid's size to it.
        rng: Draws the kind of events and their parameters.

    Returns:
        The counts on the input grid (window_count, 2, h, w), and those on the output grid.
    """
    boundaries, indices = np.unique(ranges, return_inverse=True)
    starts, ends = indices.reshape(-1, 2).T
    times = (boundaries - boundaries.mean()) / max(np.diff(ranges).mean(), 1)
    height, width = input_size
    generators = (_generate_noise, _generate_hot_pixels, _generate_edges)
    generate_totals = generators[rng.choice(len(generators), p=GENERATOR_PROBABILITIES)]
    totals = generate_totals(times, (2, scale * height, scale * width), rng)
    counters = rng.integers(scale**2, size=(2, height, width))
    input_totals = (counters + totals.reshape(-1, 2, height, scale, width, scale).sum((3, 5))) // scale**2
    return input_totals[ends] - input_totals[starts], totals[ends] - totals[starts]


def _generate_noise(times: np.ndarray, shape: tuple[int, int, int], rng: np.random.Generator) -> np.ndarray:
    """Like the other generators, return the number of events up to each of `times`, (len(times), *shape)."""
    return _accumulate_poisson_events(times, np.full(shape, sample_log_uniform(NOISE_RATES, rng)), rng)


def _generate_hot_pixels(times: np.ndarray, shape: tuple[int, int, int], rng: np.random.Generator) -> np.ndarray:
    rates = np.zeros(shape)
    for index in rng.integers(rates.size, size=rng.integers(MAX_HOT_PIXEL_COUNT) + 1):
        rates.flat[index] = sample_log_uniform(HOT_PIXEL_RATES, rng)
    return _accumulate_poisson_events(times, rates, rng)


def _accumulate_poisson_events(times: np.ndarray, rates: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    durations = np.diff(times, prepend=times[0])
    return np.asarray(rng.poisson(durations[:, None, None, None] * rates).cumsum(0))


def _generate_edges(times: np.ndarray, shape: tuple[int, int, int], rng: np.random.Generator) -> np.ndarray:
    """One blurred edge for each polarity passes pixels whose thresholds vary."""
    rows, columns = np.indices(shape[1:])
    totals = np.empty((len(times), *shape), np.int64)
    for channel in range(shape[0]):
        center = rng.uniform(0, shape[1:])
        positions = (rows - center[0] + 1j * (columns - center[1])) * np.exp(2j * np.pi * rng.random())
        distances = sample_log_uniform(EDGE_SPEEDS, rng) * times[:, None, None] - positions.real
        envelope = np.exp(-np.square(positions.imag / sample_log_uniform(EDGE_LENGTHS, rng)))
        contrasts = sample_log_uniform(EDGE_CONTRASTS, rng) * envelope * rng.lognormal(0, 0.2, shape[1:])
        totals[:, channel] = contrasts * scipy.special.expit(
            distances / sample_log_uniform(EDGE_WIDTHS, rng)
        ) + rng.random(shape[1:])
    return totals
