"""What is stored: the tables, the queue, graphs and plans, and the rules of the plan cache."""
