"""The whole-sky cleaner beside its baselines. It needs the sky data: see docs/cleaner.md."""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import healpy
import numpy as np

import cmbclean
import qubicml

PER_PIXEL = {"pysm_share": 1, "by_pixel_share": 1, "scatter": 0.1}
NEEDLETS = [(count, bias) for count in (2, 3, 5) for bias in (0.001, 0.004, 0.015, 0.05)]
HIGH = cmbclean.off_the_plane(32)


def baseline(settings, source, skies=2, **model):
    schedule = {"start_skies": skies, "calibration_skies": 2}
    return cmbclean.WholeSkyCleaner(settings.replace(model=model, training=schedule)).fit(source)


def errors(cleaner, skies):
    found = cleaner.moments(skies.maps)
    return [cmbclean.score(found, skies.cmb, where).error for where in (..., HIGH)]


def best_needlet_ilc(settings, source, skies):
    """Tuned on other skies of the same kind, apart for each of the two scores."""
    choices = [
        baseline(settings, source, method="needlet-ilc", needlets=count, ilc_bias=bias)
        for count, bias in NEEDLETS
    ]
    tuning = source.draw(6, "validation")
    best = np.argmin([errors(choice, tuning) for choice in choices], axis=0)
    return [errors(choices[place], skies)[column] for column, place in enumerate(best)]


def compare(cleaner, source, skies, with_weights):
    settings = cleaner.settings
    rows = {
        "default": errors(cleaner, skies),
        "pixel ILC": errors(baseline(settings, source, method="pixel-ilc"), skies),
        "needlet ILC": best_needlet_ilc(settings, source, skies),
    }
    if with_weights:
        weights = baseline(settings, source, 1000, method="pixel-weights")
        rows["pixel weights"] = errors(weights, skies)
    for name, (full, high) in rows.items():
        print(f"  {name:14} {full:6.2f} µK, {high:5.2f} at |b| > 20°", flush=True)


def true_spectra(cleaner, cmb):
    return (cleaner.spectra.measure(cmb) / cleaner.spectra.window)[..., 2:]


def calibration(cleaner, skies, folder):
    posteriors = [cleaner.clean(maps, 8, seed) for seed, maps in enumerate(skies.maps)]
    for name, where in ("full sky", ...), ("|b| < 20°", ~HIGH), ("|b| > 20°", HIGH):
        error, within_68, within_95 = cmbclean.score(posteriors, skies.cmb, where)
        print(f"  {name}: {error:.2f} µK; the intervals hold {within_68:.1%} and {within_95:.1%}")
    spectra, true = [x.spectrum for x in posteriors], true_spectra(cleaner, skies.cmb)
    wrong = ([x.value for x in spectra] - true)[:, :63]
    bias = np.abs(wrong.mean(0)) / spectra[0].cosmic_variance[:63]
    pulls = np.abs(wrong) / [x.sigma[:63] for x in spectra]
    print(
        f"  spectrum, ℓ = 2 to 64: bias up to {bias.max():.3f} of cosmic variance; "
        f"the intervals hold {np.mean(pulls < 1):.1%} and {np.mean(pulls < 1.96):.1%}"
    )
    print(f"  skies with doubts: {sum(bool(x.doubts) for x in posteriors)}")
    cmbclean.plot_spectra(spectra, true).savefig(folder / "spectra.png")


def draw_one(cleaner, posterior, truth, folder):
    cmbclean.plot_posterior(posterior, truth).savefig(folder / "posterior.png")
    cmbclean.plot_densities(posterior, truth=truth).savefig(folder / "densities.png")
    spectrum = cmbclean.plot_spectrum(posterior.spectrum, true_spectra(cleaner, truth))
    spectrum.savefig(folder / "spectrum.png")


def other_templates(data):
    """PySM's spectra on Planck's 857 GHz and CO maps and Haslam's, turned to a new longitude."""
    galaxy = cmbclean.pysm_galaxy(32)

    def like(component, name, floor=0.0):
        sky = healpy.read_map(data / "templates" / f"{name}_dgsm_128_1deg.fits", dtype=float)
        sky = healpy.ud_grade(healpy.Rotator(rot=(137, 0, 180)).rotate_map_pixel(sky), 32).clip(0)
        amplitude = sky * component.amplitude.mean() / sky.mean()
        return replace(component, amplitude=amplitude + floor * np.median(component.amplitude))

    return cmbclean.Galaxy(
        like(galaxy.dust, "p857"),
        like(galaxy.synchrotron, "h408"),
        like(galaxy.free_free, "pCO", floor=1),
        like(galaxy.spinning_dust, "p545"),
        like(galaxy.fast_spinning_dust, "p857"),
    )


def simulated(model, data, count, folder):
    cleaner = cmbclean.load(model)
    settings = cleaner.settings.replace(skies=PER_PIXEL, training={"seed": 1})
    source = cmbclean.Simulator(settings)
    skies = source.draw(count)
    print("d1 s1 f1 a2 with 10% scatter by pixel")
    calibration(cleaner, skies, folder)
    compare(cleaner, source, skies, with_weights=True)
    print("templates that training never used")
    source = cmbclean.Simulator(settings, other_templates(data))
    compare(cleaner, source, source.draw(count // 5), with_weights=False)


def own_skies(model, data, count, folder):
    """A model on new skies of the kind that it was trained on, with all the paper's figures."""
    cleaner = cmbclean.load(model)
    skies = cmbclean.Simulator(cleaner.settings).draw(count)
    print(f"trained for {cleaner.progress.step} steps in {cleaner.progress.seconds:.0f} s")
    calibration(cleaner, skies, folder)
    started = time.perf_counter()
    posterior = cleaner.clean(skies.maps[0], 1000)
    print(f"  1,000 draws take {time.perf_counter() - started:.1f} s")
    draw_one(cleaner, posterior, skies.cmb[0], folder)
    cmbclean.plot_regions(skies.cmb[0], cmbclean.Regions(32)).savefig(folder / "regions.png")
    cmbclean.plot_training(cleaner.progress).savefig(folder / "training.png")


def real(model, data, count, folder):
    cleaner = cmbclean.load(model)
    names = [f"wmap_band_smth_imap_r7_9yr_{band}_v5.fits" for band in ("K", "Ka", "Q", "V", "W")]
    maps = cmbclean.read_bands([data / "wmap9" / name for name in names], cleaner.survey, 1)
    commander = qubicml.read_sky(data / "planck_cmb/map_commander_nside_128.fits", unit="uK")[0]
    commander = cmbclean.to_resolution(commander, 1, cleaner.survey)
    mask = healpy.read_map(data / "planck_cmb/com_mask_cutoff_0.9_nside_128.fits", dtype=float)
    kept = healpy.ud_grade(mask, 32) > 0.9
    ilc = baseline(cleaner.settings, cmbclean.Simulator(cleaner.settings), method="pixel-ilc")
    posterior = cleaner.clean(maps)
    for name, mean in ("pixel ILC", ilc.moments(maps[None])[0].mean), (model, posterior.mean):
        left = cmbclean.without_dipole(mean - commander, kept)
        print(f"{name} − Commander: {left.std():.2f} µK, {left[HIGH].std():.2f} at |b| > 20°")
    print("doubts:", posterior.doubts)
    draw_one(cleaner, posterior, posterior.mean - left, folder)


if __name__ == "__main__":
    jobs = {"simulated": simulated, "own-skies": own_skies, "real": real}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "sky")
    parser.add_argument("--skies", type=int, default=100)
    parser.add_argument("--figures", type=Path, default=Path())
    given = parser.parse_args()
    given.figures.mkdir(exist_ok=True)
    jobs[given.job](given.model, given.data, given.skies, given.figures)
