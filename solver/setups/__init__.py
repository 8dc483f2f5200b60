"""The search over set-ups. Each candidate is an ordinary request, solved here or as a job."""
