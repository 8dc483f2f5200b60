"""The worker processes, which take jobs from the queue and solve them."""
