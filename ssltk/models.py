"""The two architectures that timm lacks. Importing this module registers them with timm."""

from collections import OrderedDict
from typing import Any

import torch
from einops import rearrange
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import BasicBlock, ResNet, build_model_with_cfg, generate_default_cfgs, register_model
from torch import Tensor, nn


def _config(size: int, first_conv: str, classifier: str) -> dict[str, Any]:
    preprocessing = {"input_size": (3, size, size), "crop_pct": 1.0, "interpolation": "bicubic"}
    normalisation = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    return {**preprocessing, **normalisation, "num_classes": 1000, "first_conv": first_conv, "classifier": classifier}


default_cfgs = generate_default_cfgs(
    {"ssltk_resnet18_small": _config(32, "conv1", "fc"), "ssltk_alexnet": _config(224, "conv1.0", "head")}
)


class SmallResNet(ResNet):
    """A ResNet for images of about 32 pixels: a 3x3 stem of stride 1, and no max-pool."""

    def __init__(self, channels: tuple[int, ...] = (64, 128, 256, 512), in_chans: int = 3, **options: Any) -> None:
        super().__init__(BasicBlock, (2, 2, 2, 2), channels=tuple(channels), in_chans=in_chans, **options)  # type: ignore[arg-type]
        width, stem = channels[0], nn.Conv2d(in_chans, channels[0], 3, padding=1, bias=False)
        first = BasicBlock(width, width)  # timm's expects a stem that is 64 wide.
        for name, module in {"conv1": stem, "bn1": nn.BatchNorm2d(width), "maxpool": nn.Identity()}.items():
            self.add_module(name, module)
        self.get_submodule("layer1").add_module("0", first)
        for module in (stem, *first.modules()):
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        if options.get("zero_init_last", True):
            first.zero_init_last()
        self.feature_info[0]["num_chs"] = width
        for info in self.feature_info:
            info["reduction"] = max(info["reduction"] // 4, 1)  # type: ignore[operator]


class AlexNet(nn.Module):
    """AlexNet as RotNet has it: BatchNorm throughout and no dropout. `width` scales the convolutions' channels.

    fc6 reads a `grid` x `grid` map, which is 6 at 224 px and 2 at 96 px. Any other size is pooled to it.
    """

    def __init__(
        self,
        width: float = 1.0,
        fc6: int = 4096,
        fc7: int = 4096,
        grid: int = 6,
        in_chans: int = 3,
        num_classes: int = 1000,
    ) -> None:
        super().__init__()
        shapes = ((64, 11, 4, 2), (192, 5, 1, 2), (384, 3, 1, 1), (256, 3, 1, 1), (256, 3, 1, 1))
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        channels = in_chans
        for number, (full, kernel, stride, padding) in enumerate(shapes, start=1):
            outputs = round(full * width)
            convolution = nn.Conv2d(channels, outputs, kernel, stride, padding, bias=False)
            layers[f"conv{number}"] = nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
            channels = outputs
        for name, inputs, outputs in (("fc6", channels * grid**2, fc6), ("fc7", fc6, fc7)):
            linear = nn.Linear(inputs, outputs, bias=False)
            layers[name] = nn.Sequential(linear, nn.BatchNorm1d(outputs), nn.ReLU(inplace=True))
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.head = nn.Linear(fc7, num_classes) if num_classes else nn.Identity()
        self.grid, self.num_classes, self.num_features = grid, num_classes, fc7
        self.feature_info = [{"module": name} for name in layers]

    def forward_features(self, x: Tensor) -> Tensor:
        for name in ("conv1", "conv2", "conv3", "conv4", "conv5"):
            x = self.get_submodule(name)(x)
            if name in ("conv1", "conv2", "conv5"):
                x = torch.max_pool2d(x, 3, 2)
        return x

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if x.shape[-2:] != (self.grid, self.grid):
            # Apple's GPUs pool only to a grid that divides the map.
            x = nn.functional.adaptive_avg_pool2d(x.cpu() if x.is_mps else x, self.grid).to(x.device)
        x = self.get_submodule("fc7")(self.get_submodule("fc6")(rearrange(x, "b c h w -> b (h w c)")))
        return x if pre_logits else self.head(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


@register_model
def ssltk_resnet18_small(pretrained: bool = False, **options: Any) -> SmallResNet:
    return build_model_with_cfg(SmallResNet, "ssltk_resnet18_small", pretrained, **options)


@register_model
def ssltk_alexnet(pretrained: bool = False, **options: Any) -> AlexNet:
    return build_model_with_cfg(AlexNet, "ssltk_alexnet", pretrained, **options)
