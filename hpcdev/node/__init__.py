"""What is here: records of GPUs, CPUs and NICs, and their readers."""
