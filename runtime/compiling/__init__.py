"""`compile=True`: the blocks of a plan, compiled by Inductor."""
