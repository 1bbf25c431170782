"""Theorem 1 by simulation: whether the tokens collapse, against depth and against the replaced layer's place.

Its network has layers of X + softmax(XQ (XK)ᵀ / (√d_Q ‖X‖²)) X.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from holdback.core.report import Chart, ReferenceLine, Series
from holdback.core.stats import Floats
from holdback.papers.result import Claim, DataTable, ExperimentOutcome, agreement, measured

TOKENS, WIDTH, HEAD_WIDTH = 8, 16, 4
BOUND = 2.5
"""D, the spectral norm of every Q and K. It puts the predicted transition near the middle."""


@dataclass(frozen=True)
class Layer:
    query: Floats
    key: Floats

    @classmethod
    def draw(cls, random: np.random.Generator) -> "Layer":
        matrices = random.standard_normal((2, WIDTH, HEAD_WIDTH))
        return cls(*(BOUND * matrix / np.linalg.norm(matrix, 2) for matrix in matrices))

    def attention(self, states: Floats) -> Floats:
        scores = states @ self.query @ (states @ self.key).T
        weights: Floats = softmax(scores / (math.sqrt(HEAD_WIDTH) * np.linalg.norm(states, 2) ** 2), axis=1)
        return weights

    def __call__(self, states: Floats) -> Floats:
        return states + self.attention(states) @ states


def spread(states: Floats) -> float:
    """The share of the states' norm that differs between tokens: 0 when they have collapsed, and at most 1."""
    return float(np.linalg.norm(states - states.mean(0)) / np.linalg.norm(states))


def spreads(layers: list[Layer], states: Floats) -> list[float]:
    """After each layer."""
    found = []
    for layer in layers:
        # A layer commutes with scaling, so this changes nothing but the risk of overflow.
        states = layer(states / np.linalg.norm(states))
        found.append(spread(states))
    return found


@dataclass(frozen=True)
class Construction:
    """The victim's layer and the input from the proof of statement 2."""

    layer: Layer
    states: Floats
    beta: float

    @property
    def transition(self) -> float:
        return math.log2(2 / (1 + self.beta))


def construct() -> Construction:
    """Every column of the input is one vector v ⊥ 1, and Q = K attend along it as strongly as D allows.

    The proof needs v to be an eigenvector of the attention, so v is the best of those with as many +1 as −1.
    """
    matrix = np.zeros((WIDTH, HEAD_WIDTH))
    matrix[:, 0] = BOUND / math.sqrt(WIDTH)
    layer, candidates = Layer(matrix, matrix), []
    for count in range(1, TOKENS // 2 + 1):
        vector = np.repeat([1.0, -1.0, 0.0], [count, count, TOKENS - 2 * count])
        states = np.outer(vector, np.ones(WIDTH))
        beta = np.linalg.norm(layer.attention(states) @ vector) / np.linalg.norm(vector)
        candidates.append(Construction(layer, states, float(beta)))
    return max(candidates, key=lambda candidate: candidate.beta)


DEPTH = 48
"""Deep enough to collapse, and too shallow for float64's rounding to collapse the constructed input."""
COLLAPSED = 1e-3
_DRAWS = 5
_NUDGE = 0.1
_CASES = (
    "Random: random victims and inputs. Proof: the victim and the input that statement 2 constructs. "
    f"Nudged: the same with noise of {_NUDGE:g} on the input."
)
_PLACES = range(2, DEPTH + 1, 2)
_ALPHAS = tuple(place / DEPTH for place in _PLACES)


@dataclass(frozen=True)
class Runs:
    name: str
    unmodified: Floats
    """[draws, depth]"""
    replaced: Floats
    """[draws, places, depth]"""

    @property
    def final(self) -> Floats:
        return self.replaced[:, :, -1]


def simulate(seed: int) -> ExperimentOutcome:
    random, proof = np.random.default_rng(seed), construct()
    drawn = [([Layer.draw(random) for _ in range(DEPTH)], _noise(random)) for _ in range(_DRAWS)]
    nudged = [([proof.layer] * DEPTH, proof.states + _NUDGE * _noise(random)) for _ in range(_DRAWS)]
    runs = (
        _run("Random", drawn, random),
        _run("Proof", [([proof.layer] * DEPTH, proof.states)] * _DRAWS, random),
        _run("Nudged", nudged, random),
    )
    return ExperimentOutcome(
        claims=(*_theorem(runs, proof), _lemma(drawn)),
        tables=(_table(runs, proof),),
        figures=(_by_depth(runs), _by_place(runs, proof)),
    )


def _noise(random: np.random.Generator) -> Floats:
    return random.standard_normal((TOKENS, WIDTH))


def _run(name: str, cases: list[tuple[list[Layer], Floats]], random: np.random.Generator) -> Runs:
    replaced = [
        [spreads([*layers[: place - 1], Layer.draw(random), *layers[place:]], states) for place in _PLACES]
        for layers, states in cases
    ]
    return Runs(name, np.array([spreads(*case) for case in cases]), np.array(replaced))


def _theorem(runs: tuple[Runs, ...], proof: Construction) -> list[Claim]:
    drawn, constructed, _ = runs
    early = np.array(_ALPHAS) < proof.transition
    most, least = drawn.final[:, early].max(), constructed.final[:, ~early].min()
    exception, unmodified = constructed.final[:, early].min(), drawn.unmodified[:, -1].max()
    appears = any(
        (each.final[:, early] < COLLAPSED).all() and (each.final[:, ~early] >= COLLAPSED).all() for each in runs
    )
    return [
        measured(
            "early_random",
            "Below α*, random victims collapse",
            "spread 0",
            most,
            ".0e",
            most < COLLAPSED,
            f"with no layer replaced, the spread is at most {unmodified:.0e}",
        ),
        measured(
            "early_any",
            "Below α*, every input collapses",
            "spread 0",
            exception,
            ".2g",
            exception < COLLAPSED,
            "On the proof's own input the tokens come in opposite pairs, and no Q and K can break that symmetry.",
        ),
        measured("late", "Above α*, the proof's victim does not collapse", "spread 1", least, ".2g", least > 0.99),
        Claim(
            name="transition",
            statement="Collapse changes with α, at α*",
            paper=f"α* = {proof.transition:.2f}",
            measured="a transition" if appears else "no transition",
            agreement=agreement(appears),
            note=f"β = {proof.beta:.2f} is what the proof's construction attains. Collapse is a spread under "
            f"{COLLAPSED:g} after {DEPTH} layers.",
        ),
    ]


def _lemma(cases: list[tuple[list[Layer], Floats]]) -> Claim:
    miss = max(
        float(np.linalg.norm(layers[0](states).sum(0) - 2 * states.sum(0)) / np.linalg.norm(2 * states.sum(0)))
        for layers, states in cases
    )
    note = "It would if the attention's columns summed to 1. A softmax makes only its rows do so."
    return measured("lemma_2", "A layer doubles each column's sum", "error 0", miss, ".0e", miss < 1e-9, note)


def _table(runs: tuple[Runs, ...], proof: Construction) -> DataTable:
    early = np.array(_ALPHAS) < proof.transition

    def cells(each: Runs) -> tuple[str, ...]:
        groups = each.unmodified[:, -1], each.final[:, early], each.final[:, ~early]
        return each.name, *(f"{np.median(group):.2g}" for group in groups)

    return DataTable(
        title=f"The spread of the tokens after {DEPTH} layers",
        header=("Victim", "Unmodified", "α < α*", "α > α*"),
        rows=tuple(map(cells, runs)),
        note=f"Medians over {_DRAWS} draws, and over the places of the replaced layer. {_CASES}",
    )


def _by_depth(runs: tuple[Runs, ...]) -> Chart:
    depths, series = tuple(map(float, range(1, DEPTH + 1))), list[Series]()
    for each in runs:
        series.append(Series(label=f"{each.name}, early", x=depths, y=_medians(each.replaced[:, 0]), style="line"))
        series.append(Series(label=f"{each.name}, unmodified", x=depths, y=_medians(each.unmodified), style="dashed"))
    return Chart(
        title="Collapse against depth",
        caption=f"With layer {_PLACES[0]} of {DEPTH} replaced (early), and with none. {_CASES}",
        x_label="Layers passed",
        y_label="Spread of the tokens",
        series=tuple(series),
        log_y=True,
    )


def _by_place(runs: tuple[Runs, ...], proof: Construction) -> Chart:
    series = list[Series]()
    for each in runs:
        level = _medians(each.unmodified)[-1:]
        series.append(Series(label=each.name, x=_ALPHAS, y=_medians(each.final)))
        series.append(Series(label=f"{each.name}, unmodified", x=(0.0, 1.0), y=level * 2, style="dashed"))
    return Chart(
        title="Collapse against α",
        caption=f"The spread after {DEPTH} layers, with layer α·{DEPTH} replaced. The theorem predicts a step at α*.",
        x_label="α",
        y_label="Spread of the tokens",
        series=tuple(series),
        marks=(ReferenceLine(label=f"α* = {proof.transition:.2f}", at=proof.transition),),
        log_y=True,
    )


def _medians(draws: Floats) -> tuple[float, ...]:
    return tuple(np.median(draws, axis=0).tolist())
