"""Turns choices into timed events, and finds their memory, step time, buckets and arena."""
