"""Testing a suspect for customers' marks.

The evidence is a vector that is worked out before any customer's pattern is drawn. For a pattern that the suspect
never saw, its product with that vector at length 1 is standard normal, whatever the suspect is. So the choices made
here change how faint a mark can be found, and none of them can raise the chance of naming an innocent customer.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from scipy.special import ndtr
from torch.nn.functional import normalize, pad

from holdback.core.progress import Advance
from holdback.model import replay
from holdback.model.architecture import Architecture
from holdback.model.batches import Batch, Row, make_batches
from holdback.model.devices import fast_matmul
from holdback.model.head import read_head
from holdback.model.stitching import StitchedModel, assemble
from holdback.trace.marks.patterns import FEATURES, MAP, NOBODY, TABLE, Pattern, Secret, token_features
from holdback.trace.marks.weights import Matrix, rms
from holdback.trace.match.result import FOUND_BELOW, MarkFinding, MarkSource
from holdback.training.head_loss import head_loss

SAMPLED_WEIGHTS = 2**22
"""More would only raise a z that is in the hundreds, and each customer costs a pattern of this size."""
_TABLE_TOKENS = 512
_SMALLEST_P = 1e-300


@dataclass(frozen=True)
class Term:
    """What some rows of one of a pattern's matrices are multiplied with."""

    label: str
    rows: tuple[int, ...]
    values: torch.Tensor


@dataclass(frozen=True)
class MarkTest:
    source: MarkSource
    layer: int | None
    """The layer whose output would carry the mark. None is the mark on the weights."""
    terms: tuple[Term, ...]


def z_scores(tests: Sequence[MarkTest], pattern: Pattern) -> list[float]:
    drawn: dict[tuple[str, tuple[int, ...]], torch.Tensor] = {}

    def score(test: MarkTest) -> float:
        product = square = 0.0
        for term in test.terms:
            if (key := (term.label, term.rows)) not in drawn:
                drawn[key] = pattern.rows(term.label, term.rows, term.values.shape[1]).view(-1)
            values = term.values.reshape(-1)
            product, square = product + float(values @ drawn[key]), square + float(values @ values)
        return product / math.sqrt(square) if 0 < square < math.inf else 0.0

    return [score(test) for test in tests]


def corrected(z: float, comparisons: int) -> float:
    """One-sided, by Bonferroni's rule, which holds however the tests depend on each other."""
    return min(1.0, max(float(ndtr(-z)) * comparisons, _SMALLEST_P))


def find_mark(tests: Sequence[MarkTest], secret: Secret, customer: str, comparisons: int) -> MarkFinding:
    """The customer's best test. `comparisons` counts all customers, times all tests that could have been run."""
    z, test = max(zip(z_scores(tests, Pattern(secret, customer)), tests, strict=True), key=lambda pair: pair[0])
    p_value = corrected(z, comparisons)
    return MarkFinding(
        customer=customer, p_value=p_value, found=p_value < FOUND_BELOW, z=z, source=test.source, layer=test.layer
    )


def sampled_rows(secret: Secret, matrices: Sequence[Matrix], most: int) -> dict[Matrix, tuple[int, ...]]:
    """About `most` weights in all. Without the secret, nobody can tell which rows are worth scrubbing."""
    share, pattern = min(1, most / max(1, sum(math.prod(each.shape) for each in matrices))), Pattern(secret, NOBODY)

    def choose(matrix: Matrix) -> tuple[int, ...]:
        order = pattern.rows(f"sample {matrix.label}", [0], matrix.shape[0])[0].argsort(stable=True)
        return tuple(sorted(order[: math.ceil(share * len(order))].tolist()))

    return {matrix: choose(matrix) for matrix in matrices}


def weight_term(matrix: Matrix, rows: tuple[int, ...], own: torch.Tensor, theirs: torch.Tensor) -> Term:
    """The suspect's difference from the owner's matrix, with each row at the same length."""
    own, theirs = own[list(rows)].float(), theirs[list(rows)].float().nan_to_num(0, 0, 0)
    # A pruned weight has lost its mark, and a row's scale says nothing.
    kept = own * (theirs != 0)
    change, along = theirs - kept, normalize(kept)
    change = normalize(change - along * (change * along).sum(1, keepdim=True), eps=1e-30) * own.shape[1] ** 0.5
    return Term(matrix.label, rows, change.clamp_(-3, 3))


class Runner:
    """A whole model in memory that shows what its layers give."""

    def __init__(self, stitched: StitchedModel) -> None:
        self.architecture: Architecture = stitched.shell.architecture
        self.network = assemble(stitched).requires_grad_(False).to(self.architecture.device)
        self.head = read_head(self.architecture, self.network)

    def run(self, batch: Batch, layers: Sequence[int]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """What the head gets, and what these layers gave."""
        with self._watching(layers) as states, fast_matmul(self.architecture.device):
            return replay.head_input(self.network, batch.ids), states

    @contextmanager
    def _watching(self, layers: Sequence[int]) -> Iterator[list[torch.Tensor]]:
        states: list[torch.Tensor] = []

        def note(_module: Any, _inputs: Any, output: Any) -> None:
            hidden = replay.hidden_of(output)
            states.append(hidden.requires_grad_() if torch.is_grad_enabled() else hidden)

        with ExitStack() as hooks:
            for index in sorted(layers):
                hooks.enter_context(self.architecture.layers(self.network)[index].register_forward_hook(note))
            yield states


@dataclass(frozen=True)
class SampledText:
    """A suspect of which only samples are known: each row from this place on."""

    starts: Sequence[int]


class BehaviourTests:
    """Evidence from what a suspect does with some rows of text.

    Its states are compared with the owner's. For its outputs, the evidence is the direction in which a change of the
    owner's states or weights would bring the owner's outputs nearer to them.
    """

    def __init__(
        self, owner: Runner, secret: Secret, layers: Sequence[int], weight_rows: dict[Matrix, tuple[int, ...]]
    ) -> None:
        self._owner, self._layers, self._weight_rows = owner, sorted(layers), weight_rows
        self._features = token_features(secret, owner.network.get_input_embeddings().weight)
        slots = owner.architecture.layers(owner.network)
        self._matrices = [slots[each.layer].get_parameter(each.name).requires_grad_() for each in weight_rows]

    def of(
        self,
        rows: Sequence[Row],
        outputs: Runner | SampledText | None,
        states: Runner | None = None,
        advance: Advance = lambda _: None,
    ) -> list[MarkTest]:
        """`states` is the suspect in the owner's basis. Advances by one for each token."""
        readout = _Readout(self._features, rows)
        sources: dict[MarkSource, object] = {"states": states, "outputs": outputs}
        sums = {source: [_Sum(readout) for _ in self._layers] for source, given in sources.items() if given}
        of_weights = [torch.zeros(len(chosen), each.shape[1]) for each, chosen in self._weight_rows.items()]
        for batch in make_batches(rows, self._owner.architecture.device):
            ids, real = batch.ids[batch.real].cpu(), batch.real
            with torch.no_grad():
                ends, theirs = states.run(batch, self._layers) if states else (None, [])
                if isinstance(outputs, Runner) and outputs is not states:
                    ends, _ = outputs.run(batch, ())
            with torch.set_grad_enabled(outputs is not None):
                end, own = self._owner.run(batch, self._layers)
                slopes = self._slopes(batch, end, [*own, *self._matrices], outputs, ends) if outputs else []
            for total, first, second in zip(sums.get("states", ()), own, theirs, strict=False):
                total.add(ids, normalize((second[real].float() - first.detach()[real].float()).nan_to_num(0, 0, 0)))
            for total, slope in zip(sums.get("outputs", ()), slopes, strict=False):
                values = slope[real].float()
                total.add(ids, values if isinstance(outputs, SampledText) else normalize(values))
            for summed, chosen, slope in zip(of_weights, self._weight_rows.values(), slopes[len(own) :], strict=False):
                summed += slope[list(chosen)].cpu()
            advance(len(ids))
        tests = [
            MarkTest(source, layer, total.terms())
            for source, totals in sums.items()
            for layer, total in zip(self._layers, totals, strict=True)
        ]
        if outputs and of_weights:
            parts = zip(self._weight_rows.items(), of_weights, self._matrices, strict=True)
            terms = (
                Term(each.label, chosen, summed * rms(matrix.detach())) for (each, chosen), summed, matrix in parts
            )
            tests.append(MarkTest("outputs", None, tuple(terms)))
        return tests

    def _slopes(
        self,
        batch: Batch,
        end: torch.Tensor,
        inputs: list[torch.Tensor],
        outputs: Runner | SampledText,
        their_end: torch.Tensor | None,
    ) -> list[torch.Tensor]:
        head = self._owner.head
        if isinstance(outputs, SampledText):
            starts = torch.tensor([[outputs.starts[row]] for row in batch.rows], device=end.device)
            sampled = batch.scored & (torch.arange(batch.ids.shape[1], device=end.device) >= starts - 1)
            loss = head_loss(head, end[sampled], batch.next_ids[sampled])
        else:
            assert their_end is not None
            theirs, size = their_end[batch.real], len(head.weight)

            def wanted(chunk: slice) -> torch.Tensor:
                chances = outputs.head.logits(theirs[chunk])[:, :size].softmax(-1)
                return chances if chances.shape[1] == size else pad(chances, (0, size - chances.shape[1]))

            loss = head_loss(head, end[batch.real], wanted)
        slopes = torch.autograd.grad(-loss, inputs, allow_unused=True, materialize_grads=True)
        return [slope.nan_to_num_(0, 0, 0) for slope in slopes]


class _Readout:
    """How each token's vectors count towards the table and the map. A frequent token counts more, but not in step."""

    def __init__(self, features: torch.Tensor, rows: Sequence[Row]) -> None:
        counts = torch.bincount(torch.tensor([token for row in rows for token in row]), minlength=len(features))
        frequent = counts.argsort(descending=True, stable=True)[: min(_TABLE_TOKENS, int(counts.count_nonzero()))]
        self.tokens = tuple(frequent.tolist())
        self.places = torch.full_like(counts, len(frequent)).index_copy_(0, frequent, torch.arange(len(frequent)))
        self.table_weights = counts[frequent, None] ** -0.25
        roots = counts[:, None].sqrt()
        scales, axes = torch.linalg.eigh((features.T @ (features * roots)).double())
        whitening = (axes / (scales.clamp(min=0) + 1e-3 * scales.mean() + 1e-30).sqrt()) @ axes.T
        self.map_weights = features @ whitening.float() / roots.clamp(min=1)


class _Sum:
    """One layer's vectors, one for each position, gathered into the shape of the boundary mark's patterns."""

    def __init__(self, readout: _Readout) -> None:
        self._readout, self._table, self._map, self._squares = readout, *torch.zeros(3, 1, 1)

    def add(self, ids: torch.Tensor, vectors: torch.Tensor) -> None:
        vectors, readout = vectors.cpu(), self._readout
        by_token = torch.zeros(len(readout.tokens) + 1, vectors.shape[1]).index_add_(0, readout.places[ids], vectors)
        self._table = self._table + by_token[:-1]
        self._map = self._map + readout.map_weights[ids].T @ vectors
        self._squares = self._squares + vectors.square().sum(0)

    def terms(self) -> tuple[Term, ...]:
        # A few coordinates of a residual stream are far larger than the rest, and would drown them.
        spread = (self._squares + 0.1 * self._squares.median() + 1e-30).sqrt()

        def at_length(values: torch.Tensor, length: float) -> torch.Tensor:
            return length * normalize(values / spread, dim=(0, 1), eps=1e-30)  # type: ignore[arg-type]

        table = at_length(self._table * self._readout.table_weights, 1)
        return Term(TABLE, self._readout.tokens, table), Term(MAP, tuple(range(FEATURES)), at_length(self._map, 2))
