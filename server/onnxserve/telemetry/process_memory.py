"""How much memory a process holds. Each figure is 0 for one that has ended."""

import psutil


def private_memory_bytes(pid: int) -> int:
    """Without mapped files, which the kernel can drop and workers share.

    macOS does not tell them apart, so there they count.
    """
    resident_bytes, file_backed_bytes = _resident_and_file_backed(pid)
    return resident_bytes - file_backed_bytes


def resident_memory_bytes(pid: int) -> int:
    return _resident_and_file_backed(pid)[0]


def _resident_and_file_backed(pid: int) -> tuple[int, int]:
    try:
        memory = psutil.Process(pid).memory_info()
    except (psutil.Error, OSError):
        return 0, 0
    return memory.rss, getattr(memory, "shared", 0)
