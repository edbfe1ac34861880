"""Following one subject through a video, so that its square neither jitters nor lags."""

from collections.abc import Sequence

import numpy as np

from hopmix.models.ganhopper.framing import Square

REACH = 5
"""The frames on each side that a square is smoothed over. A shorter gap is bridged."""
NEAR = 0.35
"""How far a subject may move between two sightings, in sides of its square."""

Sighting = tuple[int, Square]
"""The number of a track, and where its subject was found."""


class Tracker:
    """Keeps to the subject that it has, though another becomes more prominent."""

    def __init__(self, number: int) -> None:
        self.number, self.track, self.missed = number, 0, 0
        self.last: Square | None = None
        self.company: Sequence[Square] = ()
        """All that were found when the subject was last seen."""

    def follow(self, found: Sequence[Square]) -> Sighting | None:
        """`found` are the next frame's subjects, the most prominent first."""
        wanted = found[self.number - 1] if len(found) >= self.number else None
        if last := self.last:
            nearest = min(found, key=lambda square: _apart(square, last), default=None)
            if nearest and _apart(nearest, last) < NEAR:
                self.last, self.company, self.missed = nearest, found, 0
                return self.track, nearest
            self.missed += 1
            # A face in a new place means a cut or a leap. One that was there is a bystander.
            new = wanted and all(_apart(wanted, other) >= NEAR for other in self.company)
            if self.missed < REACH and not new:
                return None
        self.last, self.company, self.track, self.missed = wanted, found, self.track + 1, 0
        return (self.track, wanted) if wanted else None


def steadied(window: Sequence[Sighting | None]) -> Square | None:
    """The square for the middle one of 2 × REACH + 1 frames, or None if it shows no subject.

    It lies on a line that is fitted through its track's sightings, so steady motion is kept.
    """
    before, after = (next(filter(None, w), None) for w in (window[REACH::-1], window[REACH:]))
    if not (before and after and before[0] == after[0]):
        return None
    seen = {i - REACH: each[1] for i, each in enumerate(window) if each and each[0] == before[0]}
    if len(seen) == 1:
        return before[1]
    times, points = np.array([*seen]), np.array([[s.corner, s.top] for s in seen.values()])
    corner, top = np.polyfit(times, points, 1, w=np.exp(-((times / REACH) ** 2)))[1]
    return Square(corner=complex(corner), top=complex(top))


def _apart(a: Square, b: Square) -> float:
    return (abs(a.centre - b.centre) + abs(abs(a.top) - abs(b.top))) / abs(b.top)
