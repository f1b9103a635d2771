"""Layer, RMS, batch, instance and group norm: one derivative, over different axes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nbtensor.explain.explanation import Panel, Picture
from nbtensor.explain.notation import AxesOf
from nbtensor.explain.registry import Worked, family
from nbtensor.explain.rules.products import above

CENTRED = (
    r"{Z} = \frac{{x} - \mu}{sigma}",
    r"\mu = \operatorname{mean}_{axes}({x})",
    r"{sigma} = \sqrt{\operatorname{mean}_{axes}(({x} - \mu)^2) + {eps}}",
)
RMS = (r"{Z} = \frac{x}{sigma}", r"{sigma} = \sqrt{\operatorname{mean}_{axes}({x}^2) + {eps}}")
RUNNING = (r"{Z} = \frac{{x} - {running_mean}}{sigma}", r"{sigma} = \sqrt{{running_var} + {eps}}")


@dataclass(frozen=True)
class Norm:
    """One call, as `y = weight * (x - centre) / sigma + bias`.

    `mean` averages over the elements that share their statistics, which `scope` names. It is None
    where the statistics are running ones, and so constants. `features` are the axes of the weight.
    """

    x: Tensor
    weight: Tensor | None
    features: Sequence[int]
    eps: float
    scope: AxesOf | str
    mean: Callable[[Tensor], Tensor] | None
    centred: bool = True
    running: tuple[Tensor, Tensor] | None = None

    def aligned(self, parameter: Tensor) -> Tensor:
        return parameter.reshape([n if axis in self.features else 1 for axis, n in enumerate(self.x.shape)])

    def standardised(self) -> tuple[Tensor, Tensor, tuple[str, ...]]:
        """Z, sigma, and their definitions."""
        if self.mean is None:
            assert self.running is not None
            centre, variance = map(self.aligned, self.running)
        else:
            centre = self.mean(self.x) if self.centred else self.x.new_zeros(())
            variance = self.mean((self.x - centre) ** 2)
        sigma = (variance + self.eps).sqrt()
        where = RUNNING if self.mean is None else CENTRED if self.centred else RMS
        return (self.x - centre) / sigma, sigma, where


def by_input(grad: Tensor, norm: Norm) -> Worked:
    z, sigma, where = norm.standardised()
    g = grad if norm.weight is None else grad * norm.aligned(norm.weight)
    facts = {"G": g, "Z": z, "sigma": sigma, "axes": norm.scope, "eps": norm.eps}
    weighted = Panel("from above" if norm.weight is None else "from above ⊙ {weight}", g, "upstream")
    deviation = Panel("σ", sigma, "local")
    if norm.mean is None:
        text = "The running statistics are constants, so {grad} is only rescaled, as each channel of {x} was"
        latex = r"\frac{{weight} \odot {grad}}{sigma}"
        return Worked(g / sigma, facts, latex, text, where[1:], (weighted, "÷", deviation))
    # Moving one element also moves the mean and the spread, by which all the others are standardised.
    shift, stretch = norm.mean(g), z * norm.mean(g * z)
    removed: Picture = ("−", Panel("through the mean", shift, "upstream")) if norm.centred else ()
    through_mean = r" - \operatorname{mean}_{axes}({G})" if norm.centred else ""
    return Worked(
        (g - stretch - (shift if norm.centred else 0)) / sigma,
        facts,
        r"\frac{{G}" + through_mean + r" - {Z} \odot \operatorname{mean}_{axes}({G} \odot {Z})}{sigma}",
        "{grad}, rescaled as {x} was, less the part that would only "
        + ("shift or stretch" if norm.centred else "stretch")
        + " {x} over {axes}, which {op} undoes",
        (r"{G} = {weight} \odot {grad}", *where),
        ("(", weighted, *removed, "−", Panel("through the spread", stretch, "upstream"), ")", "÷", deviation),
        cancelling=g / sigma * (1 + norm.x.abs() / sigma),
    )


def by_weight(grad: Tensor, norm: Norm) -> Worked:
    z, sigma, where = norm.standardised()
    total, others = _per_feature(grad * z, norm)
    return Worked(
        total,
        {"Z": z, "sigma": sigma, "axes": norm.scope, "others": others, "eps": norm.eps},
        r"\sum_{others} {grad} \odot {Z}",
        "{weight} scaled the standardised {x}, so it collects that times {grad} over {others}",
        where,
        ("Σ {others}", above(grad), "⊙", Panel("standardised {x}", z, "local")),
        cancelling=grad * norm.x / sigma,
    )


def by_bias(grad: Tensor, norm: Norm) -> Worked:
    total, others = _per_feature(grad, norm)
    text = "{bias} was added all along {others}, so it collects {grad} from there"
    picture = ("Σ {others}", above(grad))
    return Worked(total, {"others": others}, r"\sum_{others} {grad}", text, picture=picture)


def _per_feature(tensor: Tensor, norm: Norm) -> tuple[Tensor, AxesOf]:
    others = [axis for axis in range(tensor.ndim) if axis not in norm.features]
    return tensor.sum(others) if others else tensor, AxesOf("x", others)


def _over(axes: Sequence[int]) -> tuple[AxesOf, Callable[[Tensor], Tensor]]:
    return AxesOf("x", axes), lambda tensor: tensor.mean(tuple(axes), keepdim=True)


def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Norm:
    axes = range(x.ndim - len(normalized_shape), x.ndim)
    return Norm(x, weight, axes, eps, *_over(axes))


def rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Norm | None:
    axes = range(x.ndim - len(normalized_shape), x.ndim)
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return None if x.is_complex() else Norm(x, weight, axes, eps, *_over(axes), centred=False)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Norm:
    if training or running_mean is None or running_var is None:
        return Norm(x, weight, [1], eps, *_over([0, *range(2, x.ndim)]))
    return Norm(x, weight, [1], eps, "", None, running=(running_mean, running_var))


def instance_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Norm:
    if use_input_stats:
        return Norm(x, weight, [1], eps, *_over(range(2, x.ndim)))
    return batch_norm(x, running_mean, running_var, weight, eps=eps)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Norm:
    def mean(tensor: Tensor) -> Tensor:
        means = torch.unflatten(tensor, 1, (num_groups, x.shape[1] // num_groups)).flatten(2).mean(2)
        return means.repeat_interleave(x.shape[1] // num_groups, 1).reshape(*x.shape[:2], *[1] * (x.ndim - 2))

    return Norm(x, weight, [1], eps, "each group", mean)


family("rms_norm", rms_norm, {"x": by_input, "weight": by_weight})
for _norm in (layer_norm, batch_norm, instance_norm, group_norm):
    family(_norm.__name__, _norm, {"x": by_input, "weight": by_weight, "bias": by_bias})
