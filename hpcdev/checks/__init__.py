"""The self-test, the verdict on a job, and the diagnosis of one process."""
