"""How much memory a process holds."""

import contextlib
import os
from pathlib import Path


def private_memory_bytes(pid: int) -> int:
    """Without mapped files, which the kernel can drop and workers share. 0 if it is not known."""
    with contextlib.suppress(OSError):
        _, resident, file_backed, *_ = Path(f"/proc/{pid}/statm").read_text().split()
        return (int(resident) - int(file_backed)) * os.sysconf("SC_PAGE_SIZE")
    return 0
