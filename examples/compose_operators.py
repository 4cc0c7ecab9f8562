"""Compose, slice and swap operators, add one of your own, and invert the result."""

import torch

import qubicml

settings = qubicml.Settings(sky={"nside": 64}, scan={"pointings": 1000, "seed": 1})
acquisition = qubicml.Acquisition(settings)
sky = acquisition.peak_gaussian()(qubicml.simulate_sky(64, seed=1))

# The forward model is a chain of ten operators.
H = acquisition.operator()
print(H)
print("What the peaks see, before the plate:", H[:"Hw"].output_space)

# Swap a module.
H["T"] = qubicml.Atmosphere(H["T"].input_space, transmission=0.9)


# An operator of your own needs only `forward`; its adjoint comes from autograd.
class Crosstalk(qubicml.Operator):
    """Each odd detector picks up 5% of the even one before it."""

    def forward(self, tod, share=0.05):
        even, odd = tod[..., 0::2, :], tod[..., 1::2, :]
        return torch.stack([even, odd + share * even], dim=-2).flatten(-3, -2)


@qubicml.inverts(Crosstalk)
class CrosstalkInverse(qubicml.Inverse):
    def forward(self, tod):
        return self.operator.forward(tod, share=-0.05)


leaky = Crosstalk(H.output_space) @ H
print("Error in the adjoint:", qubicml.dot_test(leaky))

# The network is the chain's inverses in reverse.
network = qubicml.Network(acquisition, chain=leaky)
print(network)
tod = leaky(sky)
for name, inverse in [("modelled", network), ("ignored", qubicml.Network(acquisition, chain=H))]:
    maps = inverse.reconstruct(tod)
    in_i, in_qu = qubicml.rms_error(maps.sky, sky, maps.patch)[0]
    print(f"Crosstalk {name}: error {in_i:.4f} µK in I and {in_qu:.4f} µK in Q and U")
