import torch

from chirpwatch.training.optimization.soap import Soap


def test_soap_solves_ill_conditioned_regression_that_adam_does_not():
    torch.manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(16, 16))[0]
    inputs = torch.randn(256, 16) * torch.logspace(0, -2, 16) @ rotation
    expected = torch.randn(4, 16)

    def compute_error(optimizer_class):
        weights = torch.zeros(4, 16, requires_grad=True)
        optimizer = optimizer_class([weights])
        for step in range(300):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
            optimizer.zero_grad()
            (inputs @ (weights - expected).T).square().mean().backward()
            optimizer.step()
        return torch.dist(weights, expected) / expected.norm()

    assert compute_error(Soap) < 0.05 < compute_error(torch.optim.Adam)
