"""`tandem bench`: workloads, a load generator, an in-process sweep, and their reports."""
