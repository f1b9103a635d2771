"""Works out a formula from its LaTeX alone, as a reader with a calculator would."""

import math
import operator
import re

import torch

TOKEN = re.compile(r"\\(?:operatorname|mathrm|mathbf|text)\{[^{}]*\}|\\[A-Za-z]+|\d+\.?\d*|\S")
PRODUCTS = {
    r"\cdot": operator.mul,
    r"\odot": operator.mul,
    r"\times": operator.mul,
    "/": operator.truediv,
    "@": operator.matmul,
    r"\otimes": lambda a, b: a.unsqueeze(-1) * (b if b.ndim == 1 else b.unsqueeze(-2)),
}
RELATIONS = {
    "<": torch.lt,
    ">": torch.gt,
    "=": torch.eq,
    r"\le": torch.le,
    r"\ge": torch.ge,
    r"\ne": torch.ne,
}
FUNCTIONS = {
    **{rf"\{name}": getattr(torch, name) for name in ("sin", "cos", "sinh", "cosh", "tanh", "sqrt")},
    **{rf"\operatorname{{{name}}}": getattr(torch, name) for name in ("sgn", "sigmoid", "clamp")},
    r"\ln": torch.log,
    r"\min": torch.minimum,
    r"\max": torch.maximum,
    r"\neg": torch.logical_not,
    r"\overline": torch.conj,
    r"\operatorname{Re}": torch.real,
    r"\operatorname{Im}": torch.imag,
    r"\Phi": torch.special.ndtr,
    r"\varphi": lambda x: torch.exp(-(x**2) / 2) / math.sqrt(2 * math.pi),
    r"\operatorname{column}": lambda x: x.unsqueeze(-1),
    r"\operatorname{row}": lambda x: x.unsqueeze(-2),
    r"\operatorname{transpose}": lambda x, a, b: x.transpose(int(a), int(b)),
    r"\operatorname{select}": lambda x, axis, at: x.select(int(axis), int(at)),
    r"\operatorname{slice}": lambda x, axis, start, stop: x.narrow(int(axis), int(start), int(stop - start)),
    r"\operatorname{gather}": lambda x, axis, index: x.gather(int(axis), index),
}
ALONG_AXES = {
    r"\sum": lambda x, axes: x.sum(axes, keepdim=True),
    r"\operatorname{mean}": lambda x, axes: x.mean(axes, keepdim=True),
    r"\operatorname{softmax}": lambda x, axes: x.softmax(*axes),
}
CONSTANTS = {"e": math.e, r"\pi": math.pi, r"\infty": math.inf, r"\mathrm{i}": 1j}


class Unreadable(Exception):
    """The formula uses words, or notation beyond arithmetic."""


def read(latex, known, definitions=()):
    """`known` gives the tensor for each symbol; a gradient goes by its denominator, after a `∂`."""
    defined = dict(definition.split(" = ", 1) for definition in definitions if " = " in definition)
    return Reader(latex, known, defined).whole()


def number(value):
    return torch.tensor(value, dtype=torch.complex128 if isinstance(value, complex) else torch.float64)


class Reader:
    def __init__(self, latex, known, defined):
        latex = re.sub(r"\\left|\\right", "", latex).replace(r"\mathbin{@}", "@").replace(r"{\mathsf H}", "H")
        self.tokens, self.known, self.defined = TOKEN.findall(latex), known, defined

    def whole(self):
        value = self.sum()
        if self.tokens:
            raise Unreadable(self.tokens[0])
        return value

    def take(self, *options):
        return self.tokens.pop(0) if self.tokens and self.tokens[0] in options else None

    def closed(self, value, *closing):
        if not all(self.take(token) for token in closing):
            raise Unreadable(self.tokens[:1])
        return value

    def sum(self):
        value = self.product()
        while sign := self.take("+", "-"):
            value = value + self.product() if sign == "+" else value - self.product()
        return value

    def product(self):
        value = self.factor()
        while sign := self.take(*PRODUCTS):
            value = PRODUCTS[sign](value, self.factor())
        return value

    def factor(self):
        if self.take("-"):
            return -self.factor()
        if name := self.take(*ALONG_AXES):
            axes = self.axes() if name == r"\sum" or self.tokens[0] == "_" else [-1]
            operand = self.product() if name == r"\sum" else self.atom()
            return ALONG_AXES[name](operand, axes) if axes else operand
        value = self.atom()
        while self.take("^"):
            if kind := self.take(r"\top", "H"):
                value = value.transpose(-1, -2) if value.ndim > 1 else value
                value = value.conj() if kind == "H" else value
            else:
                value = value ** self.atom()
        return value

    def axes(self):
        self.closed(None, "_", "{")
        words = self.tokens.pop(0)
        if not re.fullmatch(r"\\text\{(no axis|ax[ie]s [-\d, ]+)\}", words):
            raise Unreadable(words)
        return self.closed([int(axis) for axis in re.findall(r"-?\d+", words)], "}")

    def atom(self):
        token = self.tokens.pop(0)
        if token in ("{", "("):
            return self.closed(self.sum(), {"{": "}", "(": ")"}[token])
        if token == r"\lvert":
            return self.closed(self.sum(), r"\rvert").abs()
        if token == r"\frac":
            return self.gradient() if self.tokens[1] == r"\partial" else self.atom() / self.atom()
        if token == r"\mathbf{1}":
            return self.indicator()
        if token in FUNCTIONS:
            return FUNCTIONS[token](*self.arguments())
        if callable(self.known.get(token)):
            return self.known[token](*self.arguments())
        if token in self.defined:
            return Reader(self.defined[token], self.known, self.defined).whole()
        if token in self.known:
            return self.known[token]
        if token in CONSTANTS or token[0].isdigit():
            return number(CONSTANTS.get(token) or float(token))
        raise Unreadable(token)

    def arguments(self):
        if not self.take("("):
            return [self.factor()]
        arguments = [self.sum()]
        while self.take(","):
            arguments.append(self.sum())
        return self.closed(arguments, ")")

    def gradient(self):
        del self.tokens[: self.tokens.index(r"\partial", 2) + 1]
        return self.closed(self.known["∂" + self.tokens.pop(0)], "}")

    def indicator(self):
        self.closed(None, "[")
        left = self.sum()
        holds = left if left.dtype == torch.bool else True
        while relation := self.take(*RELATIONS):
            right = self.sum()
            holds, left = RELATIONS[relation](left, right) & holds, right
        return self.closed(holds, "]").double()
