import lightning as L
import pytest
import torch

from tests.cases import fit, loader
from torchsure import SUREMonitor

HEIGHT, WIDTH, NOISE_STD = 48, 64, 0.1
POSITIONS = torch.cartesian_prod(torch.linspace(-1, 1, HEIGHT), torch.linspace(-1, 1, WIDTH))
ORDER = torch.randperm(HEIGHT * WIDTH, generator=torch.Generator().manual_seed(0))


class Offset(L.LightningModule):
    """Fits only the mean, so the residuals say nothing of the noise."""

    def __init__(self, shape):
        super().__init__()
        self.shape, self.offset = shape, torch.nn.Parameter(torch.zeros(()))

    def forward(self, inputs):
        return (self.offset + 0 * inputs.sum()).expand(len(inputs), *self.shape)

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def pixels(channels=1):
    noise = torch.randn(HEIGHT * WIDTH, channels, generator=torch.Generator().manual_seed(1))
    return (4 * POSITIONS).sin().sum(dim=1, keepdim=True) + NOISE_STD * noise


def noise_found(inputs, targets):
    monitor = SUREMonitor(num_probes=1, vectorize=False, verbose=False)
    fit(Offset(targets.shape[1:]), loader(inputs, targets, batch_size=1024), monitor, epochs=1)
    return monitor.history["noise_std"][0]


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (torch.ones(1, 3), pixels().view(1, 1, HEIGHT, WIDTH)),
        (torch.ones(1, 3), pixels(3).T.reshape(1, 3, HEIGHT, WIDTH)),
        (torch.ones(1, 3), pixels(3).view(1, HEIGHT, WIDTH, 3)),
        (POSITIONS[None], pixels()[None]),
        (POSITIONS[ORDER], pixels(3)[ORDER]),
    ],
    ids=["grey", "channels first", "channels last", "coordinates at once", "shuffled pixels in batches"],
)
def test_one_picture_shows_its_noise_before_it_is_fitted(inputs, targets):
    # A sixth of 3,072 frequencies give σ a standard error of 3%.
    assert noise_found(inputs, targets) == pytest.approx(NOISE_STD, rel=0.12)


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (POSITIONS[ORDER[:3000]], pixels()[ORDER[:3000]]),
        (torch.eye(2, 3), pixels().view(2, HEIGHT // 2, WIDTH)),
    ],
    ids=["an incomplete grid", "several pictures"],
)
def test_other_data_take_their_noise_from_the_residuals(inputs, targets):
    assert noise_found(inputs, targets) == pytest.approx(float(targets.std()), rel=0.05)
