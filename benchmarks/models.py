"""Models as their papers describe them, with random weights."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ConvNeXtBlock(nn.Module):
    """Its pointwise layers are linear ones, as in torchvision."""

    def __init__(self, c: int) -> None:
        super().__init__()
        self.spatial = nn.Conv2d(c, c, 7, padding=3, groups=c)
        self.mix = nn.Sequential(nn.LayerNorm(c), nn.Linear(c, 4 * c), nn.GELU(), nn.Linear(4 * c, c))
        self.scale = nn.Parameter(torch.full((c, 1, 1), 0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.scale * self.mix(self.spatial(x).permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext_t() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 96, 4, 4), ChannelNorm(96)]
    for c, depth in ((96, 3), (192, 3), (384, 9), (768, 3)):
        layers += [ChannelNorm(c // 2), nn.Conv2d(c // 2, c, 2, 2)] if c > 96 else []
        layers += [ConvNeXtBlock(c) for _ in range(depth)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(768), nn.Linear(768, 1000))


def _normed(c: int, k: int, taps: int = 1, stride: int = 1, groups: int = 1, linear: bool = False) -> list[nn.Module]:
    conv = nn.Conv2d(c, k, taps, stride, taps // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(k), *([] if linear else [nn.ReLU6(inplace=True)])]


def mobilenet_v2() -> nn.Module:
    layers, c = _normed(3, 32, 3, 2), 32
    stages = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for expansion, k, depth, first_stride in stages:
        for stride in (first_stride, *[1] * (depth - 1)):
            wide = c * expansion
            block = _normed(c, wide) if expansion > 1 else []
            block += _normed(wide, wide, 3, stride, wide) + _normed(wide, k, linear=True)
            layers.append((Residual if (c, stride) == (k, 1) else nn.Sequential)(*block))
            c = k
    return nn.Sequential(*layers, *_normed(c, 1280), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))


class DecoderBlock(nn.Module):
    def __init__(self, c: int, k: int) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, c), nn.SiLU(), nn.Conv2d(c, k, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(32, k), nn.SiLU(), nn.Conv2d(k, k, 3, padding=1))
        self.skip = nn.Identity() if c == k else nn.Conv2d(c, k, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(x)) + self.skip(x)


def latent_decoder() -> nn.Module:
    """The decoder of a latent diffusion model, less its one attention layer. It makes an image 8 times as wide."""
    layers, c = [nn.Conv2d(4, 512, 3, padding=1), DecoderBlock(512, 512), DecoderBlock(512, 512)], 512
    for stage, k in enumerate((512, 512, 256, 128)):
        layers += [nn.Upsample(scale_factor=2), nn.Conv2d(c, c, 3, padding=1)] if stage else []
        layers += [DecoderBlock(c, k), DecoderBlock(k, k), DecoderBlock(k, k)]
        c = k
    return nn.Sequential(*layers, nn.GroupNorm(32, c), nn.SiLU(), nn.Conv2d(c, 3, 3, padding=1))


class ReceptiveFields(nn.Module):
    """The mean of three stacks of dilated residual layers, one for each filter length."""

    def __init__(self, c: int) -> None:
        super().__init__()

        def layer(taps: int, dilation: int) -> list[nn.Module]:
            return [nn.LeakyReLU(0.1), weight_norm(nn.Conv1d(c, c, taps, 1, dilation * (taps // 2), dilation))]

        self.stacks = nn.ModuleList(
            nn.Sequential(*(Residual(*layer(taps, dilation), *layer(taps, 1)) for dilation in (1, 3, 5)))
            for taps in (3, 7, 11)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return sum(stack(x) for stack in self.stacks) / len(self.stacks)


def hifi_gan() -> nn.Module:
    """The V1 generator, with weight norm. It makes 256 samples of each frame of 80 mel bands."""
    layers: list[nn.Module] = [weight_norm(nn.Conv1d(80, 512, 7, padding=3))]
    for c, stride in ((256, 8), (128, 8), (64, 2), (32, 2)):
        upsampling = weight_norm(nn.ConvTranspose1d(2 * c, c, 2 * stride, stride, stride // 2))
        layers += [nn.LeakyReLU(0.1), upsampling, ReceptiveFields(c)]
    return nn.Sequential(*layers, nn.LeakyReLU(), weight_norm(nn.Conv1d(32, 1, 7, padding=3)), nn.Tanh())
