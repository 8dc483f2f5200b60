"""The one record that tunes the search."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Parameters:
    """How the search spends its time. No parameter changes the space, or what a bound means.

    A share is of what is left on the clock when its step begins. Under a work limit, seconds that
    are not about writing plans are units of work.
    """

    off: frozenset[str] = frozenset()
    """The names of the stages to skip."""

    # Writing, verifying and sending the plan take about this many times as long as building the
    # space; but at most so many times `first_plan_s`, and this share of the time limit.
    finishing_ratio: float = 3.3
    slowest_finish: float = 1.5
    finishing_share: float = 0.45
    # However little that leaves, the search gets this many times as long as building the space, up
    # to `most_overrun_s`. That is enough for a first relaxation, which gives most of the gain.
    # It overruns no further once its gap is within `late_gap`.
    least_search_ratio: float = 4
    most_overrun_s: float = 0.9
    late_gap: float = 0.005
    # For the graph's own order, if there is another; and for memory, if that is the objective.
    first_order_share: float = 0.5
    memory_share: float = 0.7
    # For finding anything that fits, before more of the optimizer's state goes to the host.
    before_fallback_share: float = 0.85
    # A refusal whose minimum is proved spends no longer than this on its last percent.
    polish_s: float = 2.0
    # Within `settled_gap` of its bound, a search starts no further stage once this share of its
    # limit has passed without a gain of 0.01%.
    settled_gap: float = 0.001
    patience_share: float = 0.2

    # recipes: for the layouts that each leaves open.
    recipe_share: float = 0.1
    least_recipe_s: float = 0.2
    most_recipe_s: float = 5.0
    # partial_recipes: on larger graphs the aggregated model improves on a recipe sooner.
    partial_recipes: int = 3
    most_nodes_to_bisect: int = 2000
    # segments: so many lengths are tried, or until so many in a row have not helped.
    segment_lengths: int = 14
    segment_patience: int = 3
    # other_order and nested_checkpoints
    reordering_work: float = 0.2
    nested_recipes: int = 2
    # local_recomputes: the main hope for the least memory, where the whole relaxation is weak.
    # For time it stops within `local_gap`, where the relaxation is likely to change the layouts.
    local_gap: float = 0.005
    local_share: float = 0.1
    local_share_for_memory: float = 0.35
    # axis_by_axis: it runs if relaxing the whole space would take more than this share.
    slow_relaxation_share: float = 0.85
    axis_share: float = 0.25
    # relaxation: it ends early once less than `outgrown_share` of its pairs can beat the best.
    relaxation_share: float = 0.75
    relaxation_rounds: int = 4
    outgrown_share: float = 0.4
    # It takes a further cut only with time for `round_growth` times its last round, and if that
    # closed `least_cut_gain` of the gap.
    round_growth: float = 4
    least_cut_gain: float = 0.02
    # With `many_pairs`, the simplex method gets a trial: so long for each, or that share if more.
    many_pairs: int = 3000
    simplex_s_per_pair: float = 7e-5
    simplex_share: float = 0.2
    # The first model is rough if the true one would take over this share; so many cores follow.
    true_cuts_share: float = 0.4
    relaxed_cores: int = 2
    # It dives among the labels that a relaxation uses.
    support_share: float = 0.2
    # While the gap is above `margin_gap`, it asks for less memory, by these shares of the excess.
    margin_gap: float = 0.06
    margin_shares: tuple[float, ...] = (0.25, 0.5, 1.0)
    # So many of the labelings that it mixes get a small model, which dives for `sketch_s`.
    labelings: int = 4
    rounding_share: float = 0.2
    sketch_s: float = 0.35
    # CP-SAT then gets `rescue_s`, if the model's bound leaves this much, and this share of the gap.
    least_promise: float = 0.015
    promise_share: float = 0.4
    rescue_s: float = 0.8
    # neighbourhoods: none is searched within this gap. A region has so many groups, each with so
    # many other labels; the search ends after `region_patience` in a row without a gain.
    neighbourhood_gap: float = 0.01
    regions_share: float = 0.6
    region_groups: int = 10
    region_labels: int = 4
    region_patience: int = 16
    # pairwise_layouts: one search for each share of the background traffic that is charged.
    pairwise_share: float = 0.4
    exposed_shares: tuple[float, ...] = (0.1, 1.0)
    # A core that is too large keeps this share of its room above the bound, so many times;
    # and a fine model gives way to the aggregated one after `fine_core_levels`.
    core_narrowing: float = 0.6
    core_levels: int = 12
    fine_core_levels: int = 2
    # core_layouts
    core_share: float = 0.2
    # branch_and_cut: its turns double in length, until so many in a row close little of the gap.
    branching_share: float = 0.6
    first_turn_s: float = 0.4
    stalled_turns: int = 2
    least_turn_gain: float = 0.1
    # recomputes_per_block, aggregated_model, all_recomputes and exact_model
    per_block_share: float = 0.3
    aggregated_share: float = 0.4
    all_recomputes_share: float = 0.5
    exact_share: float = 1.0

    # With no more labels over all nodes, and no more pairs, the exact model is best solved at once.
    few_labels: int = 200
    few_pairs: int = 1000
    # With few layouts open, variables per block are affordable for this many repeatable nodes.
    most_unaggregated_nodes: int = 400
    # Building and relaxing a model takes at least this long for each pair of layouts; and past
    # so many pairs, longer in proportion. Memory rows multiply that, and more so where they follow
    # long chains of recomputes. A model with variables per block also pays for each node.
    s_per_pair: float = 3.5e-5
    easy_pairs: int = 2500
    rows_factor: float = 2
    long_chain_factor: float = 8
    s_per_exact_node: float = 1.5e-4
    # The same for a rough model of many pairs, where the first-order method can take over.
    large_s_per_pair: float = 5e-5

    # Within one model. One that only seeks schedules stops within this share of the search's gap,
    # or else within `coarsest_gap`.
    coarse_gap_share: float = 0.05
    coarsest_gap: float = 0.002
    least_model_s: float = 0.3
    least_simplex_s: float = 0.05
    cut_rounds: int = 8
    cuts_per_round: int = 6
    # Cuts are slow to write in a model of more variables than `wide_variables`, so it takes few.
    wide_variables: int = 2000
    wide_cuts: int = 2
    # A branch tries so many variables that no other has tried.
    trials: int = 3
    # A relaxation this far below the best plan is no guide; clause learning does better there.
    weak_gap: float = 0.1
    # CP-SAT's slices grow slowly while cuts are being added, and else quickly.
    first_slice_s: float = 0.5
    slice_growth_with_cuts: float = 1.2
    slice_growth: float = 2
    solutions_replayed: int = 3
    # Further over the budget than this share, a greedy repair is seldom a good one.
    repair_reach: float = 0.25
    repair_rounds: int = 10
