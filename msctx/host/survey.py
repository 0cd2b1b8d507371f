"""The work of `msctx topo`."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from msctx.host.placement import HostPlacement, place
from msctx.host.topology import Host, Sysroot, discover, visible_devices
from msctx.system.files import Pathlike, as_json, json_text
from msctx.system.outputs import OutputFile


@dataclass(frozen=True)
class TopoResult:
    """A host, and where its ranks are placed."""

    host: Host
    placement: HostPlacement

    def to_dict(self) -> dict[str, Any]:
        assignments = [asdict(assignment) for assignment in self.placement.assignments]
        return as_json({"ranks": assignments, "notes": self.placement.notes, "warnings": self.placement.warnings})


def survey_host(
    ranks: int | None, sysroot: Pathlike | None, save: Pathlike | None, bind_file: Pathlike | None, *, force: bool
) -> TopoResult:
    files = Sysroot(Path(sysroot) if sysroot else None)
    host = discover(files)
    visible = visible_devices(host.devices, os.environ)
    placement = place(host, ranks or len(visible) or 1, visible)
    inputs = [files.root / name for name in files.texts]
    output = OutputFile(bind_file, "topo --bind-file", force, inputs) if bind_file else None
    if save:
        files.save(Path(save))
    if output:
        output.write_text(json_text(placement.bind_file()))
    return TopoResult(host, placement)
