"""Matrix-bound kernels for Hopper, in Pallas Mosaic GPU.

Each runs three warpgroups. Two multiply; the third only starts TMA copies into a ring of shared-memory stages. A stage
has two barriers: `filled`, for its copies, and `drained`, for both multiplying warpgroups being done with it.
"""
