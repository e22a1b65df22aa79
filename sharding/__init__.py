"""The mesh, the logical-axis rules, and the `shard_map` bodies that run kernels on each device's share."""
