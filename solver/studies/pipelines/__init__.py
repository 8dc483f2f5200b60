"""The search over degrees of parallelism, pipelines and micro-batches.

assembly     the request of one stage, and the plan that the stages' plans make together
outline      what the search keeps of a graph: a few figures for each piece between two cuts
candidates   the set-ups that the devices, the batch and the runtime allow
estimates    a set-up's bound, and a guess at its time, without a solve
cuts         where to cut the model for a set-up
solves       the solves that the search has had, and those that it waits for
paths        a bound on a pipeline's step, from bounds on its stages
proofs       the solves that bound the stages
sharing      solves a pipeline's stages, which share their ranks' memory
search       probes a few blocks, and then solves the likeliest set-ups
study        the search as trials, a list of set-ups and the winner's plan
"""
