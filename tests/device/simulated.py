"""Builds and registers the device that simulated.cpp describes.

Torch's set-up for a device written in Python gives its tensors no memory, and a tape reads storages.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import types
from contextlib import nullcontext
from pathlib import Path

import torch

NAME = "simulated"
SOURCE = Path(__file__).with_suffix(".cpp")
CACHE = SOURCE.parents[2] / ".device_cache"


def find_compiler():
    """None on Windows too, where the flags below do not apply."""
    names = () if sys.platform == "win32" else (os.environ.get("CXX", "c++"), "g++", "clang++")
    return next(filter(None, map(shutil.which, names)), None)


def build():
    """The library for this source and this torch. It is compiled only once."""
    digest = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
    library = CACHE / f"{torch.__version__}-{digest}.so"
    if not library.exists():
        CACHE.mkdir(exist_ok=True)
        root, partial = Path(torch.__file__).parent, library.with_suffix(f".{os.getpid()}")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        flags = ["-std=c++20", "-shared", "-fPIC", "-w", abi, f"-I{root / 'include'}"]
        links = [f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
        subprocess.run([find_compiler(), *flags, SOURCE, *links, "-o", partial], check=True)
        partial.replace(library)  # so that another process never loads half a file
    return library


def _gates(gates, bias, count):
    return (gates if bias is None else gates + bias).chunk(count, 1)


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    pairs = zip(_gates(from_input, input_bias, 4), _gates(from_hidden, hidden_bias, 4), strict=True)
    write, forget, new, read = (left + right for left, right in pairs)
    cell = forget.sigmoid() * cell + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    given, kept = _gates(from_input, input_bias, 3), _gates(from_hidden, hidden_bias, 3)
    reset, update = (given[0] + kept[0]).sigmoid(), (given[1] + kept[1]).sigmoid()
    new = (given[2] + reset * kept[2]).tanh()
    return new + update * (hidden - new), hidden.new_empty(0)


def register():
    """Call it before the process's first backward pass, which is when autograd starts its device threads."""
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend(NAME)
    generator = torch.ops.simulated.default_generator()
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda index: nullcontext(),
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        waits=torch.ops.simulated.waits,
    )
    torch._register_device_module(NAME, module)
    # Recurrent layers call these on an accelerator, and the CPU has no kernels for them.
    module.kernels = torch.library.Library("aten", "IMPL")
    module.kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    module.kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    # Torch prints a tensor by way of float64, except on the few devices that it knows to have none.
    to_float64 = torch._tensor_str.tensor_totype
    torch._tensor_str.tensor_totype = lambda tensor: to_float64(
        tensor.cpu() if tensor.device.type == NAME else tensor
    )
    return torch.device(NAME, 0)
