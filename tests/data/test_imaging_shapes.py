"""Image priors and inverse problems as people write them. Most are linear here, so that tr(S) is exact."""

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.cases import Regressor, assert_within_error, fit, loader, momentum, with_step
from tests.oracles import assert_df_matches_refit, refused
from torchsure import SUREMonitor, UnsupportedSetupError

SIDE, NOISE_STD, LR, STEPS = 24, 0.1, 0.3, 4
GENERATOR = torch.Generator().manual_seed(0)
GRID = torch.linspace(0, 3, SIDE)
CLEAN = 0.5 + 0.3 * torch.stack([GRID.sin()[:, None] * GRID.cos(), GRID.cos()[:, None] * GRID.sin()])
NOISE = NOISE_STD * torch.randn(2, SIDE, SIDE, generator=GENERATOR)
COLOUR = CLEAN + NOISE
GREY = COLOUR[:1]
CODE = 0.8 + 0.2 * torch.rand(1, SIDE, SIDE, generator=GENERATOR)
SEEN = torch.rand(1, SIDE, SIDE, generator=GENERATOR) < 0.6
LINES = (torch.arange(SIDE) % 3 == 0)[:, None]


def blur(picture):
    return (2 * picture + picture.roll(1, -1) + picture.roll(1, -2)) / 4


def k_space(picture):
    """Every third line of the spectrum of a complex picture, whose parts are the two channels."""
    spectrum = torch.fft.fft2(torch.complex(picture[..., 0, :, :], picture[..., 1, :, :]), norm="ortho")
    return spectrum * LINES.to(picture.device)


def squares(prediction, target):
    return F.mse_loss(prediction, target, reduction="sum")


class Prior(L.LightningModule):
    """A picture that is linear in the weights, made from a code that the module holds."""

    def __init__(self, loss, channels=1):
        super().__init__()
        self.loss, self.weight = loss, nn.Parameter(torch.zeros(1, channels, SIDE, SIDE))
        self.register_buffer("code", CODE.clone())

    def forward(self):
        return blur(self.weight * self.code)

    def training_step(self, batch, batch_idx):
        return self.loss(self, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LR)


def spectrum_of(measure, channels=1):
    """The eigenvalues and vectors of MMᵀ, where M takes the weights to the real values that are measured."""
    basis = torch.eye(channels * SIDE**2).view(-1, channels, SIDE, SIDE)
    matrix = measure(blur(basis * CODE)).reshape(len(basis), -1).double().numpy()
    return np.linalg.eigh(matrix.T @ matrix)


def exact(spectrum, measured, shares=None):
    """tr(S) and the training error after gradient descent on the sum of squares."""
    values, vectors = spectrum
    shares = 1 - (1 - 2 * LR * values) ** STEPS if shares is None else shares
    return shares.sum(), np.mean(((1 - shares) * (vectors.T @ measured.flatten().double().numpy())) ** 2)


@pytest.fixture(scope="module")
def denoising():
    return spectrum_of(lambda picture: picture)


def watch(module, sample, noise_std=NOISE_STD, **arguments):
    monitor = SUREMonitor(noise_std, 8, **arguments)
    fit(module, DataLoader([sample]), monitor, epochs=STEPS)
    return monitor


def assert_reads(monitor, df, train_mse, count, noise_std=NOISE_STD):
    """``count`` is the number of real values that were measured."""
    reading = monitor.history.at(STEPS - 1)
    assert_within_error(monitor.history, df)
    assert reading["train_mse"] == pytest.approx(train_mse, rel=1e-3)
    penalty = 2 * noise_std**2 * reading["df"] / count
    assert reading["risk"] - reading["train_mse"] == pytest.approx(penalty, rel=1e-3)
    assert monitor.held_out is None


@pytest.mark.parametrize(
    "operator", [blur, lambda picture: F.avg_pool2d(picture, 2)], ids=["deblurring", "super-resolution"]
)
def test_an_operator_between_the_network_and_the_loss(operator):
    clean = operator(CLEAN[:1])
    measured = clean + NOISE[:1, : clean.shape[1], : clean.shape[2]]
    monitor = watch(Prior(lambda self, y: squares(operator(self()), y)), measured)
    assert_reads(monitor, *exact(spectrum_of(operator), measured), measured.numel())


@pytest.mark.parametrize(
    "predict_fn", [None, lambda module, y: module() * SEEN.to(y)], ids=["found", "given"]
)
def test_zero_filled_gaps_are_not_data(predict_fn):
    module = Prior(lambda self, y: squares(self() * SEEN.to(y), y))
    monitor = watch(module, GREY * SEEN, predict_fn=predict_fn)
    assert_reads(monitor, *exact(spectrum_of(lambda picture: picture[:, SEEN]), GREY[SEEN]), int(SEEN.sum()))


@pytest.mark.parametrize("mask", [None, 1], ids=["found", "given"])
def test_one_mask_for_all_channels(mask):
    module = Prior(lambda self, batch: ((self() - batch[0]) * batch[1]).square().sum(), channels=2)
    monitor, spectrum = (
        watch(module, (COLOUR, SEEN), mask=mask),
        spectrum_of(lambda picture: picture[:, SEEN]),
    )
    dfs, errors = zip(*(exact(spectrum, channel[SEEN[0]]) for channel in COLOUR), strict=True)
    assert_reads(monitor, sum(dfs), np.mean(errors), 2 * int(SEEN.sum()))


@pytest.mark.parametrize(
    "loss",
    [
        lambda self, y: (k_space(self()) - y).abs().square().sum(),
        lambda self, y: squares(torch.view_as_real(k_space(self())), torch.view_as_real(y)),
    ],
    ids=["by modulus", "as pairs"],
)
def test_complex_k_space_counts_both_parts_of_the_measured_lines(loss):
    def measured(spectrum):
        return torch.view_as_real(spectrum[..., LINES[:, 0], :])

    y = k_space(CLEAN) + torch.complex(*NOISE) * LINES
    spectrum = spectrum_of(lambda picture: measured(k_space(picture)), channels=2)
    assert_reads(watch(Prior(loss, channels=2), y), *exact(spectrum, measured(y)), measured(y).numel())


@pytest.mark.parametrize("held", ["in a buffer", "in an attribute", "in a closure"])
def test_a_held_picture_with_a_dummy_loader(held, denoising, vectorize):
    picture = GREY[None].clone()
    if held == "in a closure":
        module = Prior(lambda self, _: squares(self(), picture.to(self.device)))
    else:
        module = Prior(lambda self, _: squares(self(), self.picture.to(self.device)))
        (module.register_buffer if held == "in a buffer" else module.__setattr__)("picture", picture)
    assert_reads(watch(module, 0, vectorize=vectorize), *exact(denoising, GREY), SIDE**2)
    assert torch.equal(getattr(module, "picture", picture), GREY[None])


def test_an_output_average_in_a_buffer_is_scored_or_named(denoising):
    def loss(self, y):
        output = self()
        self.average.lerp_(output.detach(), 0.5)
        return squares(output, y)

    module, shares = Prior(loss), 0
    module.register_buffer("average", torch.zeros(1, 1, SIDE, SIDE))
    for step in range(STEPS):
        shares = (shares + 1 - (1 - 2 * LR * denoising[0]) ** step) / 2
    monitor, (df, error) = watch(module, GREY), exact(denoising, GREY, shares)
    assert F.mse_loss(module.average[0], GREY).item() == pytest.approx(error, rel=1e-3)
    assert "average" in monitor.summary
    if monitor.history["train_mse"][-1] != pytest.approx(error, rel=1e-3):
        df, error = exact(denoising, GREY)
    assert_reads(monitor, df, error, SIDE**2)


def convolutions():
    layers = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.Tanh()
    return nn.Sequential(*layers, nn.Conv2d(4, 1, 3, padding=1))


def assert_matches_refit(step, seed=0, **arguments):
    code = 0.1 * torch.rand(1, 2, SIDE, SIDE, generator=torch.Generator().manual_seed(seed))
    assert_df_matches_refit(
        lambda: with_step(step)(convolutions, momentum),
        None,
        lambda: (code, GREY[None]),
        monitor={"noise_std": NOISE_STD, "predict_mode": "train"} | arguments,
        epochs=8,
        rel=0.01,
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_jittered_code_with_batch_norm_in_train_mode(seed):
    assert_matches_refit(lambda self, code, y: F.mse_loss(self(code + torch.randn_like(code) / 30), y), seed)


def test_random_crops_of_the_targets_belong_in_the_step():
    def crop(*pictures):
        top, left = torch.randint(SIDE - 20 + 1, (2,)).tolist()
        return [picture[..., top : top + 20, left : left + 20] for picture in pictures]

    batches = loader(
        COLOUR.flip(-1)[None].cos(), GREY[None], collate_fn=lambda rows: crop(*(t[None] for t in rows[0]))
    )
    refused("crop|augment", Regressor(convolutions), batches, steps=1, noise_std=NOISE_STD)
    assert_matches_refit(lambda self, code, y: F.mse_loss(*crop(self(code), y)))


def test_overlapping_patches_count_each_pixel_once_or_are_refused(denoising):
    corners = torch.cartesian_prod(*[torch.arange(0, SIDE - 11, 3)] * 2)
    pixels = torch.stack([torch.arange(SIDE**2).view(SIDE, SIDE)[i : i + 12, j : j + 12] for i, j in corners])
    module = Prior(lambda self, batch: squares(self().flatten()[batch[0]], batch[1]) / 16)
    values, vectors = denoising
    pull = 2 * LR * (vectors * values) @ vectors.T * np.bincount(pixels.flatten()) / 16
    df = SIDE**2 - np.trace(np.linalg.matrix_power(np.eye(SIDE**2) - pull, STEPS))
    monitor = SUREMonitor(NOISE_STD, 32)
    try:
        fit(module, loader(pixels, GREY.flatten()[pixels], batch_size=25), monitor, epochs=STEPS)
    except UnsupportedSetupError:
        assert module.global_step == 0
        whole = watch(Prior(lambda self, y: squares(self(), y)), GREY)
        assert_reads(whole, *exact(denoising, GREY), SIDE**2)
    else:
        assert_within_error(monitor.history, df)


@pytest.mark.parametrize(("scale", "wrong"), [(255, NOISE_STD), (1, 255 * NOISE_STD)])
def test_a_noise_level_off_by_255(scale, wrong, denoising):
    def make():
        return Prior(lambda self, y: squares(self(), y))

    refused("noise_std", make(), DataLoader([scale * GREY]), noise_std=wrong)
    monitor = watch(make(), scale * GREY, scale * NOISE_STD)
    assert_reads(monitor, *exact(denoising, scale * GREY), SIDE**2, scale * NOISE_STD)
