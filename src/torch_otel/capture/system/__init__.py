"""What Python and Linux say of this process: stacks, memory and cores."""
