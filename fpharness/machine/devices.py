"""Chooses the device, measures its peak memory, and describes the hardware for a run's summary."""

import logging
import platform
import re
import sys
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch

from fpharness import __version__
from fpharness.errors import InputError
from fpharness.kernels.backends.hardware import has_half_hardware, native_quantized_modes
from fpharness.machine.hardware import Hardware, Versions
from fpharness.observer import NOTICES


def _why_no_gpu() -> str | None:
    """Return why torch cannot use the GPU. Return None if it can, and an empty string if there is no GPU."""
    with warnings.catch_warnings(record=True) as caught:  # torch reports an unusable driver only as a warning
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return " ".join(str(warning.message).splitlines()[0] for warning in caught)
    built_for = [int(match[1]) for arch in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", arch))]
    major, minor = torch.cuda.get_device_capability(0)
    if built_for and 10 * major + minor < min(built_for):
        return f"It has no kernels for the {torch.cuda.get_device_name(0)}: install a torch for an older CUDA."
    return None


def choose_device(name: str | None, local_rank: int = 0) -> torch.device:
    """Return the device for ``cpu``, ``cuda`` or ``cuda:N``. By default, use a GPU if there is one.

    Each process on a machine gets its own GPU, counting up from N by ``local_rank``.
    """
    if name == "cpu":
        return torch.device("cpu")
    automatic = name in (None, "auto")
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", "cuda" if automatic else str(name))):
        raise InputError(f"--device takes cpu, cuda or cuda:N, not {name!r}.")
    if (why := _why_no_gpu()) is not None:
        if not automatic:
            problem = f"--device {name} needs a CUDA GPU, and torch {torch.__version__} finds none that it can use."
            raise InputError(" ".join(filter(None, (problem, why, "Use --device cpu."))))
        if why:
            logging.getLogger(NOTICES).warning(
                "Using the CPU, since torch %s cannot use the GPU. %s", torch.__version__, why
            )
        return torch.device("cpu")
    index = int(match[1] or 0) + local_rank
    if index >= (count := torch.cuda.device_count()):
        raise InputError(f"This needs the GPU cuda:{index}, and there are only {count}. Lower --device or --nproc.")
    return torch.device("cuda", index)


def _proc_entry(file: str, key: str) -> str | None:
    with suppress(OSError):
        if match := re.search(rf"^{key}\s*:\s*(.+)$", Path("/proc", file).read_text(), re.MULTILINE):
            return match[1]
    return None


def peak_memory(device: torch.device) -> int:
    """Return the peak bytes allocated to tensors on a GPU, or this process's peak resident memory on a CPU.

    Return 0 where the peak is unknown: for the CPU on Windows, and for a GPU without CUDA, such as Apple's.
    """
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type != "cpu" or sys.platform == "win32":
        return 0
    if high_water := _proc_entry("self/status", "VmHWM"):  # on Linux, getrusage would count the parent's peak too
        return int(high_water.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_hardware(device: torch.device, processes: int = 1) -> Hardware:
    cpu = _proc_entry("cpuinfo", "model name") or platform.processor() or platform.machine()
    return Hardware(
        device=device.type,
        name=torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        threads=torch.get_num_threads(),
        system=f"{platform.system()} {platform.machine()}",
        half_units={name: has_half_hardware(device.type, getattr(torch, name)) for name in ("float16", "bfloat16")},
        narrow_units=native_quantized_modes(device),
        processes=processes,
    )


def describe_versions(*more_libraries: str) -> Versions:
    libraries = {name: version(name) for name in ("torch", "numpy", *more_libraries)}
    return Versions(fpharness=__version__, python=platform.python_version(), **libraries)
