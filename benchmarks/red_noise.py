"""What 1/f noise and flags cost, on a sweep at 156.25 Hz with τ = 10 ms and a 1 Hz knee.

    python benchmarks/red_noise.py [--draws N] [--common-knee HZ]

The reference is the converged solve with the true covariance: it solves for the flagged samples
together with the sky, which is the same as inverting the covariance of the samples that are kept.
"""

import argparse
import time

import numpy as np
import torch
from scipy import fft

import qubicml
from operators.noise.correlated import red_spectrum

SETTINGS = qubicml.Settings(
    instrument={"config": "TD", "tau_s": 0.01},
    sky={"nside": 64},
    scan={
        "kind": "sweep",
        "period_s": 1 / 156.25,
        "start": "2023-10-05 00:00:00",
        "duration_h": 40 / 3600,
        "scans": 6,
        "gap_s": 3600,
        "azimuth_speed_deg_s": 2,
        "azimuth_range_deg": 20,
        "pitch_speed_deg_s": 1,
        "plate": "spinning",
        "plate_frequency_hz": 0.7,
    },
    noise={"knee_hz": 1, "years": 3},
)
FLAGGED_SHARE, FLAGGED_RUN = 0.05, 50


class TrueWeights:
    """N⁻¹ on the period that the noise is drawn on; samples beyond each scan are missing."""

    def __init__(self, acquisition, noise, valid):
        scans, period = len(acquisition.pointing.scan_starts), acquisition.pointing.period
        self.samples = len(acquisition.pointing) // scans
        self.length = fft.next_fast_len(2 * self.samples, real=True)
        frequency, duration = fft.rfftfreq(self.length, period), self.samples * period
        own = 1 + red_spectrum(frequency, noise.knee[0, 0], noise.slope[0, 0], duration)
        common = red_spectrum(frequency, noise.common_knee[0], noise.common_slope[0], duration)
        self.sigma = torch.tensor(noise.sigma[0, :, None])
        self.direction = torch.tensor(noise.coupling[0] / noise.sigma[0]).float()[:, None, None]
        strength = self.direction.square().sum().item()
        self.own, self.common = (
            torch.tensor(x).float() for x in (1 / own, common / (own + strength * common))
        )
        self.missing = 1 - self.padded(torch.tensor(valid[0]) * self.sigma)

    def padded(self, tod):
        """In units of σ, as (detector, scan, sample)."""
        whitened = (tod / self.sigma).float().unflatten(-1, (-1, self.samples))
        return torch.nn.functional.pad(whitened, (0, self.length - self.samples))

    def unpadded(self, values):
        return (values[..., : self.samples].flatten(-2) / self.sigma).float()

    def __call__(self, values):
        spectrum = torch.fft.rfft(values)
        spectrum -= self.direction * (self.direction * spectrum).sum(0) * self.common
        return torch.fft.irfft(spectrum * self.own, self.length)


def true_solve(network, weights, tod, start):
    """Correct `start` until χ² is least over the sky and the missing samples."""
    graph, size = network.graph, start.numel()

    def transposed(values):
        return torch.cat(
            [
                graph.observe.adjoint(weights.unpadded(values)).flatten(),
                (values * weights.missing).flatten(),
            ]
        )

    def normal(unknowns):
        signal = weights.padded(graph.observe(unknowns[:size].reshape(start.shape)))
        return transposed(weights(signal + unknowns[size:].reshape(signal.shape) * weights.missing))

    def precondition(residual):
        sky = network["P"].precondition(residual[:size].reshape(start.shape).double())
        gaps = residual[size:].reshape(weights.missing.shape)
        # The inverse of N⁻¹'s own spectrum, which is nearly right within long gaps.
        filled = (
            torch.fft.irfft(torch.fft.rfft(gaps) / weights.own, weights.length) * weights.missing
        )
        return torch.cat([sky.flatten().float(), filled.flatten()])

    residual = weights.padded(torch.tensor(tod[0]) - graph.observe(start)) * (1 - weights.missing)
    solution = qubicml.pcg(normal, transposed(weights(residual)), precondition, 1e-4, 300)
    print(f"  true covariance: {solution}", flush=True)
    return start + solution.sky[:size].reshape(start.shape)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--draws", type=int, default=2)
    parser.add_argument("--common-knee", type=float, default=0)
    arguments = parser.parse_args()
    acquisition = qubicml.Acquisition(
        SETTINGS.replace(noise={"common_knee_hz": arguments.common_knee})
    )
    noise, shape = qubicml.NoiseModel.of(acquisition), acquisition.tod_shape
    runs = (
        np.random.default_rng(0).random((*shape[:-1], shape[-1] // FLAGGED_RUN + 1)) < FLAGGED_SHARE
    )
    flags = runs.repeat(FLAGGED_RUN, axis=-1)[..., : shape[-1]]
    truth = qubicml.expected_maps(acquisition, qubicml.simulate_sky(SETTINGS.sky.nside, seed=1))

    def observed(**options):
        tod = qubicml.observe(acquisition, truth, presmoothed=True, **options).tod
        return qubicml.Observation.from_timelines(acquisition, tod, flags)

    network, white = (
        qubicml.Network(acquisition, noise=n, valid=~flags, train=False)
        for n in (noise, noise.white())
    )
    weights, errors = TrueWeights(acquisition, noise, ~flags), {}
    for seed in range(arguments.draws):
        observation, start = observed(seed=seed), time.perf_counter()
        maps = network.reconstruct(observation)
        print(
            f"draw {seed}: network {maps.solution}, in {time.perf_counter() - start:.0f} s",
            flush=True,
        )
        patch = maps.patch[:, maps.pixels]
        skies = {
            "true covariance": true_solve(network, weights, observation.tod, maps.solution.sky),
            "network": maps.sky_seen,
            "network, estimated noise": qubicml.network_for(observation, estimate=True)
            .solve(observation)
            .sky,
            "network, white weights": white.solve(observation).sky,
            "stated noise": truth[..., maps.pixels] + maps.sigma[..., maps.pixels],
        }
        for name, sky in skies.items():
            errors.setdefault(name, []).append(
                qubicml.rms_error(sky, truth[..., maps.pixels], patch)[0]
            )
    bias = network.solve(observed(noiseless=True))
    print(f"without noise: {bias}")
    errors["network, no noise"] = [qubicml.rms_error(bias.sky, truth[..., maps.pixels], patch)[0]]

    best = np.sqrt(np.mean(np.square(errors["true covariance"]), axis=0))
    print(f"{'RMS on the patch':26}{'I, µK':>9}{'Q/U, µK':>9}{'I ratio':>9}{'Q/U ratio':>10}")
    for name, values in errors.items():
        rms = np.sqrt(np.mean(np.square(values), axis=0))
        print(f"{name:26}{rms[0]:9.3f}{rms[1]:9.3f}{rms[0] / best[0]:9.3f}{rms[1] / best[1]:10.3f}")


if __name__ == "__main__":
    main()
