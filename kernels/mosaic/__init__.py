"""Kernels for Hopper, in Pallas Mosaic GPU.

Those that are bound by the tensor cores run three warpgroups. Two multiply; the third only starts TMA copies into a
ring of shared-memory stages. A stage has two barriers: `filled`, for its copies, and `drained`, for both multiplying
warpgroups being done with it.

Those for a few rows run one warpgroup, and start while the kernel before them still runs, to fetch their weights.
"""
