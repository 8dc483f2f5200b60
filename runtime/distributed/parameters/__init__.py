"""Parameters and gradients as DTensors, with their hooks, optimizers and late reductions."""
