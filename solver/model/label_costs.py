"""What taking each label adds to a relaxation's bound, read from its reduced costs.

No solution is below the bound plus the reduced costs of its x and y. A label calls for a y on each
of its edges, and those for labels of its neighbours, so far more is ruled out than by its own.
"""

import numpy as np

from meshplan.solver.engines.arrays import Floats
from meshplan.solver.engines.min_marginals import min_marginals
from meshplan.solver.model.variables import Variables
from meshplan.solver.space.tables import number_kinds

FORESTS = 6


def label_costs(variables: Variables, reduced_costs: Floats) -> list[Floats]:
    """For each group and label; infinite for a label that the model leaves out."""
    cost_of = np.maximum(reduced_costs, 0.0).tolist()
    costs = [np.full(len(group.labels), np.inf) for group in variables.space.groups]
    for row, labels in zip(costs, variables.label, strict=True):
        row[list(labels)] = [sum(cost_of[x] for x in chosen.terms) for chosen in labels.values()]
    tables: dict[tuple[int, int], Floats] = {}
    for (source, target), edge in variables.edges.items():
        if not edge.ends:
            continue
        (rests, rest_of), (wants, want_of) = map(number_kinds, (source.layouts, target.layouts))
        row_of, column_of = ({a: at for at, a in enumerate(end)} for end in (rests, wants))
        table = np.full((len(rests), len(wants)), np.inf)
        for (rest, wanted), used in edge.pair.items():
            (y,) = used.terms
            table[row_of[rest], column_of[wanted]] = cost_of[y]
        table, ends = table[np.ix_(rest_of, want_of)], (source.group.index, target.group.index)
        if ends[0] > ends[1]:
            table, ends = table.T, (ends[1], ends[0])
        tables[ends] = table + tables.get(ends, 0.0)
    return min_marginals(costs, tables, FORESTS)
