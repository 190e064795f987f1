"""Run this to write the catalog's backends into the docs."""

import re
from pathlib import Path

from attnmux.backends import catalog
from attnmux.backends.limits import FEATURES, PHASES
from attnmux.layout import LAYOUTS
from attnmux.selection.storage import describe_sizes

PAGE = Path(__file__).parents[1] / "docs/selection.md"


def row(entry):
    limits = entry.limits
    missing = [name for name in FEATURES if name not in limits.features]
    others = [f"{phase} only" for phase in limits.phases if set(limits.phases) != set(PHASES)]
    others += [f"heads of up to {limits.max_head_dim}"] if limits.max_head_dim else []
    others += [f"{layout} only" for layout in limits.layouts if set(limits.layouts) != set(LAYOUTS)]
    if limits.page_sizes != type(limits)().page_sizes:
        others.append(f"pages of {describe_sizes(limits.page_sizes)}")
    return [
        f"`{entry.name}`",
        str(entry.priority),
        ", ".join(entry.families),
        ", ".join(limits.devices or ["any"]),
        ", ".join(limits.dtypes),
        ", ".join(limits.kv_dtypes),
        ", ".join(limits.features) if len(missing) > 1 else " but ".join(["all", *missing]),
        "; ".join(others),
    ]


def updated():
    headers = ["Name", "Priority", "Families", "Devices", "Dtypes", "`kv_dtype`", "Features", "Limits"]
    entries = [entry for entry in catalog.every_entry() if entry.target.startswith("attnmux.")]
    table = "".join(
        f"| {' | '.join(cells)} |\n" for cells in [headers, ["---"] * len(headers), *map(row, entries)]
    )
    text, count = re.subn(
        r"(?s)(<!-- From the catalog.*?-->\n).*?(<!-- End)", rf"\1\n{table}\n\2", PAGE.read_text()
    )
    assert count == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(updated())
