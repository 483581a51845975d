"""ResNet-50 v1.5 in PyTorch, and the shapes by which forms of one model are compared."""


def shapes(rows):
    """Counts by geometry, whatever the names, types and layouts."""
    fields = ("n", "c", "k", "size", "filter", "stride", "dilation", "pad", "groups", "op", "transposed")
    return sorted(([row[field] for field in fields], row["count"]) for row in rows)


def resnet50():
    from torch import nn

    def conv(c, k, taps, stride=1):
        return nn.Sequential(nn.Conv2d(c, k, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(k))

    class Block(nn.Module):
        def __init__(self, c, width, stride):
            super().__init__()
            self.body = nn.Sequential(
                conv(c, width, 1), nn.ReLU(), conv(width, width, 3, stride), nn.ReLU(), conv(width, 4 * width, 1)
            )
            self.skip = conv(c, 4 * width, 1, stride) if c != 4 * width else nn.Identity()

        def forward(self, x):
            return (self.body(x) + self.skip(x)).relu()

    layers, c = [conv(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for index in range(blocks):
            layers.append(Block(c, width, 1 if index else stride))
            c = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(c, 1000))
