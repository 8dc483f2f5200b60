"""What meshplan is measured against: compiler passes, and plain CP-SAT models."""
