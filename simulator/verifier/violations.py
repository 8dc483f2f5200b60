"""Every rule that the verifier holds a plan to."""

from enum import Enum, unique

from meshplan.schemas.errors import InvalidPlanError


@unique
class Violation(Enum):
    """A broken rule. Its name is the `code` of the error, and its value the message."""

    # The graph and the request.
    other_graph = "the plan is for graph {}, and this one is {}"
    mesh_mismatch = "the mesh does not fit the devices"
    other_target = "the graph's kernels are for {}"
    phase_order = "the phases are out of order"
    tensor_mismatch = "the plan misstates the shape or dtype of {!r}"
    phase_repeat = "phase {} must run {} times"

    # Values and their layouts.
    given_mismatch = "{!r} is missing from 'given', or does not belong there"
    resting_layout = "{!r} may not rest in its layout"
    unknown_value = "the plan has no value {}"
    wrong_tensor = "value {} is {!r}, the wrong tensor here"
    bad_layout = "{!r} has a bad layout: {}"
    illegal_layout = "{!r} cannot lie on this mesh as {}"
    value_size = "value {} of {!r} takes {} bytes"
    made_twice = "value {} is made twice"
    not_made = "value {} is read before it is made"
    use_after_free = "{!r} is used after it was freed or overwritten"
    not_arrived = "{!r} is used before its collective is waited for"
    protected = "{!r} belongs to the caller and must be kept"
    in_transit = "{!r} is given up while a collective reads it"
    view_freed = "a view is freed"

    # Ops, recomputes and overwrites.
    unknown_op = "the graph has no op {!r}"
    operand_count = "op {!r} has another number of operands"
    illegal_strategy = "the rule of op {!r} does not allow these layouts"
    view_mismatch = "op {!r} may not run as a {}"
    never_runs = "op {!r} never runs"
    computed_twice = "op {!r} is computed twice"
    wrong_phase = "op {!r} runs outside its phase"
    effect_order = "op {!r} has effects and is out of order"
    stale_read = "op {!r} reads {!r} on the wrong side of an update"
    updates_copy = "op {!r} updates a copy of {!r}"
    early_recompute = "op {!r} is recomputed before it has run"
    recompute_not_forward = "op {!r} is no forward op and cannot repeat"
    recompute_impure = "op {!r} is impure and cannot repeat"
    recompute_forbidden = "op {!r} is pinned, or its result lasts, so it cannot repeat"
    recompute_deep = "without deep recomputation, op {!r} repeats only once, in backward"
    random_layout = "op {!r} is random, so it must repeat in its first layouts"
    seed_layout = (
        "op {!r} draws the random numbers of {!r} again, so it must be split as that op is"
    )
    exchange_layout = "op {!r} must split the tokens as their dispatch does"
    exchange_axis = "op {!r} exchanges rows along an axis that is not the experts'"
    unknown_variant = "op {!r} has no variant of {} pieces"
    reuse_forbidden = "the request forbids reuse"
    view_overwrites = "the view {!r} overwrites its input"
    not_a_donor = "op {!r} may not overwrite input {}"
    donor_read_twice = "op {!r} overwrites what it reads twice"
    donor_size = "op {!r} overwrites a buffer of another size or layout"
    donor_not_dense = "op {!r} overwrites a view that skips or repeats elements"

    # Collectives and buckets.
    illegal_collective = "{} cannot give {!r} that layout"
    wrong_arrival = "the collectives do not bring {!r} to its target's layout"
    unavailable_collective = "the request's runtime has no {}"
    missing_wait = "a blocking collective is not followed by its wait"
    not_started = "value {} is waited for but is not on its way"
    still_running = "a copy is still under way when {} ends"
    overlap_forbidden = "the request forbids background collectives"
    background_activation = "{!r} moves in the background but is no weight or gradient"
    no_work_after = "no work is left to hide the reduction of {!r}"
    no_work_before = "no work has run yet to hide the gather of {!r}"
    in_two_buckets = "a copy is in two buckets"
    bucket_member = "a bucket holds a value that no collective makes"
    bucket_order = "a bucket's copies do not start and end together, in its order"
    bucket_collectives = "the bucket of {!r} mixes collectives or axes"
    bucket_dtypes = "the bucket of {!r} mixes dtypes"
    bucket_forbidden = "the request keeps the collectives of {!r} out of buckets"

    # The host.
    offload_forbidden = "the request has no host, or forbids offloading"
    wrong_place = "{!r} is on the host where it must be on the device, or the other way round"
    not_offloadable = "{!r} is offloaded, but is no result or is a view"
    offload_layout = "{!r} changes its layout on its way to or from the host"
    host_full = "the host has no room for {!r}"

    # Outputs and gradients.
    never_delivered = "{!r} is never delivered"
    not_deliverable = "{!r} is no gradient or output"
    delivered_twice = "{!r} is delivered twice"
    partial_delivery = "{!r} is delivered as a partial sum"
    delivery_phase = "{!r} is delivered outside the backward pass"
    delivery_layout = "{!r} is not delivered in its parameter's layout"
    sum_layout = "{!r} is not delivered in its sum's layout"
    added_to_itself = "{!r} is added to itself"
    never_reduced = "{!r} is held back and never reduced"
    not_from_sum = "{!r} is not reduced from its sum, after the last pass"

    # Pins.
    pinned_recompute = "op {!r} is pinned to be recomputed"
    pinned_split_point = "{!r} is not among the pinned split points"
    pinned_layout = "{!r} is not in its pinned layout"
    pinned_collective = "a pin forbids moving {!r} twice"
    pinned_bucket = "pins keep {!r} out of its bucket"

    # The arena and the ordering edges.
    no_arena = "the request asks for an arena, and there is none"
    offset_count = "the arena needs one entry per value"
    no_offset = "{!r} or its workspace has no place in the arena"
    misaligned = "{!r} is not aligned"
    out_of_bounds = "{!r} is out of bounds"
    overlap = "{!r} and {!r} overlap"
    not_in_place = "{!r} is not at the offset of what it overwrites"
    bucket_slice = "{!r} is not the next padded slice of its bucket"
    bucket_padding = "{!r} is in a bucket's padding"
    backward_edge = "an ordering edge goes against the plan's order"
    missing_edge = "no ordering edge {} (steps {} and {})"

    # Pipelines.
    illegal_schedule = "the schedule cannot run: {}"
    illegal_cut = "stage {} does not lie between two cuts that the graph allows"
    other_stage = "the plan of stage {} is for another stage, or for other devices or options"
    crossing_layout = "{!r} is sent in one layout and received in another"
    tied_layout = "the tied parameter {!r} lies differently on two stages"
    false_ranks = "the figures of the pipeline are misstated"

    # The budget, and the figures that the plan states.
    over_budget = "the peak of {} bytes, at {!r}, is over the budget, {}"
    arena_over_budget = "the arena makes {} bytes: too many"
    false_arena_peak = "the arena's true peak is {} bytes"
    false_budget = "the summary states another budget"
    false_peak = "the true peak is {} bytes"
    false_host_bytes = "the host holds {} bytes"
    false_memory = "the memory at each step is misstated"
    false_time = "the true step time is {} s"
    false_bound = "the lower bound is above the plan's own time"

    def error(self, *details: object) -> InvalidPlanError:
        return InvalidPlanError(self.value.format(*details), self.name)


def require(condition: object, violation: Violation, *details: object) -> None:
    if not condition:
        raise violation.error(*details)
