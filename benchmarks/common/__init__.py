"""What the commands share: shapes, workloads, limits, peers and tables."""
