"""The cost model: legal layouts and strategies, and what each op and collective costs."""
