"""Tensors that claim to be on cuda:0 and compute on the CPU, under a GPU's rules."""

import math
import weakref

import torch
from torch import Tensor

aten = torch.ops.aten
GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the host

gpu_only = {}  # operators that the CPU lacks or runs differently, and what computes them here
_HOST_TYPES = (Tensor, torch.nn.Parameter)
_copies_under_way = []
_library = torch.library.Library("aten", "IMPL")


class Memory:
    """The bytes of the tensors made since `watch`, which is not the default because it costs time."""

    def __init__(self):
        self.watched, self.allocated, self.peak = False, 0, 0
        self._known = set()

    def watch(self, _device=None):
        self.watched, self.peak = True, self.allocated

    def note(self, storage):
        if (address := storage.data_ptr()) not in self._known:
            self._known.add(address)
            self.allocated += storage.nbytes()
            self.peak = max(self.peak, self.allocated)
            weakref.finalize(storage, self._release, address, storage.nbytes())

    def _release(self, address, size):
        self._known.discard(address)
        self.allocated -= size


memory = Memory()


class GpuTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        self = Tensor._make_wrapper_subclass(cls, values.shape, **layout, dtype=values.dtype, device=GPU)
        self.held = values
        if memory.watched:
            memory.note(values.untyped_storage())
        return self

    def __repr__(self):
        return f"GpuTensor({self.held})"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __getitem__(self, index):
        return super().__getitem__(_lists_as_tensors(index))

    def __setitem__(self, index, value):
        super().__setitem__(_lists_as_tensors(index), value)

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": GPU, **options})

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @property
    def data(self):
        return GpuTensor(self.held)

    @data.setter
    def data(self, other):
        Tensor.data.__set__(self, other)
        self.held = other.held

    @classmethod
    def __torch_dispatch__(cls, func, _types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def install():
    """Every other factory is made of these. They are real kernels of the dispatcher, so all threads have them."""
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a parameter cannot change its class
    for func in (aten.empty.memory_format, aten.empty_strided.default):
        _library.impl(func, lambda *args, func=func, **kwargs: _allocate(func, args, kwargs), "CUDA")
    _library.impl(aten._thnn_fused_lstm_cell.default, _lstm_cell, "AutogradCUDA")


def finish_copies():
    """The host has waited for the device."""
    while _copies_under_way:
        destination, values = _copies_under_way.pop(0)
        destination.data.copy_(values)


def _lists_as_tensors(index):
    """torch would move them to the device in a way that bypasses tensor subclasses."""
    if isinstance(index, tuple):
        return tuple(map(_lists_as_tensors, index))
    return torch.tensor(index, dtype=None if index else torch.int64) if isinstance(index, list) else index


def _allocate(func, args, kwargs):
    try:
        return GpuTensor(func(*args, **{**kwargs, "device": CPU}))
    except RuntimeError as error:
        raise torch.OutOfMemoryError("CUDA out of memory.") from error


def _run(func, args, kwargs):
    op = func.overloadpacket
    if op is aten.to:  # which arrives whole in inference mode
        return func.decompose(*args, **kwargs)
    if op is aten.copy_:
        return _copy(*args, **kwargs)
    if op is aten._to_copy and kwargs.get("device") == CPU:
        later = kwargs.get("non_blocking", False)
        return _copy(torch.empty_like(args[0].held, dtype=kwargs.get("dtype"), pin_memory=later), args[0], later)
    if op is aten.record_stream:
        return None
    _check_devices(func, args, kwargs)
    options = {name: _unwrap(value) for name, value in kwargs.items()} | ({"device": CPU} if "device" in kwargs else {})
    result = gpu_only.get(op, func)(*_unwrap(args), **options)
    if op is aten._local_scalar_dense:
        finish_copies()
    if func._schema.is_mutable:
        return None if result is None else _follow_layout(kwargs.get("out", args[0]))
    return result if kwargs.get("device") == CPU else _wrap(result)


def _copy(destination, source, non_blocking=False):
    if isinstance(destination, GpuTensor):
        destination.held.copy_(_unwrap(source))
    elif non_blocking and destination.is_pinned():  # whoever reads it before a wait gets nonsense
        _copies_under_way.append((destination, source.held.clone()))
        destination.fill_(math.nan if destination.is_floating_point() else 113)
    else:
        finish_copies()
        destination.copy_(source.held)
    return destination


def _check_devices(func, args, kwargs):
    """Only a scalar that is read may be on the host."""
    if func.overloadpacket in INDEXING and isinstance(args[0], GpuTensor):
        args = (args[0], *args[2:])
    values = [item for value in (*args, *kwargs.values()) for item in (value if isinstance(value, list) else [value])]
    on_host = [value for value in values if type(value) in _HOST_TYPES]
    if not on_host:
        return
    takes_scalars = func.overloadpacket not in (aten.cat, aten.stack)
    written = kwargs.get("out", values[0]) if func._schema.is_mutable else None
    if any(tensor.ndim or tensor is written or not takes_scalars for tensor in on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {func}")


def _follow_layout(tensor):
    """After an operator such as `resize_` or `squeeze_`."""
    held = tensor.held
    if (tensor.shape, tensor.stride()) != (held.shape, held.stride()):
        with torch._C._DisableTorchDispatch(), torch.utils._mode_utils.no_dispatch(), torch.no_grad():
            Tensor.data.__set__(tensor, GpuTensor(held))
    return tensor


def _unwrap(value):
    if type(value) is GpuTensor:
        return value.held
    return [_unwrap(item) for item in value] if isinstance(value, (list, tuple)) else value


def _wrap(value):
    if isinstance(value, list | tuple):
        return type(value)(map(_wrap, value))
    return GpuTensor(value) if isinstance(value, Tensor) else value


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    """What an LSTM runs on a GPU without cuDNN."""
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    admit, keep, new, emit = gates.chunk(4, dim=1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _widening(func):
    """A softmax on a GPU can read 16 bits and write 32."""
    return lambda x, dim, half_to_float: func(x.float() if half_to_float else x, dim, False)


def _narrowing(func):
    return lambda grad, output, dim, input_dtype: func(grad, output, dim, grad.dtype).to(input_dtype)


def _in_float32(func):
    """Tensor cores sum 16-bit products in float32, and most processors are very slow with 16 bits."""

    def product(*args, out=None, **options):
        if args and isinstance(args[-1], torch.dtype):  # the out_dtype of mm and its like
            *args, dtype = args
        elif (dtype := args[0].dtype).itemsize > 2:
            return func(*args, **options, **({} if out is None else {"out": out}))
        elif len({arg.dtype for arg in args if isinstance(arg, Tensor)}) > 1:
            raise RuntimeError(f"{func} needs tensors of one dtype")
        result = func(*(arg.float() if isinstance(arg, Tensor) else arg for arg in args), **options)
        if isinstance(result, tuple):
            return tuple(None if one is None else one.to(dtype) for one in result)
        return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)

    return product


gpu_only |= {op: _widening(op) for op in (aten._softmax, aten._log_softmax)}
gpu_only |= {op: _narrowing(op) for op in (aten._softmax_backward_data, aten._log_softmax_backward_data)}
gpu_only |= {
    op: _in_float32(op)
    for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.convolution_backward)
}
