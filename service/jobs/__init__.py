"""A job's life: from a checked body to its end, and back to the queue if its worker dies."""
