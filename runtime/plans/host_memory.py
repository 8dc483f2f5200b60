"""How much of the host's memory this process may use."""

import os
from pathlib import Path


def host_memory_bytes(root: Path = Path("/")) -> int:
    """The machine's, or less if a control group limits it, as in a container or a Slurm job."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        own, limit = (
            Path(name.lstrip("/")),
            "memory.limit_in_bytes" if controllers else "memory.max",
        )
        for group in (own, *own.parents):
            file = root / "sys/fs/cgroup" / controllers / group / limit
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)
