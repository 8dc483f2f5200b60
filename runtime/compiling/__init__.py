"""`compile=True`: chains of a plan's light ops, fused by Inductor."""
