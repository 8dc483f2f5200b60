"""Ways to find good schedules without the joint model. Each returns candidates."""
