"""The default rule: importance sampling under a limit on gradient noise, steered by class scores (docs/rules.md)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .groups import ranks_within
from .rule import Candidates, Observations, Selection, WindowRule

Memory = dict[str, np.ndarray]

# How much sampling may add to the gradient's variance: see `_noise_limits`.
_NOISE_RATE = 0.03
_MOST_NOISE = 0.1
# A gradient this far below the largest that the run has averaged is negligible, whatever the other rows have.
_NEGLIGIBLE = 0.03
_SMALL_CLASS = 16  # rows
_LEAST_PROBABILITY = 0.01  # bounds the weights when residue is 0
_DOUBT_BANDS = 0.15, 0.45

# Difficulty is binned by octave, with one more bin for rows that have no value yet.
_LEVELS = 2.0 ** np.arange(-12, 15)
_EDGES = _LEVELS[1:] / 2**0.5
_UNKNOWN = len(_LEVELS)
# Each bin's forecast rests on about this many of its latest rows, and on a prior worth a few.
_FORECAST_ROWS = 512
_PRIOR_UNCHANGED, _PRIOR_ANY = 4.0, 0.5


@dataclass(frozen=True)
class AdaptiveRule(WindowRule):
    """Keep a row with a probability in proportion to the gradient that it is expected to give."""

    threshold: float = 0.67
    residue: float = 0.03
    warmup_rounds: int = 0

    weighted = fading = ordered = True

    @property
    def full_rounds(self) -> int:
        return self.warmup_rounds

    def select(self, seen: Observations) -> Selection:
        bands = np.digitize(seen.doubts, _DOUBT_BANDS)
        order = _stratified(_spread_classes(seen, seen.num_rows) * (len(_DOUBT_BANDS) + 1) + bands, seen.rng)
        return Selection(order, learned_classes=np.flatnonzero(seen.scores > self.threshold))

    def update(
        self, memory: Memory, num_rows: int, rows: np.ndarray, difficulty: np.ndarray, fresh: np.ndarray
    ) -> None:
        if "transitions" not in memory:
            memory.setdefault("difficulty", np.full(num_rows, np.nan, np.float16))
            memory.setdefault("credit", np.random.default_rng(0).random(num_rows, np.float32).astype(np.float16))
            memory.update(transitions=np.zeros((_UNKNOWN + 1, _UNKNOWN), np.float32), peak=np.zeros(()))
        old, new = memory["difficulty"][rows].astype(np.float32), np.minimum(difficulty, _LEVELS[-1])
        if (paired := ~fresh & ~np.isnan(new)).any():
            transitions = memory["transitions"]
            pairs = _bins(old[paired]) * _UNKNOWN + _bins(new[paired])
            counts = np.bincount(pairs, minlength=transitions.size).reshape(transitions.shape)
            transitions *= np.exp(-counts.sum(1, keepdims=True) / _FORECAST_ROWS)
            transitions += counts
            memory["peak"] = np.maximum(memory["peak"], new[paired].mean(dtype=np.float64))[...]
        # Augmentation and dropout make one value noisy. After a large fall, though, the old one is just out of date.
        averaged = new > old / 4
        memory["difficulty"][rows] = np.where(averaged & (new < old), (old + new) / 2, new)

    def worth_screening(self, window: Candidates, cost: float) -> np.ndarray:
        floors = self._floors(window)
        if not (thinnable := floors < 1).any():
            return thinnable
        bins, forecast = _bins(window.memory["difficulty"][window.rows]), _forecast(window.memory)
        limit = self._noise_limits(window, (forecast @ _LEVELS)[bins])[thinnable].mean()
        # The scale that the noise limit would give if every row's present difficulty were known.
        expected = np.bincount(bins[thinnable], minlength=len(forecast)) @ forecast
        scale = self._scale(window, _LEVELS, expected, limit, self._least(window))

        def price(difficulty: np.ndarray) -> np.ndarray:
            """A row's training cost, plus the noise that it adds, at the rate at which the limit trades the two."""
            keep = np.clip(difficulty / scale, self._least(window), 1)
            return keep + (difficulty / scale) ** 2 * (1 / keep - 1)

        # Between the mean and the root mean square: fading weights cut off part of the tail.
        unscreened = np.append(price((forecast[:-1] @ _LEVELS**1.5) ** (1 / 1.5)), 1)
        gain = (unscreened - forecast @ price(_LEVELS))[bins]
        # An unseen row may turn out to be of a class that is kept whole.
        gain[~window.seen] *= np.average(self._class_floors(window) < 1, weights=window.class_sizes)
        if window.needed is not None:  # those that are missed again save nothing
            gain[window.needed] *= window.scores[0]
        return thinnable & (gain > cost) & ((bins != _UNKNOWN) | ~window.seen)

    def keep_probabilities(self, window: Candidates) -> np.ndarray:
        floors, keep = self._floors(window), np.ones(len(window.rows))
        if (floors == 1).all():
            return keep
        last = window.memory["difficulty"][window.rows].astype(np.float64)
        known = ~np.isnan(last)
        difficulty = np.where(window.fresh & known, last, (_forecast(window.memory) @ _LEVELS)[_bins(last)])
        # Rows that are kept whole stay out of the limit, or their large gradients would excuse any noise in the rest.
        if (free := (floors < 1) & known).any():
            limits, floors = self._noise_limits(window, difficulty)[free], floors[free]
            # A class with a tighter limit counts as that much harder.
            shares = limits / limits.max()
            sizes = np.maximum(difficulty[free], _LEVELS[0]) / np.sqrt(shares)
            keep[free] = np.clip(sizes / self._scale(window, sizes, shares, limits, floors), floors, 1)
        return keep if window.needed is None else np.maximum(keep, window.needed)

    def sample(self, window: Candidates, keep: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, float]:
        owners, memory = window.processes, window.memory
        # Whole batches have room for a few more rows than were asked for. A budget has room for fewer.
        room = _bisect(
            lambda factors: np.bincount(owners, np.minimum(keep * factors[owners], 1)) <= count, owners.max() + 1
        )
        turns = np.minimum(keep * room[owners], 1)
        keep = np.maximum(keep, turns)
        # Systematic sampling: a row is due when its probabilities add up to 1, so none waits long by bad luck.
        credit = turns + (memory["credit"][window.rows] if "credit" in memory else window.rng.random(len(keep)))
        ranked = np.argsort(-(credit + 2 * (turns == 1) + 4 * ~window.seen), kind="stable")
        chosen = ranked[ranks_within(owners[ranked]) < count]
        if "credit" in memory:
            credit[chosen] -= 1
            memory["credit"][window.rows] = np.clip(credit, -0.5, 1.5)
        strata = _spread_classes(window, len(keep))[chosen] * 2 + (keep[chosen] == 1)
        chosen = chosen[_stratified(strata, window.rng)]
        return chosen, 1 / keep[chosen], 1 / keep.mean()

    def _least(self, window: Candidates) -> float:
        return max(self.residue, _LEAST_PROBABILITY, window.floor)

    def _scale(
        self,
        window: Candidates,
        sizes: np.ndarray,
        weights: np.ndarray,
        limit: np.ndarray | float,
        floors: np.ndarray | float,
    ) -> float:
        """The largest `s` for which keeping rows with probability `sizes / s` adds at most `limit` of the variance."""
        energy = weights * sizes**2
        allowed = np.sum(energy * limit)

        def within_limit(scale: np.ndarray) -> np.ndarray:
            return energy @ (1 / np.minimum(np.maximum(sizes / scale, floors), 1) - 1) <= allowed

        # The hardest rows are always kept: thinning all alike is no better than a shorter run.
        return max(min(_bisect(within_limit, 1)[0], sizes.max()), _NEGLIGIBLE * float(window.memory["peak"]))

    def _class_floors(self, window: Candidates) -> np.ndarray:
        """Each class's least keep probability: 1 until it is learned, and high if it is rare."""
        sizes = np.maximum(window.class_sizes, 1)
        average = window.class_sizes.sum() / max(np.count_nonzero(window.class_sizes), 1)
        floors = np.maximum(self._least(window) * np.maximum(average / sizes, 1) ** 1.5, (_SMALL_CLASS / sizes) ** 2)
        return np.where(window.scores > self.threshold, np.minimum(floors, 1), 1)

    def _floors(self, window: Candidates) -> np.ndarray:
        """Each row's least keep probability. One with several classes follows the neediest."""
        count, (positions, classes) = len(window.rows), window.members
        learned = (window.scores > self.threshold) & (window.class_sizes > 0)
        if window.round <= self.warmup_rounds or not learned.any() or "transitions" not in window.memory:
            return np.ones(count)
        floors = np.full(count, self._least(window))
        np.maximum.at(floors, positions, self._class_floors(window)[classes])
        return floors

    def _noise_limits(self, window: Candidates, difficulty: np.ndarray) -> np.ndarray:
        """For each row, the share of its variance that sampling may add.

        Noise costs accuracy in step with the errors that are left, and costs less the more often a row comes round.
        """
        # Gradients that have not fallen from their peak show errors that no class score does, such as a second head's.
        errors = np.maximum(1 - window.scores, difficulty.mean() / (3 * window.memory["peak"] + 1e-12) + 1e-6)
        lead = np.maximum(window.scores - self.threshold, 0) / errors
        by_class = window.rounds**0.5 * np.minimum(_NOISE_RATE * lead, _MOST_NOISE)
        # A row with several classes follows the weakest, and one with none follows the average.
        limits, (positions, classes) = (
            np.full(len(difficulty), np.average(by_class, weights=window.class_sizes)),
            window.members,
        )
        limits[positions] = np.inf
        np.minimum.at(limits, positions, by_class[classes])
        return limits


def _bins(difficulty: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(difficulty), _UNKNOWN, np.searchsorted(_EDGES, difficulty))


def _forecast(memory: Memory) -> np.ndarray:
    """For each bin of a row's last difficulty, the distribution of its next.

    Where old values predict badly, as under heavy augmentation, the bins look alike and little is dropped.
    """
    counts = memory["transitions"].astype(np.float64)
    overall = counts.sum(0) + 1e-9
    counts += _PRIOR_UNCHANGED * np.eye(*counts.shape) + _PRIOR_ANY * overall / overall.sum()
    return counts / counts.sum(1, keepdims=True)


def _bisect(holds: Callable[[np.ndarray], np.ndarray], count: int) -> np.ndarray:
    """The `count` largest values, from 2^-16 to 2^16, for which `holds` is true."""
    values = np.full(count, 2.0**-16)
    for halving in range(12):
        larger = values * 2 ** (16 / 2**halving)
        values = np.where(holds(larger), larger, values)
    return values


def _spread_classes(rows: Observations | Candidates, count: int) -> np.ndarray:
    """Each row's class, for spreading the classes evenly over the batches, or 0 for all where that is not safe."""
    classes = np.zeros(count, np.int32)
    # BatchNorm would let the model lean on a steady mix of classes, which is not there at inference.
    if not rows.batch_norm:
        np.maximum.at(classes, *rows.members)
    return classes


def _stratified(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order in which each stratum is spread evenly from start to end, which steadies the steps."""
    order = rng.permutation(len(strata))
    strata = strata[order]
    return order[np.argsort((ranks_within(strata) + rng.random(len(order))) / np.bincount(strata)[strata])]
