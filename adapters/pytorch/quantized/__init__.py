"""Linear layers whose frozen weights are stored in few bits: bitsandbytes' own, and stand-ins."""
