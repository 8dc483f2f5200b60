"""The second stage: a lower bound, from messages between nodes and prices on memory."""
