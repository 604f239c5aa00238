"""Every keyword of the optimizers: one table, the checks that follow from it, and reading options from text."""
