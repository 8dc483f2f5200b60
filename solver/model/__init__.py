"""The joint model of layouts, recomputation and reuse, as one integer program.

Read `variables`, then `constraints` and `offloading`, then `objective`. The rows for memory are
added lazily, a moment at a time: `timing` says which recomputes have run, `liveness` what is then
in memory, and `memory` adds up its bytes. `joint` puts these together.
"""
