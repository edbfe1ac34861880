"""What an evaluation found."""

import json
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from PIL import Image


@dataclass(frozen=True)
class Report:
    scores: dict[str, dict[str, float]]
    """Figures by row, then by column."""
    grid: Image.Image

    def rounded(self) -> dict[str, dict[str, float]]:
        return {
            row: {column: round(value, 3) for column, value in figures.items()}
            for row, figures in self.scores.items()
        }

    def markdown(self) -> str:
        """A table for each run of rows that have the same columns."""
        lines = []
        for columns, rows in groupby(self.scores.items(), lambda row: tuple(row[1])):
            table = [["", *columns], ["---"] * (1 + len(columns))]
            table += [[name, *(f"{value:.3g}" for value in row.values())] for name, row in rows]
            lines += [*(f"| {' | '.join(cells)} |" for cells in table), ""]
        return "\n".join(lines)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "scores.json").write_text(json.dumps(self.rounded(), indent=2) + "\n")
        self.grid.save(folder / "grid.png")
