"""r from whole runs on the honest simulator, and forecasts for three skies.

python benchmarks/tensor_ratio.py runs [FIRST_SEED [COUNT [PYSM_PRESET ...]]]
python benchmarks/tensor_ratio.py forecasts [SKIES [CASE ...]]
"""

import sys
import tempfile
import time
from importlib.resources import files
from pathlib import Path

import numpy as np

import qubicml
from qubicml.settings import PLANCK
from qubicml.spectra.blocks import BlockFilter

STANDARD = qubicml.Settings(
    instrument={"type": "DB", "sub_bands": 8, "maps": 2},
    sky={"nside": 128},
    scan={"pointings": 3000, "seed": 1},
    noise={"years": 3},
)
WITH_PLANCK = {"run": {"external": [PLANCK[band].model_dump() for band in (143, 217, 353)]}}
CASES = {
    "cmb": ("cmb", {}),
    "dust": ("cmb,dust", {}),
    "planck": ("cmb,dust", WITH_PLANCK),
}


class Measured(Exception):
    pass


def runs(first="1", count="10", *pysm):
    """The demonstration with other seeds, as far as r."""
    settings = qubicml.read_settings(files("qubicml.pipeline") / "demonstration.toml")
    pulls = []

    def announce(stage, outcome):
        if stage == "report":
            raise Measured

    for seed in range(int(first), int(first) + int(count)):
        start, changes = time.process_time(), {"seed": seed, "cleaner": False, "pysm": pysm}
        with tempfile.TemporaryDirectory() as folder:
            try:
                qubicml.run(settings.replace(run=changes), folder, announce=announce)
            except Measured:
                powers = qubicml.load_spectra(Path(folder) / "spectra.safetensors").powers
        fit = qubicml.Likelihood(powers).fit()
        pulls.append((fit.r.value - settings.run.r) / fit.r.sigma)
        print(
            f"seed {seed}: r = {fit.r.value:.3f} ± {fit.r.sigma:.3f}, χ² {fit.chi_squared:.0f} for "
            f"{fit.degrees_of_freedom}, {time.process_time() - start:.0f} s of CPU",
            flush=True,
        )
    mean, rms = np.mean(pulls), np.sqrt(np.mean(np.square(pulls)))
    print(f"(r − truth)/σ has a mean of {mean:.2f} and an RMS of {rms:.2f}")


def forecasts(skies="0", *names):
    for name in names or CASES:
        (components, changes), start = CASES[name], time.process_time()
        forecast = qubicml.Forecast(STANDARD.replace(**changes), components)
        print(
            f"{name}: σ(r) {forecast.r.sigma:.4f}, bound {forecast.bound:.4f}, "
            f"{forecast.estimator.probes} probes, {time.process_time() - start:.0f} s of CPU",
            flush=True,
        )
        under_qubicsofts_assumptions(forecast)
        batches = [range(n, min(n + 16, int(skies))) for n in range(0, int(skies), 16)]
        if found := [r.value for batch in batches for r in forecast.realisations(batch)]:
            pulls = np.array(found) / forecast.r.sigma
            within = np.mean(np.abs(pulls) < 1)
            print(f"  r/σ is {pulls.mean():.2f} ± {pulls.std():.2f}, and within 1 for {within:.0%}")


def under_qubicsofts_assumptions(forecast):
    """The isotropic stand-in's bound, as each assumption is added to those before it."""
    set_up, values = forecast.set_up, forecast.truth

    def show(label, set_up, values, kept=(1, 1), first=20, fixed=()):
        """`kept` scales the sky's EE and BB in the covariance."""
        free = [name for name in forecast.fit.free if name not in fixed]
        lmax, fields = set_up.response.lmax, set_up.fields
        at, ell = fields.spectra(values, lmax), np.arange(lmax + 1)[:, None, None]
        steps = np.array([fields.spectra(values | {x: values[x] + 1e-4}, lmax) - at for x in free])
        blocks = BlockFilter(set_up.modes, at * np.reshape(kept, (2, 1, 1, 1)))
        fisher = blocks.fisher(steps / 1e-4 * ((ell >= first) & (ell < 260)))
        widths = [getattr(forecast.likelihood, name).sigma or np.inf for name in free]
        bound = np.linalg.inv(fisher + np.diag(np.power(widths, -2.0)))[0, 0] ** 0.5
        print(f"  {label}: {bound:.4f}", flush=True)

    show("ours", set_up, values)
    like_theirs = {"first": 40, "fixed": ["dust_index"]}
    show("from ℓ = 40, with the index known", set_up, values, **like_theirs)
    set_up = set_up.with_noise_factors(np.array([1, 0.77**2]))
    show("0.77 of the noise at 220 GHz", set_up, values, **like_theirs)
    values = values | {"dust_amplitude": values["dust_amplitude"] / 1.5**2}
    show("dust fainter by 1.5", set_up, values, **like_theirs)
    show("no E to leak into B", set_up, values, (0, 1), **like_theirs)
    show("no signal in the covariance", set_up, values, (0, 0), **like_theirs)


if __name__ == "__main__":
    {"runs": runs, "forecasts": forecasts}[sys.argv[1]](*sys.argv[2:])
