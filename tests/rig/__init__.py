"""What the tests run hpcdev on: a simulated driver, pretend nodes, and real launchers."""
