"""An operator of your own, with its inverse and a parameter that is fitted together with τ."""

import torch

import qubicml


class Echo(qubicml.Operator):
    """y_t = x_t + share · x_{t−5}, with the timelines taken as periodic."""

    constants = {"share": qubicml.Constant(bounds=(-0.5, 0.5))}  # optional

    def __init__(self, space, share=0.0):
        super().__init__(space)
        # A fit does not need it to ask for a gradient, which every output would then carry.
        self.share = torch.nn.Parameter(torch.tensor(share).double(), requires_grad=False)

    def forward(self, tod):
        return tod + self.share * tod.roll(5, dims=-1)


@qubicml.inverts(Echo)
class EchoInverse(qubicml.Inverse):
    def forward(self, tod):
        samples = tod.shape[-1]
        delay = torch.exp(-2j * torch.pi * 5 * torch.fft.rfftfreq(samples, dtype=torch.float64))
        spectrum = torch.fft.rfft(tod) / (1 + self.operator.share * delay)
        return torch.fft.irfft(spectrum, samples).to(tod.dtype)


if __name__ == "__main__":
    settings = qubicml.Settings(
        instrument={"config": "TD"},
        sky={"nside": 16},
        scan={"pointings": 400, "period_s": 0.0064, "seed": 1},
        noise={"years": 300},
    )
    acquisition = qubicml.Acquisition(settings)
    sky = qubicml.simulate_sky(16, seed=1)
    truth = qubicml.expected_maps(acquisition, sky)[0]

    # The true instrument has an echo of 5%, and slower bolometers than the settings say.
    space = acquisition.timeline_space
    true = Echo(space, 0.05) @ acquisition.with_constants(tau=0.013).operator()
    noise = qubicml.NoiseModel.of(acquisition).draw(acquisition, seed=2)
    observation = qubicml.Observation.from_timelines(acquisition, true(truth).numpy() + noise)

    chain = Echo(space) @ acquisition.operator()
    fit = qubicml.calibrate(observation, ["share", "tau"], sky, chain=chain)
    print(fit)

    for name, model in [("nominal", chain), ("fitted", fit.apply(chain))]:
        maps = qubicml.Network(acquisition, chain=model).reconstruct(observation)
        in_i, _ = qubicml.rms_error(maps.sky, truth, maps.patch)[0]
        print(f"With the {name} chain the map's error is {in_i:.2f} µK in I")
