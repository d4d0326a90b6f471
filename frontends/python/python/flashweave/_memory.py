"""The memory of buffers, of PyTorch's tensors, and of arrays on a GPU."""

import ctypes
import math
import sys
from typing import Any, NamedTuple


class DeviceMemory(NamedTuple):
    address: int
    nbytes: int


def destination(buffer: Any) -> memoryview | DeviceMemory:
    """What a read may fill. The caller must keep `buffer` alive meanwhile."""
    if _is_tensor(buffer):
        _check_is_plain(buffer)
        if buffer.device.type == "cuda":
            return DeviceMemory(buffer.data_ptr(), buffer.nbytes)
        return _host_tensor(buffer)
    if (interface := getattr(buffer, "__cuda_array_interface__", None)) is not None:
        return _cuda_array(interface)
    if getattr(getattr(buffer, "dtype", None), "kind", "") in ("m", "M"):
        buffer = buffer.view("i8")  # NumPy exports no buffer of times.
    view = memoryview(buffer)
    if view.readonly or not view.c_contiguous:
        flaw = "read-only" if view.readonly else "not contiguous"
        raise TypeError(
            f"this {type(buffer).__name__} is {flaw}; read into a bytearray or an array"
        )
    if view.format == "O":
        raise TypeError("an array of objects cannot be read into; use one of numbers")
    return view


def host_destination(buffer: Any) -> memoryview:
    memory = destination(buffer)
    if isinstance(memory, DeviceMemory):
        raise TypeError("this buffer is on a GPU; fill it with `read_into` of the client")
    return memory


def first(memory: memoryview | DeviceMemory, nbytes: int) -> memoryview | DeviceMemory:
    if isinstance(memory, DeviceMemory):
        return DeviceMemory(memory.address, nbytes)
    if nbytes == memory.nbytes:
        return memory
    return memoryview((ctypes.c_char * nbytes).from_buffer(memory))


def source(data: Any) -> Any:
    """A buffer with the bytes of `data`, which may be a tensor."""
    if not _is_tensor(data):
        return data
    return _host_tensor(data.detach().cpu().resolve_conj().resolve_neg().contiguous())


def _is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _check_is_plain(tensor: Any) -> None:
    if tensor.device.type not in ("cpu", "cuda") or tensor.nbytes and not tensor.data_ptr():
        raise TypeError("this tensor has no memory of its own on the CPU or on a CUDA device")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise TypeError("this tensor is not contiguous; read into one that is, and copy_ from that")


def _host_tensor(tensor: Any) -> memoryview:
    _check_is_plain(tensor)
    if not tensor.nbytes:
        return memoryview(bytearray())
    array: Any = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    array.owner = tensor
    return memoryview(array).cast("B")


def _cuda_array(interface: dict[str, Any]) -> DeviceMemory:
    (address, is_read_only), shape = interface["data"], interface["shape"]
    step = int(interface["typestr"][2:].partition("[")[0])
    nbytes = step * math.prod(shape)
    for count, stride in zip(shape[::-1], (interface.get("strides") or ())[::-1], strict=False):
        if count > 1 and stride != step:
            raise TypeError("this GPU array is not contiguous; read into one that is")
        step *= count
    if is_read_only:
        raise TypeError("this GPU array is read-only; read into one that may be written")
    return DeviceMemory(address, nbytes)
