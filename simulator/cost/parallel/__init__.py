"""What context parallelism, expert parallelism and ZeRO-1 mean, for all who price or run them."""
