"""Straight-line programs that multiply a vector by a constant matrix in few operations."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# A linear combination: the non-zero coefficient of each variable.
_Sum = dict[int, Fraction]


class Operation(NamedTuple):
    """`coefficient * x + y`, or `coefficient * x` if y is None.

    x and y index the list of the program's inputs followed by the results of earlier steps.
    """

    coefficient: Fraction
    x: int
    y: int | None


@dataclass(frozen=True)
class Program:
    """Computes `matrix @ values` for any type of value that can be added and scaled."""

    inputs: int
    steps: tuple[Operation, ...]
    results: tuple[int, ...]

    @classmethod
    def from_matrix(cls, matrix: Sequence[Sequence[Fraction]], *, whole: bool = False) -> "Program":
        """A short program for `matrix`.

        A row of n terms takes n - 1 operations if one coefficient is 1, and n otherwise, less
        whatever it shares with other rows. Rows are finished in order, and a shared term is
        computed at its first use, so that few values are live at once. If `whole`, a matrix of
        integers gives a program of integers.
        """
        inputs = len(matrix[0])
        rows = [{j: c for j, c in enumerate(row) if c} for row in matrix]
        shared = _extract_shared_pairs(rows, inputs, whole)
        uses = Counter(term for row in rows for term in row.items())
        steps: dict[Operation, int] = {}

        def emit(step: Operation) -> int:
            return steps.setdefault(step, inputs + len(steps))

        def variable(index: int) -> int:
            return index if index < inputs else total(shared[index - inputs])

        def total(terms: _Sum) -> int:
            if not terms:
                return emit(Operation(Fraction(0), 0, None))
            # The first term needs a multiply of its own, unless it is 1 or another row has it.
            first = max(terms, key=lambda j: (terms[j] == 1, uses[j, terms[j]]))
            result = variable(first)
            if terms[first] != 1:
                result = emit(Operation(terms[first], result, None))
            for j, coefficient in terms.items():
                if j != first:
                    result = emit(Operation(coefficient, variable(j), result))
            return result

        results = tuple(total(row) for row in rows)
        return cls(inputs, tuple(steps), results)

    @property
    def operations(self) -> int:
        """The number of arithmetic operations, with a multiply-add as one."""
        return len(self.steps)

    def __call__(self, values: Sequence[T], multiply_add: Callable[[float, T, T], T]) -> list[T]:
        """Run with `a + b`, `a - b`, `-a`, `a * float` and `multiply_add(c, x, y)` = c * x + y.

        Nothing is changed in place. A result that needs no arithmetic is the input object itself.
        """
        return self._run(values, multiply_add, float)

    def exact(self, values: Sequence[T]) -> list[T]:
        """Run with unrounded coefficients, on fractions or object arrays of them."""
        return self._run(values, lambda c, x, y: x * c + y, Fraction)

    def _run(
        self,
        values: Sequence[T],
        multiply_add: Callable[[Any, T, T], T],
        constant: Callable[[Fraction], object],
    ) -> list[T]:
        if len(values) != self.inputs:
            raise ValueError(f"the program takes {self.inputs} values, but got {len(values)}")
        known: list[Any] = list(values)
        for c, x, y in self.steps:
            if y is None:
                known.append(-known[x] if c == -1 else known[x] * constant(c))
            elif c == 1:
                known.append(known[y] + known[x])
            elif c == -1:
                known.append(known[y] - known[x])
            else:
                known.append(multiply_add(constant(c), known[x], known[y]))
        return [known[index] for index in self.results]


def _extract_shared_pairs(rows: list[_Sum], inputs: int, whole: bool) -> list[_Sum]:
    """Rewrite `rows` until no two of them hold the same two variables in the same ratio.

    Returns the definitions of the new variables, which are numbered on from `inputs`. Pair by
    pair, this finds the even and odd parts that the rows of the points p and -p have in common.
    """
    shared: list[_Sum] = []
    # Working down from the last column divides only by leading coefficients, so constants stay
    # exact in binary if the points are. A new variable stands where the later of its two stood.
    column = list(range(inputs))
    while True:
        holders: defaultdict[tuple[int, int, Fraction], list[_Sum]] = defaultdict(list)
        for row in rows:
            for a, b in combinations(sorted(row, key=column.__getitem__, reverse=True), 2):
                if whole and abs(row[b]) < abs(row[a]):
                    a, b = b, a  # noqa: PLW2901
                if not whole or row[b] % row[a] == 0:
                    holders[a, b, row[b] / row[a]].append(row)
        repeated = [(pair, users) for pair, users in holders.items() if len(users) > 1]
        if not repeated:
            return shared
        (a, b, ratio), users = max(
            repeated, key=lambda item: (len(item[1]), column[item[0][0]], column[item[0][1]])
        )
        column.append(column[a])
        # The new variable inherits a's coefficients, and each 1 among them saves a multiply.
        if not whole and sum(row[b] == 1 for row in users) > sum(row[a] == 1 for row in users):
            a, b, ratio = b, a, 1 / ratio
        for row in users:
            row[inputs + len(shared)] = row.pop(a)
            del row[b]
        shared.append({a: Fraction(1), b: ratio})
