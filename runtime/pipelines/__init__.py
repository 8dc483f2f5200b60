"""Runs a pipelined plan: one call makes all the passes of an optimizer step.

api          `apply` for such a plan
runner       one call: trace each micro-batch, run the schedule, return the loss
schedules    the stages as `torch.distributed.pipelining` drives them, and their transfers
steps        a traced micro-batch, with the plan of each stage carried over to it
stages       one stage's plan as code
losses       how the micro-batches' losses make that of the whole batch
gradients    a step's gradients, from the stages' sums to `.grad`
holdings     which rank holds which parameter
absent       what stands for a parameter of another rank
mesh         the ranks of a pipeline and of its stages
"""
