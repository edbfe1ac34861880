"""An evaluation's scores and sample grid, as Markdown, JSON and PNG."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from PIL import Image

from hopmix.training.ganhopper.metrics import Figure

Row = dict[str, float | Figure]


@dataclass(frozen=True)
class Report:
    scores: Mapping[str, Mapping[str, float | Figure]]
    """The scores, keyed by row and then by column."""
    grid: Image.Image

    def rounded(self) -> dict[str, dict[str, object]]:
        """The scores rounded for JSON. A `Figure` becomes its value and its interval's bounds."""
        return {
            name: {
                column: [round(v, 3) for v in cell] if isinstance(cell, Figure) else round(cell, 3)
                for column, cell in row.items()
            }
            for name, row in self.scores.items()
        }

    def markdown(self) -> str:
        """One Markdown table for each group of consecutive rows with the same columns."""
        lines = []
        for columns, rows in groupby(self.scores.items(), lambda row: tuple(row[1])):
            table = [["", *columns], ["---"] * (1 + len(columns))]
            table += [[name, *map(_cell, row.values())] for name, row in rows]
            lines += [*(f"| {' | '.join(cells)} |" for cells in table), ""]
        return "\n".join(lines)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "scores.json").write_text(json.dumps(self.rounded(), indent=2) + "\n")
        self.grid.save(folder / "grid.png")


def _cell(cell: float | Figure) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*cell) if isinstance(cell, Figure) else f"{cell:.3g}"
