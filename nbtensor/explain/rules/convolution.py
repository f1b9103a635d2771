"""Convolutions, in any number of dimensions. A convolution and its transpose are each other's gradient."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch.nn.functional as F
from torch import Tensor

from nbtensor.common.words import shape_text
from nbtensor.explain.explanation import Panel
from nbtensor.explain.notation import AxesOf
from nbtensor.explain.registry import Worked, chain_rule
from nbtensor.explain.rules.products import above, product

Sizes = int | Sequence[int]
CONV = "conv1d conv2d conv3d"
TRANSPOSED = "conv_transpose1d conv_transpose2d conv_transpose3d"


def per_axis(sizes: Sizes, n: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * n if len(listed) == 1 else listed


@dataclass(frozen=True)
class Window:
    """How a kernel slides along each spatial axis. `before` is the padding ahead of the first element."""

    kernel: list[int]
    stride: list[int]
    dilation: list[int]
    before: list[int]

    @classmethod
    def of(cls, weight: Tensor, stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Self:
        n = weight.ndim - 2
        window = cls(list(weight.shape[2:]), per_axis(stride, n), per_axis(dilation, n), [0] * n)
        if padding == "same":
            return replace(window, before=[(span - 1) // 2 for span in window.spans])
        return window if isinstance(padding, str) else replace(window, before=per_axis(padding, n))

    @property
    def spans(self) -> list[int]:
        return [step * (size - 1) + 1 for size, step in zip(self.kernel, self.dilation, strict=True)]

    def covered(self, image: Tensor, places: Tensor) -> Tensor:
        """Pad and crop `image` to what the kernel covers. `places` has an element for each of its stops."""
        counts = places.shape[-len(self.kernel) :]
        sizes = [(n - 1) * step + span for n, step, span in zip(counts, self.stride, self.spans, strict=True)]
        return _shifted(image, self.before, sizes)

    def patches(self, image: Tensor, places: Tensor, groups: int) -> Tensor:
        """For each group, a row per place of the elements that the kernel met there."""
        n = len(self.kernel)
        patches = self.covered(image, places)
        patches = patches if patches.ndim == n + 2 else patches[None]
        for axis in range(n):
            patches = patches.unfold(2 + axis, self.spans[axis], self.stride[axis])
            patches = patches[..., :: self.dilation[axis]]
        patches = patches.movedim(1, 1 + n).flatten(1 + n).flatten(0, n)
        return patches.reshape(len(patches), groups, patches.shape[1] // groups).transpose(0, 1)


def _shifted(image: Tensor, before: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Put `before` zeros ahead of each spatial axis (or drop as many), then pad or crop it to `sizes`."""
    for axis, (ahead, size) in enumerate(zip(before, sizes, strict=True), start=-len(sizes)):
        padded = F.pad(
            image, [0, 0] * (-axis - 1) + [max(ahead, 0), max(size - ahead - image.shape[axis], 0)]
        )
        image = padded.narrow(axis, max(-ahead, 0), size)
    return image


def _by_channel(places: Tensor, n: int, groups: int) -> Tensor:
    """For each group, a row per channel and a column per place."""
    channels = places.movedim(-n - 1, 0)
    return channels.reshape(groups, len(channels) // groups, math.prod(channels.shape[1:]))


@chain_rule(
    CONV,
    latex=r"\operatorname{conv}^\top\left({grad}, \conj{weight}\right)",
    text="Each element of {grad} is spread over the {kernel} patch of {x} that made it, weighted by {weight}",
)
def conv(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Worked:
    window, n = Window.of(weight, stride, padding, dilation), weight.ndim - 2
    transposed = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[n - 1]
    spread = transposed(grad, weight.conj(), None, window.stride, 0, 0, groups, window.dilation)
    return Worked(
        _shifted(spread, [-ahead for ahead in window.before], x.shape[-n:]),
        {"kernel": shape_text(window.kernel)},
        picture=(above(grad), "∗ᵀ", Panel("{weight}", weight.conj(), "local")),
    )


@chain_rule(
    CONV,
    wrt="weight",
    latex=r"\sum_{\text{places}} {grad} \otimes \operatorname{patch}\left(\conj{x}\right)",
    text="{weight} collects, from every place, {grad} there times the patch of {x} there: {shapes}",
)
def conv_weight(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Worked:
    patches = Window.of(weight, stride, padding, dilation).patches(x.conj(), grad, groups).squeeze(0)
    channels = _by_channel(grad, weight.ndim - 2, groups).squeeze(0)
    return product(
        above(channels, "from above, by channel"), Panel("patches of {x}", patches, "local"), weight.shape
    )


@chain_rule(
    f"{CONV} {TRANSPOSED}",
    wrt="bias",
    latex=r"\sum_{axes} {grad}",
    text="{bias} was added at every place, so it collects {grad} over {axes}",
)
def conv_bias(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor, *args: object, **kwargs: object
) -> Worked:
    axes = [axis for axis in range(grad.ndim) if axis != grad.ndim - weight.ndim + 1]
    return Worked(grad.sum(axes), {"axes": AxesOf("y", axes)})


@chain_rule(
    TRANSPOSED,
    latex=r"\operatorname{conv}\left({grad}, \conj{weight}\right)",
    text="Each element of {x} collects {grad} from the patch that it was spread over, weighted by {weight}",
)
def conv_transpose(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Worked:
    window = Window.of(weight, stride, padding, dilation)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[weight.ndim - 3]
    value = convolve(window.covered(grad, x), weight.conj(), None, window.stride, 0, window.dilation, groups)
    return Worked(value, picture=(above(grad), "∗", Panel("{weight}", weight.conj(), "local")))


@chain_rule(
    TRANSPOSED,
    wrt="weight",
    latex=r"\sum_{\text{places}} \conj{x} \otimes \operatorname{patch}\left({grad}\right)",
    text="{weight} collects, from every place, {x} there times the patch of {grad} there: {shapes}",
)
def conv_transpose_weight(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Worked:
    patches = Window.of(weight, stride, padding, dilation).patches(grad, x, groups).squeeze(0)
    channels = _by_channel(x.conj(), weight.ndim - 2, groups).squeeze(0)
    return product(
        Panel("{x}, by channel", channels, "local"), above(patches, "patches from above"), weight.shape
    )
