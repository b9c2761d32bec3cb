"""`torch.cuda` for the simulated device, and the emulated CUDA source in place of our CUDA libraries."""

import contextlib
import functools
from types import SimpleNamespace

import torch

from icefall_stable.losses.kernels.native import NativeKernels
from icefall_stable.native import build, library
from tests.simulated_gpu.tensor import finish_copies, memory

# Tests may change these. The memory is only reported: it sets no limit.
properties = SimpleNamespace(name="simulated GPU", major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)


class Event:
    def __init__(self, *_args, **_options):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        finish_copies()
        return True

    def synchronize(self):
        finish_copies()


class Stream(torch.Stream):
    """All streams are one, and work is done as it is queued."""

    cuda_stream = 0

    def __new__(cls, *_args, **_options):
        return super().__new__(cls, stream_id=0, device_index=0, device_type=1)

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        finish_copies()


class _Selection(contextlib.nullcontext):
    """Of a device or a stream."""


def install(emulated_library):
    answers = {
        **dict.fromkeys(("_lazy_init", "set_device", "manual_seed_all", "get_rng_state", "set_rng_state")),
        "empty_cache": None,
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("current_device", "memory_reserved"), 0),
        "device_count": 1,
        "is_current_stream_capturing": False,
        "get_device_properties": properties,
        "get_arch_list": ["sm_70", "sm_80", "sm_90"],
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_args, answer=answer, **_options: answer)
    torch.cuda.get_device_name = lambda device=None: properties.name
    torch.cuda.get_device_capability = lambda device=None: (properties.major, properties.minor)
    torch.cuda.mem_get_info = lambda device=None: (properties.total_memory, properties.total_memory)
    torch.cuda.reset_peak_memory_stats = memory.watch
    torch.cuda.memory_allocated = lambda device=None: memory.allocated
    torch.cuda.max_memory_allocated = lambda device=None: memory.peak
    torch.cuda.synchronize = lambda device=None: finish_copies()
    torch.cuda.current_stream = lambda device=None: Stream()
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    torch.cuda.Event, torch.cuda.Stream = Event, Stream
    torch.cuda.device = torch.cuda.stream = _Selection
    torch.tensor, torch.as_tensor = _made_on_host(torch.tensor), _made_on_host(torch.as_tensor)
    torch.distributed.Logger.set_runtime_stats_and_log = lambda _: None  # DDP's timer needs real events
    _emulate_libraries(emulated_library)


def _made_on_host(factory):
    """These factories move their result in a way that bypasses tensor subclasses."""

    def make(data, *args, device=None, requires_grad=False, **options):
        tensor = factory(data, *args, **options)
        tensor = tensor if device is None else tensor.to(device)
        return tensor.requires_grad_() if requires_grad else tensor

    return make


def _emulate_libraries(emulated_library):
    real_open, real_call, real_run = library.open_library, library.Library.call, NativeKernels._run

    @functools.cache
    def open_library(part, level):
        return library.Library(emulated_library(part), level) if level == build.CUDA else real_open(part, level)

    def call(self, name, *args):
        _check_pointers(name, args, self.level == build.CUDA)
        return real_call(self, name, *args)

    def run(self, name, *fields, **options):
        _check_pointers(name, fields, on_gpu=False)
        return real_run(self, name, *fields, **options)

    library.open_library, library.Library.call, NativeKernels._run = open_library, call, run


def _check_pointers(name, values, on_gpu):
    if any(isinstance(value, torch.Tensor) and value.is_cuda != on_gpu for value in values):
        raise AssertionError(f"{name} was given a pointer to the wrong device")
