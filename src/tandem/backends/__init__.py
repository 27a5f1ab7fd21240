"""How a step is computed: one set of operations, three implementations."""
