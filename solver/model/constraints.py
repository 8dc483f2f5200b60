"""The joint model's constraints on layouts and copies: one method for each family.

The symbols are those of `variables`. A class has n buffers, and for each of its reads, `late` is
how many of the n run in backward: all of a backward op's, and r of a forward op's.
"""

from collections import defaultdict
from collections.abc import Collection

from meshplan.schemas.layout import Layout
from meshplan.solver.engines.program import ZERO, Sum, total
from meshplan.solver.model.variables import Copies, EdgePairs, Pair, Variables, made_late_among
from meshplan.solver.space.flow import Read


class Constraints:
    """Writes the rows that every model has. Those for memory come later, from `memory`."""

    def __init__(self, variables: Variables) -> None:
        self._variables, self._program = variables, variables.program

    def add_all(self) -> None:
        """The list of the families, under what each holds for."""
        for label in self._variables.label:
            self.one_label(label)
        for edge in self._variables.edges.values():
            self.pairs_add_up_to_labels(edge)
            self.no_forbidden_pair(edge)
        for copies in self._variables.copies:
            early, late = self._readers(copies)
            self.forward_makes_its_copies(copies, early)
            self.backward_makes_what_is_not_kept(copies, early, late)
            self.pinned_to_one_reshard(copies, early)
            self.pinned_to_recompute(copies)

    def one_label(self, label: dict[int, Sum]) -> None:
        """Each group takes one label.

        sum over l of x[g, l] = 1
        """
        self._program.equal(total(label.values()), 1)

    def pairs_add_up_to_labels(self, edge: EdgePairs) -> None:
        """An edge's pair is that of its two labels. Unlike y >= x + x' - 1, this relaxes tightly.

        sum over b of y[e, a, b] = x[lies in a]
        sum over a of y[e, a, b] = x[is wanted in b]
        """
        for side, end in enumerate(edge.ends):
            parts: dict[Layout, list[Sum]] = {layout: [] for layout in end}
            for pair, used in edge.pair.items():
                parts[pair[side]].append(used)
            for layout, chosen in end.items():
                self._program.equal(total(parts[layout]), chosen)

    def no_forbidden_pair(self, edge: EdgePairs) -> None:
        """No reshard is made for an update, without a route, or too slowly to beat the best plan.

        y[e, a, b] = 0
        """
        for used in edge.forbidden:
            self._program.equal(used, 0)

    def forward_makes_its_copies(self, copies: Copies, early: dict[Pair, list[Sum]]) -> None:
        """A copy is paid for once, however many forward reads share it.

        w[k, p] >= y[e, p]   for the edge e of each forward read
        """
        for pair, uses in early.items():
            copies.made_early[pair] = self._program.at_least("made_early", uses, 1)

    def backward_makes_what_is_not_kept(
        self, copies: Copies, early: dict[Pair, list[Sum]], late: dict[Pair, list[Sum]]
    ) -> None:
        """Backward makes each copy that it reads, unless forward made it; then it may keep that.

        z[k, p] >= n * y[e, p] - n * w[k, p]   for each backward read
        w[k, p] <= sum of the forward reads' y[e', p]
        """
        size = len(copies.buffers)
        for pair, needs in late.items():
            if pair not in early:
                copies.made_late[pair] = self._program.at_least("made_late", needs, size)
                continue
            again = self._variables.count("made_late", size, made_late_among(copies.buffers, pair))
            copies.made_late[pair] = again
            if needs:
                self._program.at_most(copies.made_early[pair], total(_distinct(early[pair])))
            for need in _distinct(needs):
                self._program.at_most(need - copies.made_early[pair] * size, again)

    def pinned_to_one_reshard(self, copies: Copies, early: dict[Pair, list[Sum]]) -> None:
        """A pin can forbid making a copy again.

        z[k, p] <= n * (1 - y[e, p])   for the edge e of each forward read
        """
        size = len(copies.buffers)
        for pair, again in copies.made_late.items() if copies.buffers[0].is_resharded_once else ():
            for use in early.get(pair, ()):
                self._program.at_most(again + use * size, size)

    def pinned_to_recompute(self, copies: Copies) -> None:
        """Where a pin forbids keeping a result for a read in backward, its writer runs again.

        r[writer] >= late * y[e, no reshard]   for each such read
        r[writer] >= z[k, p]                   if it may be kept for no read
        """
        buffer, variables = copies.buffers[0], self._variables
        if buffer.may_be_split_point:
            return
        remade = variables.recomputed([each.writer for each in copies.buffers if each.writer])
        for reads in copies.reads:
            if not (reads[0].is_late and buffer.may_be_kept):
                self._program.at_most(self._late_by_pair(reads).get(None, ZERO), remade)
        for again in () if buffer.may_be_kept else copies.made_late.values():
            self._program.at_most(again, remade)

    def _readers(self, copies: Copies) -> tuple[dict[Pair, list[Sum]], dict[Pair, list[Sum]]]:
        """For each pair, the y of the forward reads, and n * y of the backward reads.

        A pair is also among the latter if only recomputes may read it again.
        """
        early: defaultdict[Pair, list[Sum]] = defaultdict(list)
        late: defaultdict[Pair, list[Sum]] = defaultdict(list)
        for reads in copies.reads:
            pairs = self._variables.pairs(reads[0])
            is_late, may_repeat = reads[0].is_late, reads[0].node in self._variables.recomputes_of
            for pair, used in pairs.items():
                if pair and (is_late or may_repeat):
                    late[pair] += [used * len(reads)] if is_late else []
                if pair and not is_late:
                    early[pair].append(used)
        return early, late

    def _late_by_pair(self, reads: list[Read]) -> dict[Pair | None, Sum]:
        variables, nodes = self._variables, [read.node for read in reads]
        late = Sum(len(reads)) if reads[0].is_late else variables.recomputed(nodes)
        return self._program.spread(late, variables.pairs(reads[0]))


def _distinct(sums: list[Sum]) -> Collection[Sum]:
    return {each.key: each for each in sums}.values()
