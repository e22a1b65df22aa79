"""What stands between an engine and its workers: changes to what they serve, replicas, and other hosts."""
