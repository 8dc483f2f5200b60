"""The REST API, its store and plan cache, the job queue and the workers."""
