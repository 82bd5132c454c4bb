"""Writes the table of real models in docs/memory.md: `python tests/memory_table.py`."""

from pathlib import Path

from mac_probes import survey

from fixserve.host.registry import Registry
from fixserve_compat.harness.testbed import Testbed
from fixserve_compat.installs import environments
from fixserve_compat.matrix import docs
from fixserve_compat.matrix.plan import upstreams_of
from fixserve_compat.matrix.render import markdown_table
from fixserve_compat.mlx_lm.real_models import MACS, MODELS

PAGE = Path(__file__).parents[1] / "docs" / "memory.md"


def thousands(tokens, own):
    return "all" if tokens >= own else f"{tokens // 1000}k"


def table(rows):
    found = {(row["model"], tuple(row["mac"])): row for row in rows}

    def cell(name, mac):
        row = found.get((name, mac))
        if row is None:
            return "-"
        sizes = [
            thousands(row[key], MODELS[name].context) for key in ("cached", "listed", "served")
        ]
        return "all" if sizes[0] == "all" else " / ".join(sizes)

    header = ["Mac (working set)", *MODELS]
    lines = [
        [f"{mac.memory >> 30} GB ({mac.working_set / 1e9:.1f})", *(cell(n, mac) for n in MODELS)]
        for mac in MACS
    ]
    return markdown_table(header, lines) + "\n"


def updated(page, rows):
    return docs.with_part(page, "contexts", table(rows))


def main():
    registry = Registry.installed()
    newest = [release for release in upstreams_of(registry) if release.server == "mlx-lm"][-1]
    environment = environments.build(registry.servers["mlx-lm"], newest)
    with Testbed(environment, registry) as testbed, testbed.patched() as lab:
        PAGE.write_text(updated(PAGE.read_text(), lab.call(survey)))


if __name__ == "__main__":
    main()
