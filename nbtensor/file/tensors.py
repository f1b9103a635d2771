"""Tensors of any dtype and layout as plain blocks of numbers, which is all that safetensors holds."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from nbtensor.common.elements import unexpanded
from nbtensor.file import schema
from nbtensor.file.constants import constant_name, constant_named

#: Every release of safetensors knows these. Any other dtype is stored as bytes, along one more axis.
_NATIVE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NATIVE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_QUANTIZED = {torch.quint8, torch.qint8, torch.qint32, torch.quint4x2, torch.quint2x4}
_BY_ROW = (Tensor.crow_indices, Tensor.col_indices, Tensor.values)
_BY_COLUMN = (Tensor.ccol_indices, Tensor.row_indices, Tensor.values)
_PARTS = {
    # The public `indices` and `values` refuse an uncoalesced tensor, such as an embedding's gradient.
    torch.sparse_coo: (Tensor._indices, Tensor._values),
    torch.sparse_csr: _BY_ROW,
    torch.sparse_bsr: _BY_ROW,
    torch.sparse_csc: _BY_COLUMN,
    torch.sparse_bsc: _BY_COLUMN,
}


class TensorTable:
    """The tensors to be saved, each once. None is copied until `entry` is asked for it."""

    def __init__(self) -> None:
        self.records: list[schema.Tensor] = []
        #: By index, the numbers of each dense record.
        self.blocks: dict[int, Tensor] = {}
        # The tensor is held so that its id cannot be used again.
        self._seen: dict[int, tuple[Tensor, int]] = {}

    def add(self, tensor: Tensor) -> int:
        if id(tensor) not in self._seen:
            if tensor.is_quantized:
                self.records.append(self._quantized(tensor))
            else:
                self.records.append(self._sparse(tensor) if tensor.layout in _PARTS else self._dense(tensor))
            self._seen[id(tensor)] = tensor, len(self.records) - 1
        return self._seen[id(tensor)][1]

    def entry(self, index: int) -> Tensor:
        # A copy, since safetensors refuses tensors that share memory. It also resolves a conjugate view.
        block = self.blocks[index].to("cpu", copy=True, memory_format=torch.contiguous_format)
        if block.dtype in _NATIVE:
            return block
        return block.reshape(-1).view(torch.uint8).reshape(*block.shape, block.element_size())

    def _dense(self, tensor: Tensor) -> schema.Dense:
        record = schema.Dense(constant_name(tensor.dtype), tuple(tensor.shape))
        if not tensor.is_contiguous():
            strides = tensor.stride()
            record.expanded = tuple(axis for axis, stride in enumerate(strides) if not stride)
            # Keep the axes' order in memory. An explanation redraws dropout's mask, which depends on it.
            order = sorted(range(tensor.dim()), key=lambda axis: -strides[axis])
            record.order = () if order == sorted(order) else tuple(order)
            tensor = unexpanded(tensor).permute(order)
        self.blocks[len(self.records)] = tensor
        return record

    def _sparse(self, tensor: Tensor) -> schema.Sparse:
        parts = tuple(self.add(part(tensor)) for part in _PARTS[tensor.layout])
        coalesced = tensor.is_sparse and tensor.is_coalesced()
        return schema.Sparse(constant_name(tensor.layout), tuple(tensor.shape), parts, coalesced)  # type: ignore[arg-type]

    def _quantized(self, tensor: Tensor) -> schema.Quantized:
        if tensor.qscheme() == torch.per_tensor_affine:
            scales = torch.tensor(tensor.q_scale(), dtype=torch.float64)
            zero_points, axis = torch.tensor(tensor.q_zero_point()), None
        else:
            scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
            axis = tensor.q_per_channel_axis()
        parts = map(self.add, (_bytes_of(tensor.cpu().contiguous()), scales, zero_points))
        return schema.Quantized(constant_name(tensor.dtype), tuple(tensor.shape), *parts, axis)  # type: ignore[call-arg]


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def restore(records: list[schema.Tensor], entries: Mapping[str, Tensor]) -> list[Tensor]:
    tensors: list[Tensor] = []
    # Hide torch's warnings that sparse, quantized and complex half tensors are in beta or deprecated.
    with warnings.catch_warnings(action="ignore"):
        for index, record in enumerate(records):
            if isinstance(record, schema.Dense):
                if str(index) not in entries:
                    raise ValueError(f"the numbers of tensor {index} are missing")
                tensors.append(_dense(record, entries[str(index)]))
            elif isinstance(record, schema.Sparse):
                tensors.append(_sparse(record, tensors))
            else:
                tensors.append(_quantized(record, tensors))
    return tensors


def _dense(record: schema.Dense, entry: Tensor) -> Tensor:
    dtype, order = constant_named(torch.dtype, record.dtype), record.order or range(len(record.shape))
    shape = [1 if axis in record.expanded else record.shape[axis] for axis in order]
    expected = (dtype, shape) if dtype in _NATIVE else (torch.uint8, [*shape, dtype.itemsize])
    if (entry.dtype, list(entry.shape)) != expected or dtype in _QUANTIZED:
        raise ValueError(
            f"a tensor is declared as {record.dtype}{list(record.shape)}, "
            f"but stored as {constant_name(entry.dtype)}{list(entry.shape)}"
        )
    tensor = entry if dtype in _NATIVE else entry.reshape(-1).view(dtype).reshape(shape)
    if record.order:
        tensor = tensor.movedim(tuple(range(len(record.shape))), record.order)
    return tensor.expand(record.shape) if record.expanded else tensor


def _sparse(record: schema.Sparse, tensors: list[Tensor]) -> Tensor:
    """Has torch check the indices. By default it does not, and bad ones would write outside the tensor."""
    if record.layout == "sparse_coo":
        indices, values = (tensors[part] for part in record.parts)
        return torch.sparse_coo_tensor(
            indices, values, record.shape, is_coalesced=record.coalesced, check_invariants=True
        )
    compressed, plain, values = (tensors[part].contiguous() for part in record.parts)
    layout = constant_named(torch.layout, record.layout)
    return torch.sparse_compressed_tensor(
        compressed, plain, values, record.shape, layout=layout, check_invariants=True
    )


def _quantized(record: schema.Quantized, tensors: list[Tensor]) -> Tensor:
    dtype, stored = constant_named(torch.dtype, record.dtype), tensors[record.bytes]
    scales, zero_points = tensors[record.scales], tensors[record.zero_points]
    # At most four elements share a byte. A larger shape would allocate memory that the file does not back.
    if not stored.is_contiguous() or torch.Size(record.shape).numel() > 4 * stored.numel():
        raise ValueError(f"a quantized tensor of shape {list(record.shape)} has {stored.numel()} bytes")
    zeros = torch.zeros(record.shape, dtype=torch.float32)
    if record.axis is None:
        tensor = torch.quantize_per_tensor(zeros, float(scales), int(zero_points), dtype)
    else:
        tensor = torch.quantize_per_channel(zeros, scales, zero_points, record.axis, dtype)
    _bytes_of(tensor).copy_(stored)
    return tensor
