"""The verifier: replays a plan's steps, and checks every figure that the plan claims."""
